"""Multi-turn rollouts on token ids. `Player.play` is the way in, and `Player._episode` is the episode loop.

An episode is a generator, called a job, so that many can wait for their tokens side by side. Read its `yield` as
"wait for". `run_jobs` gives each job a slot, which is an instance of the environment and a cache in the sampler.
"""

import random
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, TypeVar

from torch import Tensor

from common import costs
from common._env_errors import ErrorCount, rank_raised_last
from common._interrupts import RunError
from common._scheduler import Job, run_jobs
from common._tool_format import awaits_result
from common.chat import Chat, first_message
from common.episodes import Episode, Turn, without_env_errors
from common.sampling import Reply, Sampler
from common.settings import Settings
from envs import Message, Step
from envs.pool import EnvError, Pool, ReplyError
from envs.redaction import printable
from envs.tools import as_schemas

_T = TypeVar("_T")
_Hints = Callable[[str], str] | list[str] | None


@dataclass
class Branch:
    """Replay the actions of an episode's first `depth` turns, then roll out with `hint` prepended to the prompt.

    A replay that ends the episode, or meets other observations, comes back with the ending `replay_failed`.
    """

    episode: Episode
    depth: int
    hint: str = ""
    canonical: Callable[[str], str] = str  # observations are compared in this form


@dataclass
class Player:
    """The rollout worker: to "play" is to roll out. Ranks share the work, and every rank gets all episodes back."""

    cfg: Settings
    chat: Chat
    pool: Pool  # instances of the environment
    sampler: Sampler  # vLLM or transformers
    weights: Callable[[], Iterable[tuple[str, Tensor]]]  # `Student.weights`, which the sampler is given on waking
    hint_role: Literal["user", "system"] = "user"  # a hint is prepended to the first message, or is a system message
    env_errors: int = 0  # episodes lost to environment errors, so far and on all ranks
    _errors: ErrorCount = field(default_factory=ErrorCount)
    _goals: dict[str, str] = field(default_factory=dict)
    _awake: bool = False

    def play(
        self, tasks: list[str], group_size: int, key: int | str, temperature: float | None = None, hint: _Hints = None
    ) -> list[list[Episode]]:
        """A group of episodes for each task, with the student's present weights.

        Samples depend on the seed, `key` (usually the update), the task, its episode and the turn; not the rank.
        `hint` gives a task's privileged text, or lists one for each task. It is prepended to the task's prompts.
        An episode with an environment error is left out, and so is a group that has no other.
        """
        episodes = self._run(self._episode_jobs(tasks, group_size, key, temperature, hint))
        self._errors.check_batch(episodes)
        groups = [without_env_errors(episodes[i : i + group_size]) for i in range(0, len(episodes), group_size)]
        if groups and not any(groups):
            raise RunError("The environment broke in every episode of a batch. Its errors are shown above.")
        for peers in groups if group_size > 1 else [episodes]:
            rank_raised_last(peers)
        return [group for group in groups if group]

    def _episode_jobs(
        self, tasks: list[str], group_size: int, key: int | str, temperature: float | None, hint: _Hints
    ) -> list[Callable[[int], Job[Episode]]]:
        temperature = self.cfg.temperature if temperature is None else temperature
        hints = [hint(task) for task in tasks] if callable(hint) else hint or [""] * len(tasks)
        jobs: list[Callable[[int], Job[Episode]]] = []
        for task, own_hint in zip(tasks, hints, strict=True):
            for _ in range(group_size):
                name = f"{key}/{task}/{len(jobs)}"
                jobs.append(partial(self._episode, Episode(task), own_hint, name, temperature))
        return jobs

    def _episode(
        self, episode: Episode, hint: str, name: str, temperature: float | None, slot: int, reset: bool = True
    ) -> Job[Episode]:
        """Roll out one episode, or without `reset` the rest of one. `name` seeds its samples.

        Without a temperature nothing is sampled, and the environment's expert writes the replies.
        """
        try:
            if reset:
                episode.opening = yield self.pool.call(slot, "reset", episode.task)
            while episode.is_open and len(episode.turns) < (self.cfg.max_turns or self.pool.env.max_turns):
                prompt = self._prompt(episode, hint)  # token ids
                if len(prompt) + self.cfg.max_new_tokens > self.cfg.max_context:
                    episode.ending = "context_limit"  # a failure like any other: no prompt is ever cut
                    break
                if temperature is not None:
                    seed = self._seed(name, len(episode.turns))
                    reply, logprobs = yield from self._sample(prompt, temperature, seed, slot)
                    episode.turns.append(self._turn(prompt, reply, logprobs))
                else:
                    text = yield self.pool.call(slot, "expert_reply")
                    if text is None:
                        episode.ending = "gave_up"
                        break
                    episode.turns.append(self._turn(prompt, self._chat_of(episode.task).encode_reply(text), []))
                step = yield self.pool.act(slot, episode.last_reply)  # the environment parses it, and takes a step
                _record(step, episode)
        except ReplyError as error:  # the reply made the environment raise, so it is trained on as a failure
            if temperature is None:
                problem = f"The environment raised in its own expert's episode of {episode.task!r}:\n{error}"
                raise RunError(printable(problem)) from None
            self._errors.note_raised(episode.task, error)
            episode.turns[-1].valid = False
            episode.ending = "raised"
        except EnvError as error:
            return self._errors.leave_out(episode.task, error)
        self._errors.note_finished()
        return episode

    def _prompt(self, episode: Episode, hint: str) -> list[int]:
        """For the turn after those that the episode has."""
        env = self.pool.env
        earlier = env.earlier_messages(episode.task)
        system = hint if self.hint_role == "system" else ""
        prepended = "" if system else hint
        if awaits_result(earlier):  # the initial observation is a tool's, so the hint goes to the user's last message
            earlier = _with_hint(earlier, prepended)
            prepended = ""
        message = first_message(prepended, env.instructions, episode.opening)
        return self._chat_of(episode.task).prompt(message, episode.turns, self.cfg.history, system, earlier)

    def _chat_of(self, task: str) -> Chat:
        return self.chat.with_tools(as_schemas(self.pool.env.task_tools(task)))

    def _sample(self, prompt: list[int], temperature: float, seed: int, slot: int) -> Job[Reply]:
        reply, logprobs = yield self.sampler.submit(slot, prompt, temperature, seed)
        costs.tokens["sampled"] += len(reply)
        return reply, logprobs

    def _turn(self, prompt: list[int], reply: list[int], logprobs: list[float]) -> Turn:
        return Turn(prompt, reply, logprobs, self.chat.decode(reply), cut_off=reply[-1] not in self.chat.stop_ids)

    def _seed(self, name: str, turn: int) -> int:
        return random.Random(f"{self.cfg.seed}/{name}/{turn}").getrandbits(63)

    def _run(self, jobs: list[Callable[[int], Job[_T]]], samples: bool = True) -> list[_T]:
        with self.awake() if samples and jobs else nullcontext(), costs.phase("rollouts"):
            results = run_jobs(jobs, self.cfg.parallel_episodes, self.sampler, self.pool)
        self.env_errors = self._errors.share()
        return results

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Give the sampler the present weights, once for all that is sampled inside. Do not score or train there."""
        if self._awake:
            yield
            return
        with costs.phase("weights"):
            self.sampler.wake(self.weights())
        self._awake = True
        try:
            yield
        finally:
            self._awake = False
        with costs.phase("weights"):
            self.sampler.sleep()

    # Plain distillation and GRPO need nothing below this line

    def play_each(
        self, tasks: list[str], key: int | str, temperature: float | None = None, hints: list[str] | None = None
    ) -> list[Episode]:
        """Exactly one episode for each task. After an environment error it has no turns, and the ending `fault`."""
        episodes = self._run(self._episode_jobs(tasks, 1, key, temperature, hints))
        self._errors.check_batch(episodes)
        rank_raised_last(episodes)
        return episodes

    def retell(self, episode: Episode, hint: str = "") -> Episode:
        """The same replies and observations, in the prompts that they would have had under another hint, or none."""
        retold = replace(episode, turns=[])
        for number, turn in enumerate(episode.turns):
            if episode.task == "":  # a dialogue, which has no environment
                prompt = self.chat.prompt(first_message(hint, "", episode.opening), retold.turns)
            elif episode.chat:
                prompt = self._written_prompt(episode, _replies_in(episode.chat)[number], hint)
            else:
                prompt = self._prompt(retold, hint)
            retold.turns.append(replace(turn, prompt=prompt, logprobs=[]))
        return retold

    @contextmanager
    def in_environment(self, pool: Pool) -> Iterator[None]:
        """Roll out in another environment for a while."""
        own_pool = self.pool
        own_goals = self._goals
        self.pool = pool
        self._goals = {}
        try:
            yield
        finally:
            self.pool = own_pool
            self._goals = own_goals

    def goals(self, tasks: list[str]) -> list[str]:
        """What each task asks for. One that is new is started to find out. If that breaks twice, its id is used."""

        def goal(task: str, slot: int) -> Job[str]:
            for _ in range(2):
                with suppress(EnvError):  # it is counted when the task is rolled out
                    opening = yield self.pool.call(slot, "reset", task)
                    return self.pool.env.goal(task, opening)
            return task

        new = [task for task in dict.fromkeys(tasks) if task not in self._goals]
        self._goals |= zip(new, self._run([partial(goal, task) for task in new], samples=False), strict=True)
        return [self._goals[task] for task in tasks]

    # Demonstrations, for SFT

    def demonstrate(self, tasks: list[str], hint: Callable[[str], str] | None = None) -> list[Episode]:
        """For each task, its demonstrated chat or else the expert's episode, as if the student had replied so."""
        return self._run([partial(self._demonstration, task, hint) for task in tasks], samples=False)

    def _demonstration(self, task: str, hint_of: Callable[[str], str] | None, slot: int) -> Job[Episode]:
        hint = hint_of(task) if hint_of else ""
        episode = Episode(task, chat=self.pool.env.demonstrated_chat(task))
        if episode.chat:
            return self._as_written(episode, hint)
        return (yield from self._episode(episode, hint, name="", temperature=None, slot=slot))

    def _as_written(self, episode: Episode, hint: str) -> Episode:
        """Each reply in `episode.chat` becomes a turn. It is given data, so it is a success if it fits the context."""
        places = _replies_in(episode.chat)
        for place, next_place in zip(places, [*places[1:], len(episode.chat)], strict=False):
            if not episode.turns:
                episode.opening = episode.chat[place - 1].get("content") or ""
            reply = self.chat.encode_message(episode.chat[place])
            turn = self._turn(self._written_prompt(episode, place, hint), reply, [])
            if len(turn.prompt) + len(turn.reply) > self.cfg.max_context:
                return replace(episode, ending="context_limit")
            answers = episode.chat[place + 1 : next_place]
            turn.observation = "\n".join(message.get("content") or "" for message in answers)
            episode.turns.append(turn)
        return replace(episode, success=bool(episode.turns), ending="done")

    def _written_prompt(self, episode: Episode, place: int, hint: str) -> list[int]:
        chat = self._chat_of(episode.task)
        if self.hint_role == "system":
            return chat.encode_chat(episode.chat[:place], system=hint)
        return chat.encode_chat(_with_hint(episode.chat[:place], hint))

    # Dialogues, which have no environment

    def ask(self, prompts: list[str], key: str | list[str], temperature: float) -> list[Episode]:
        """A dialogue of one reply for each prompt."""
        dialogues = [Episode("", prompt) for prompt in prompts]
        self.talk(dialogues, key, temperature)
        return dialogues

    def talk(self, dialogues: list[Episode], key: str | list[str], temperature: float) -> None:
        """Add a turn to each dialogue that has not ended. Its `opening` is the whole first message.

        The caller writes the turn's observation. A dialogue that has no room for a reply ends instead.
        Samples depend on `key` and the dialogue's index, or on its own key alone if each has one.
        """
        prompts: dict[Episode, list[int]] = {}
        jobs: list[Callable[[int], Job[Reply]]] = []
        for index, dialogue in enumerate(dialogues):
            if not dialogue.is_open:
                continue
            prompt = self.chat.prompt(dialogue.opening, dialogue.turns)
            if len(prompt) + self.cfg.max_new_tokens > self.cfg.max_context:
                dialogue.ending = "context_limit"
                continue
            prompts[dialogue] = prompt
            name = key[index] if isinstance(key, list) else f"{key}/{index}"
            jobs.append(partial(self._sample, prompt, temperature, self._seed(name, 0)))
        for (dialogue, prompt), (reply, logprobs) in zip(prompts.items(), self._run(jobs), strict=True):
            dialogue.turns.append(self._turn(prompt, reply, logprobs))

    # Branches from the middle of an episode

    def explore(self, searches: list[Generator[Branch, Episode, _T]], key: int | str) -> list[_T]:
        """Run all searches side by side. Each yields branches, is sent their episodes, and returns its result.

        A search runs on one rank, with no collective inside, so they may differ in length. Other ranks get a copy
        of its result.
        """

        def run_search(number: int, slot: int) -> Job[_T]:
            episode = None
            count = 0
            while True:
                try:
                    branch = searches[number].send(episode)  # type: ignore[arg-type]
                except StopIteration as end:
                    return end.value
                count += 1
                episode = yield from self._branch(branch, f"{key}/{branch.episode.task}/{number}/branch {count}", slot)

        return self._run([partial(run_search, number) for number in range(len(searches))])

    def _branch(self, branch: Branch, name: str, slot: int) -> Job[Episode]:
        episode = Episode(branch.episode.task)
        try:
            reached = yield from self._replay(branch, episode, slot)
        except ReplyError:
            reached = False
        except EnvError as error:
            return self._errors.leave_out(episode.task, error)
        episode = self.retell(episode, branch.hint)
        if not reached:
            return replace(episode, ending="replay_failed")
        episode = yield from self._episode(episode, branch.hint, name, self.cfg.temperature, slot, reset=False)
        if episode.ending == "raised":
            episode.reward = min(episode.reward, branch.episode.reward)  # as in `rank_raised_last`
        return episode

    def _replay(self, branch: Branch, episode: Episode, slot: int) -> Job[bool]:
        """Add the replayed turns to a fresh episode, and say whether they led to the same state."""
        canonical = branch.canonical
        episode.opening = yield self.pool.call(slot, "reset", episode.task)
        if canonical(episode.opening) != canonical(branch.episode.opening):
            return False
        for turn in branch.episode.turns[: branch.depth]:
            step = yield self.pool.act(slot, turn.text)
            episode.turns.append(replace(turn, observation=step.observation))
            episode.info |= step.info
            if step.done or step.success or canonical(step.observation) != canonical(turn.observation):
                return False
        return True


def _record(step: Step, episode: Episode) -> None:
    """Write the environment's answer into the episode's last turn."""
    turn = episode.turns[-1]
    turn.observation = step.observation
    turn.valid = step.valid
    turn.mistake = step.mistake
    turn.reward = step.reward
    episode.info |= step.info
    if step.score is not None:
        episode.score = step.score
    if step.done or step.success:
        episode.success = step.success
        episode.ending = "done"


def _replies_in(chat: list[Message]) -> list[int]:
    """The places of the assistant's messages, but for a greeting that precedes the user's first."""
    roles = [message["role"] for message in chat]
    return [place for place, role in enumerate(roles) if role == "assistant" and "user" in roles[:place]]


def _with_hint(chat: list[Message], hint: str) -> list[Message]:
    """A copy in which the hint is prepended to the user's last message."""
    hinted = list(chat)
    for place in reversed(range(len(chat))):
        if chat[place]["role"] == "user":
            hinted[place] = chat[place] | {"content": first_message(hint, "", chat[place].get("content") or "")}
            break
    return hinted
