"""The instances of an environment in one process: calling them, and checking their answers.

The calls are coroutines, so that one text serves both kinds of environment. Those of an async environment need an
event loop. Those of a plain one never wait, so `finish` runs them at once, without a loop.
"""

import inspect
import math
import os
import traceback
from collections import defaultdict
from collections.abc import Coroutine, Mapping
from contextlib import chdir, suppress
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, TypeVar

from envs import EndpointError, Env, Step, UsageError, make
from envs._directory import Directory
from envs.tools import BETWEEN_RESULTS, MALFORMED, as_schemas, tool_call

_T = TypeVar("_T")
_MALFORMED_CALL = "Error: a tool call could not be read, so none was carried out. Write it again in the given format."


class EnvError(RuntimeError):
    """An environment error, such as a hang. That episode is left out, and its slot is ready for the next."""


class ReplyError(EnvError):
    """The environment raised at a reply. A pool passes this on only if a replay of the episode raises it again."""

    kind = ""  # the exception's type
    place = ""  # the line that raised it


class Request(NamedTuple):
    slot: int
    method: str  # of the environment, or "act", which parses a reply and steps, or "expert_reply"
    arguments: tuple[Any, ...]
    copy: Env | None = None  # with a reset: what `Env.for_worker` gave


class Instances:
    """One for each slot, made on first use and then reused. One that has raised is not used again."""

    def __init__(self, name: str, env_args: dict[str, Any], side_by_side: bool = False) -> None:
        self._name = name
        self._env_args = env_args
        self._home = os.getcwd()
        self._made: dict[int, Env] = {}
        self._copies: dict[int, Env | None] = {}
        shared = Directory()  # a process has only one, so calls that overlap cannot each have their own
        self._directories: dict[int, Directory] = defaultdict(lambda: shared if side_by_side else Directory())

    async def run(self, request: Request) -> Any:
        """The answer. It raises only `UsageError`, `ReplyError` or, if no reply can be to blame, `EnvError`."""
        try:
            with self._directories[request.slot]:
                return await _carry_out(self._instance(request), request.method, request.arguments)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:  # `sys.exit` would end the run with a status of its own choice
            self.discard(request.slot)
            text = traceback.format_exc()
            if request.method == "reset" or isinstance(error, EndpointError):
                raise EnvError(f"It raised:\n{text}") from None
            failure = ReplyError(text)
            line = traceback.extract_tb(error.__traceback__)[-1]
            failure.kind = type(error).__name__
            failure.place = f"{line.filename}:{line.lineno}"
            raise failure from None

    def discard(self, slot: int) -> None:
        with self._directories.pop(slot, Directory()), suppress(Exception, SystemExit):  # it is broken, or was not made
            self._made.pop(slot).close()

    def close(self) -> None:
        for slot in list(self._made):
            self.discard(slot)

    def _instance(self, request: Request) -> Env:
        if request.method == "reset":
            self._copies[request.slot] = request.copy
        copy = self._copies.get(request.slot)
        if copy is not None:
            return copy
        if request.slot not in self._made:
            with chdir(self._home):  # its name and its arguments may be relative paths
                self._made[request.slot] = make(self._name, self._env_args)
        return self._made[request.slot]


async def _carry_out(env: Env, method: str, arguments: tuple[Any, ...]) -> Any:
    if method == "reset":
        return as_text(await awaited(env.reset(*arguments)))
    if method == "act":
        return await take_step(env, env.parse(*arguments))
    if method == "step":
        return await take_step(env, *arguments)
    if method == "expert_reply":
        action = env.expert()
        return None if action is None else str(env.reply(action))
    return getattr(env, method)(*arguments)


async def awaited(answer: Any) -> Any:
    """What a method has returned, whether it is plain or async."""
    return await answer if inspect.isawaitable(answer) else answer


def finish(call: Coroutine[Any, Any, _T]) -> _T:
    """The result of a coroutine that never waits."""
    try:
        call.send(None)
    except StopIteration as end:
        return end.value
    call.close()
    raise UsageError("The environment's `reset` or `step` returns something to await. Define it with `async def`.")


async def take_step(env: Env, action: Any) -> Step:
    """`env.step`, with its answer checked. Several tool calls are carried out in order, and make one step."""
    has_calls = bool(as_schemas(env.tools)) and isinstance(action, str)
    if has_calls and action == MALFORMED:
        return Step(_MALFORMED_CALL, valid=False)
    calls = action.split("\n") if has_calls else []
    if len(calls) < 2 or not all(map(tool_call, calls)):
        return _checked(await awaited(env.step(action)))
    steps = []
    for call in calls:
        steps.append(_checked(await awaited(env.step(call))))
        if steps[-1].done or steps[-1].success:
            break
    return _as_one(steps)


def _as_one(steps: list[Step]) -> Step:
    last = steps[-1]
    rewards = [step.reward for step in steps if step.reward is not None]
    if rewards and last.success and last.reward is None:
        rewards.append(1.0)  # as in `Episode.reward`
    scores = [step.score for step in steps if step.score is not None]
    mistakes = [step.mistake for step in steps if step.mistake is not None]
    return replace(
        last,
        observation=BETWEEN_RESULTS.join(step.observation for step in steps),
        valid=all(step.valid for step in steps),
        mistake=any(mistakes) if mistakes else None,
        score=scores[-1] if scores else None,
        reward=sum(rewards) if rewards else None,
        info={name: value for step in steps for name, value in step.info.items()},
    )


def as_text(observation: Any) -> str:
    """Half of a surrogate pair, which no tokenizer or file takes, becomes a question mark."""
    if not isinstance(observation, str | Real):
        raise TypeError(f"An observation must be a text, not {observation!r:.80}.")
    return str(observation).encode(errors="replace").decode()


def _checked(step: Any) -> Step:
    """With plain Python values, which can be logged as JSON and sent to other ranks."""
    if not isinstance(step, Step):
        raise TypeError(f"`step` must return envs.Step(observation, done=..., reward=...), not {step!r:.80}.")
    if step.reward is not None and not math.isfinite(step.reward):
        raise ValueError(f"A reward must be finite, not {step.reward}.")
    if not isinstance(step.info, Mapping) or not all(hasattr(value, "__float__") for value in step.info.values()):
        raise UsageError(f"Step(info=...) takes a number for each name, not {step.info!r:.80}.")
    has_score = step.score is not None and math.isfinite(step.score)
    return Step(
        observation=as_text(step.observation),
        done=bool(step.done),
        success=bool(step.success),
        valid=bool(step.valid),
        mistake=None if step.mistake is None else bool(step.mistake),
        score=float(step.score) if has_score else None,  # type: ignore[arg-type]
        reward=None if step.reward is None else float(step.reward),
        info={str(name): float(value) for name, value in step.info.items() if math.isfinite(value)},
    )
