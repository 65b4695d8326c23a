"""Multi-turn rollouts on token ids. Each episode goes at its own pace, and none waits for another's turn."""

import random
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from torch import Tensor
from tqdm import tqdm

from common import ranks, stopping
from common.chat import Chat, first_message
from common.episodes import Episode, Turn, without_faults
from common.sampling import Reply, Sampler
from common.settings import Settings
from envs.pool import EnvFault, Pool

_T = TypeVar("_T")
_Script = Generator[Future[Any], Any, _T]  # work under way: yields what it waits for, and is sent the result
_Act = Callable[[int, list[int]], _Script[Reply | None]]  # (turn, prompt) -> a reply, or None to give up
_PATIENCE = 0.25  # a CPU waits for the environment for at most this share of the sampler's last step
_BAR_AFTER = 30  # seconds. Only a long batch, such as an evaluation, gets a progress bar of its own
_MOST_FAULTS = 32  # on one rank, less one for each episode that has ended well since


@dataclass
class Branch:
    """Replay the actions of an episode's first `depth` turns, then play on with `hint` at the head of the prompt.

    A replay that ends the episode, or meets other observations, comes back with the ending `replay_failed`.
    """

    episode: Episode
    depth: int
    hint: str = ""
    canonical: Callable[[str], str] = str  # observations are compared in this form


@dataclass
class Player:
    """Plays the student in an environment. Ranks share the work, and every rank gets all episodes back."""

    cfg: Settings
    chat: Chat
    pool: Pool
    sampler: Sampler
    weights: Callable[[], Iterable[tuple[str, Tensor]]]
    hint_role: Literal["user", "system"] = "user"  # a hint heads the first message, or is a message of its own
    faults: int = 0  # episodes in which the environment broke, so far and on all ranks
    _own_faults: int = 0
    _recent_faults: int = 0
    _goals: dict[str, str] = field(default_factory=dict)
    _awake: bool = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        """All that is sampled inside shares one loading of the weights. They must not change or score meanwhile."""
        if self._awake:
            yield
            return
        self.sampler.wake(self.weights())
        self._awake = True
        try:
            yield
        finally:
            self._awake = False
        self.sampler.sleep()

    def play(
        self,
        tasks: list[str],
        group_size: int,
        key: int | str,
        temperature: float | None = None,
        hint: Callable[[str], str] | list[str] | None = None,
    ) -> list[list[Episode]]:
        """A group of episodes for each task, with the student's present weights.

        Samples depend on the seed, `key` (usually the update), the task, the member and the turn; never on the rank.
        `hint` gives a task's privileged text, or lists one for each task. That then heads its prompts.
        An episode in which the environment broke is left out, and so is a group that has no other.
        """
        episodes = self._play(tasks, group_size, key, temperature, hint)
        groups = [without_faults(episodes[i : i + group_size]) for i in range(0, len(episodes), group_size)]
        if groups and not any(groups):
            raise stopping.RunFault("The environment broke in every episode of a batch. The faults are shown above.")
        return [group for group in groups if group]

    def play_each(
        self, tasks: list[str], key: int | str, temperature: float | None = None, hints: list[str] | None = None
    ) -> list[Episode]:
        """Exactly one episode for each task. If the environment broke, it has no turns, and the ending `fault`."""
        return self._play(tasks, 1, key, temperature, hints)

    def _play(
        self,
        tasks: list[str],
        group_size: int,
        key: int | str,
        temperature: float | None,
        hint: Callable[[str], str] | list[str] | None,
    ) -> list[Episode]:
        heat = self.cfg.temperature if temperature is None else temperature
        hints = [hint(task) for task in tasks] if callable(hint) else hint or [""] * len(tasks)

        def script(number: int, slot: int) -> _Script[Episode]:
            task = tasks[number // group_size]
            sample = self._sampling(slot, f"{key}/{task}/{number}", heat)
            return self._episode(task, slot, sample, hints[number // group_size])

        return self._run_awake(len(tasks) * group_size, script)

    def explore(self, searches: list[Generator[Branch, Episode, _T]], key: int | str) -> list[_T]:
        """Run all searches side by side. Each yields branches, is sent their episodes, and returns its result.

        A search runs on one rank, with no collective inside, so they may differ in length. Other ranks get a copy
        of its result.
        """

        def script(number: int, slot: int) -> _Script[_T]:
            episode, count = None, 0
            while True:
                try:
                    branch = searches[number].send(episode)  # type: ignore[arg-type]
                except StopIteration as end:
                    return end.value
                task, count = branch.episode.task, count + 1
                sample = self._sampling(slot, f"{key}/{task}/{number}/branch {count}", self.cfg.temperature)
                episode = yield from self._episode(task, slot, sample, branch.hint, branch)

        return self._run_awake(len(searches), script)

    def demonstrate(self, tasks: list[str], hint: Callable[[str], str] | None = None) -> list[Episode]:
        """An episode of the environment's expert for each task, written as if the student had replied so."""

        def script(number: int, slot: int) -> _Script[Episode]:
            def ask_expert(turn: int, prompt: list[int]) -> _Script[Reply | None]:
                if (action := (yield self.pool.call(slot, "expert"))) is None:
                    return None
                return [*self.chat.encode(self.pool.env.reply(action)), self.chat.end_of_reply], []

            return self._episode(tasks[number], slot, ask_expert, hint(tasks[number]) if hint else "")

        return self._run(len(tasks), script)

    def ask(self, prompts: list[str], key: str | list[str], temperature: float) -> list[Episode]:
        """A dialogue of one reply for each prompt, with no environment."""
        self.talk(dialogues := [Episode("", prompt) for prompt in prompts], key, temperature)
        return dialogues

    def talk(self, dialogues: list[Episode], key: str | list[str], temperature: float) -> None:
        """Add a turn to each dialogue that has not ended. Its opening is the whole first message.

        The caller writes the turn's observation. A dialogue that has no room for a reply ends instead.
        Samples depend on `key` and the dialogue's place, or on its own key alone if each has one.
        """
        keys = key if isinstance(key, list) else [f"{key}/{place}" for place in range(len(dialogues))]
        prompts = {}
        for place, dialogue in enumerate(dialogues):
            if dialogue.is_open:
                prompts[place] = self.chat.prompt(dialogue.opening, dialogue.turns)
                if len(prompts[place]) + self.cfg.max_new_tokens > self.cfg.max_context:
                    dialogue.ending = "context_limit"
        places = [place for place in prompts if dialogues[place].is_open]

        def script(number: int, slot: int) -> _Script[Any]:
            return self._sampling(slot, keys[places[number]], temperature)(0, prompts[places[number]])

        for place, (reply, logprobs) in zip(places, self._run_awake(len(places), script), strict=True):
            text, cut_off = self.chat.decode(reply), reply[-1] not in self.chat.stop_ids
            dialogues[place].turns.append(Turn(prompts[place], reply, logprobs, text, cut_off=cut_off))

    def reask(self, dialogue: Episode, hint: str) -> Episode:
        """`retell`, for a dialogue."""
        turns: list[Turn] = []
        for turn in dialogue.turns:
            prompt = self.chat.prompt(first_message(hint, "", dialogue.opening), turns)
            turns.append(replace(turn, prompt=prompt, logprobs=[]))
        return replace(dialogue, turns=turns)

    def goals(self, tasks: list[str]) -> list[str]:
        """What each task asks for. One that is new is started to find out. If that breaks twice, its id stands in."""
        new = [task for task in dict.fromkeys(tasks) if task not in self._goals]

        def script(number: int, slot: int) -> _Script[str]:
            for _ in range(2):
                with suppress(EnvFault):  # it is counted when the task is played
                    return self.pool.env.goal(new[number], (yield self.pool.call(slot, "reset", new[number])))
            return new[number]

        self._goals |= zip(new, self._run(len(new), script), strict=True)
        return [self._goals[task] for task in tasks]

    def retell(self, episode: Episode, hint: str = "") -> Episode:
        """The same replies and observations, in the prompts that they would have had under another hint, or none."""
        turns: list[Turn] = []
        for turn in episode.turns:
            turns.append(replace(turn, prompt=self._prompt(hint, episode.opening, turns), logprobs=[]))
        return replace(episode, turns=turns)

    def _prompt(self, hint: str, opening: str, turns: list[Turn]) -> list[int]:
        system, head = (hint, "") if self.hint_role == "system" else ("", hint)
        message = first_message(head, self.pool.env.instructions, opening)
        return self.chat.prompt(message, turns, self.cfg.history, system)

    def _sampling(self, slot: int, name: str, temperature: float) -> _Act:
        def sample(turn: int, prompt: list[int]) -> _Script[Reply]:
            seed = random.Random(f"{self.cfg.seed}/{name}/{turn}").getrandbits(63)
            return (yield self.sampler.submit(slot, prompt, temperature, seed))

        return sample

    def _episode(self, task: str, slot: int, act: _Act, hint: str, branch: Branch | None = None) -> _Script[Episode]:
        try:
            episode = yield from self._take_turns(task, slot, act, hint, branch)
        except EnvFault as fault:
            self._count(task, fault)
            return Episode(task, ending="fault")
        self._recent_faults = max(self._recent_faults - 1, 0)
        return episode

    def _count(self, task: str, fault: EnvFault) -> None:
        self._own_faults, self._recent_faults = self._own_faults + 1, self._recent_faults + 1
        if self._recent_faults > _MOST_FAULTS:
            raise stopping.RunFault(f"The environment keeps breaking, last on the task {task!r}. {fault}")
        cause = str(fault).strip() if self._own_faults == 1 else str(fault).strip().splitlines()[-1]
        print(f"Warning: the environment broke on {task!r}, so that episode is left out. {cause}", file=sys.stderr)

    def _take_turns(self, task: str, slot: int, act: _Act, hint: str, branch: Branch | None) -> _Script[Episode]:
        cfg, chat, env = self.cfg, self.chat, self.pool.env
        episode = Episode(task, (yield self.pool.call(slot, "reset", task)))
        if branch:
            reached = yield from self._replay(episode, slot, branch)
            episode = self.retell(episode, hint)
            if not reached:
                return replace(episode, ending="replay_failed")
        for turn in range(len(episode.turns), cfg.max_turns or env.max_turns):
            prompt = self._prompt(hint, episode.opening, episode.turns)
            if len(prompt) + cfg.max_new_tokens > cfg.max_context:
                return replace(episode, ending="context_limit")  # a loss like any other: no prompt is ever cut
            if (answer := (yield from act(turn, prompt))) is None:
                return replace(episode, ending="gave_up")
            reply, logprobs = answer
            text = chat.decode(reply)
            step = yield self.pool.call(slot, "step", env.parse(text))
            cut_off = reply[-1] not in chat.stop_ids
            episode.turns.append(
                Turn(prompt, reply, logprobs, text, step.observation, bool(step.valid), cut_off, step.mistake)
            )
            episode.score = episode.score if step.score is None else float(step.score)
            if step.done or step.success:
                return replace(episode, success=bool(step.success), ending="done")
        return episode

    def _replay(self, episode: Episode, slot: int, branch: Branch) -> _Script[bool]:
        """Add the replayed turns to a fresh episode, and say whether they led to the same state."""
        canonical = branch.canonical
        if canonical(episode.opening) != canonical(branch.episode.opening):
            return False
        for turn in branch.episode.turns[: branch.depth]:
            step = yield self.pool.call(slot, "step", self.pool.env.parse(turn.text))
            episode.turns.append(replace(turn, observation=step.observation))
            if step.done or step.success or canonical(step.observation) != canonical(turn.observation):
                return False
        return True

    def _run_awake(self, count: int, start: Callable[[int, int], _Script[_T]]) -> list[_T]:
        if not count:
            return []
        with self.awake():
            return self._run(count, start)

    def _run(self, count: int, start: Callable[[int, int], _Script[_T]]) -> list[_T]:
        """The results of `start(number, slot)` for each number below `count`."""
        waiting, free = ranks.share(list(range(count)))[::-1], list(range(self.cfg.parallel_episodes))[::-1]
        live: dict[int, tuple[int, _Script[_T], Future[Any]]] = {}
        results: dict[int, _T] = {}
        ready: Future[None] = Future()
        ready.set_result(None)

        def advance() -> None:
            for slot, (number, script, future) in list(live.items()):
                try:
                    while future.done():
                        future = script.throw(error) if (error := future.exception()) else script.send(future.result())
                    live[slot] = number, script, future
                except StopIteration as end:
                    results[number] = end.value
                    del live[slot]
                    free.append(slot)
                    self.sampler.release(slot)

        quiet = ranks.RANK > 0 or not sys.stderr.isatty()
        with tqdm(total=len(waiting), unit="episode", leave=False, delay=_BAR_AFTER, disable=quiet) as bar:
            while (waiting or live) and not stopping.requested():
                while waiting and free:
                    number, slot = waiting.pop(), free.pop()
                    live[slot] = number, start(number, slot), ready
                advance()
                bar.update(len(results) - bar.n)
                started = time.monotonic()
                if not self.sampler.step() and not (waiting and free):
                    wait([future for *_, future in live.values()], 1, FIRST_COMPLETED)
                elif ranks.DEVICE.type == "cpu":  # workers need these cores, and a quick answer joins the next step
                    advance()
                    self.pool.wait(_PATIENCE * (time.monotonic() - started))
        stopping.check()
        parts, faults = zip(*ranks.gather((results, self._own_faults)), strict=True)
        self.faults = sum(faults)
        return [part[number] for part in parts for number in sorted(part)]
