"""Multi-turn rollouts on token ids. Each episode goes at its own pace, and none waits for another's turn."""

import random
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from common import ranks
from common.chat import Chat, first_message
from common.episodes import Episode, Turn
from common.sampling import Sampler
from common.settings import Settings
from envs.pool import Pool

_Script = Generator[Future[Any], Any, None]  # an episode under way: yields what it waits for, and is sent the result


@dataclass
class Player:
    """Plays the student in an environment. Ranks share the work, and every rank gets all episodes back."""

    cfg: Settings
    chat: Chat
    pool: Pool
    sampler: Sampler
    weights: Callable[[], Iterable[tuple[str, Tensor]]]

    def play(
        self,
        tasks: list[str],
        group_size: int,
        key: int | str,
        temperature: float | None = None,
        hint: Callable[[str], str] | None = None,
    ) -> list[list[Episode]]:
        """A group of episodes for each task, with the student's present weights.

        Samples depend on the seed, `key` (usually the update), the task, the member and the turn; never on the rank.
        `hint` gives a task's privileged text, which then heads its prompts.
        """
        heat = self.cfg.temperature if temperature is None else temperature

        def sample(number: int, slot: int, turn: int, prompt: list[int]) -> Generator[Future[Any], Any, Any]:
            seed = random.Random(f"{self.cfg.seed}/{key}/{tasks[number // group_size]}/{number}/{turn}").getrandbits(63)
            return (yield self.sampler.submit(slot, prompt, heat, seed))

        self.sampler.wake(self.weights())
        episodes = self._run([task for task in tasks for _ in range(group_size)], sample, hint)
        self.sampler.sleep()
        return [episodes[i : i + group_size] for i in range(0, len(episodes), group_size)]

    def demonstrate(self, tasks: list[str], hint: Callable[[str], str] | None = None) -> list[Episode]:
        """An episode of the environment's expert for each task, written as if the student had replied so."""

        def ask_expert(number: int, slot: int, turn: int, prompt: list[int]) -> Generator[Future[Any], Any, Any]:
            if (action := (yield self.pool.call(slot, "expert"))) is not None:
                return [*self.chat.encode(self.pool.env.reply(action)), self.chat.end_of_reply], []

        return self._run(tasks, ask_expert, hint)

    def _episode(self, episode: Episode, number: int, slot: int, act: Callable[..., Any], hint: str) -> _Script:
        cfg, chat, env = self.cfg, self.chat, self.pool.env
        episode.opening = yield self.pool.call(slot, "reset", episode.task)
        message = first_message(hint, env.instructions, episode.opening)
        for turn in range(cfg.max_turns or env.max_turns):
            prompt = chat.prompt(message, episode.turns, cfg.history)
            if len(prompt) + cfg.max_new_tokens > cfg.max_context:
                episode.ending = "context_limit"  # a loss like any other: nothing is ever cut from a prompt
                return
            if (answer := (yield from act(number, slot, turn, prompt))) is None:
                episode.ending = "gave_up"
                return
            reply, logprobs = answer
            text = chat.decode(reply)
            step = yield self.pool.call(slot, "step", env.parse(text))
            cut_off = reply[-1] not in chat.stop_ids
            episode.turns.append(
                Turn(prompt, reply, logprobs, text, step.observation, bool(step.valid), cut_off, step.mistake)
            )
            if step.done or step.success:
                episode.success, episode.ending = bool(step.success), "done"
                return

    def _run(self, tasks: list[str], act: Callable[..., Any], hint: Callable[[str], str] | None) -> list[Episode]:
        own = ranks.share([(number, Episode(task)) for number, task in enumerate(tasks)])
        waiting, free = own[::-1], list(range(self.cfg.parallel_episodes))[::-1]
        live: dict[int, tuple[_Script, Future[Any]]] = {}
        while waiting or live:
            while waiting and free:
                (number, episode), slot = waiting.pop(), free.pop()
                script = self._episode(episode, number, slot, act, hint(episode.task) if hint else "")
                live[slot] = script, next(script)
            for slot, (script, future) in list(live.items()):
                try:
                    while future.done():
                        future = script.send(future.result())
                    live[slot] = script, future
                except StopIteration:
                    del live[slot]
                    free.append(slot)
                    self.sampler.release(slot)
            if not self.sampler.step() and not (waiting and free):
                wait([future for _, future in live.values()], return_when=FIRST_COMPLETED)
        return [episode for part in ranks.gather(own) for _, episode in part]
