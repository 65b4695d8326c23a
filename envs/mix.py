"""Several environments as one: to train on a mixture, or to evaluate somewhere else than in training.

--env mix --env_args '{"train": [{"env": "chores"}, {"env": "my_world.py"}], "test": {"env": "alfworld"}}'
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from envs import Env, Step, UsageError, after_reasoning, make, tasks_of
from envs.tools import schemas_of

_PART = 'one or a list of {"env": NAME}, each of which may also have "env_args": {...} and "splits": [...]'


class Mix(Env):
    """Each argument is a split, made of one part or a list. A part has `env`, and may have `env_args` and `splits`.

    By default a part gives its training tasks to `train`, and its held-out tasks to any other split.
    """

    def __init__(self, **splits: Any) -> None:
        self._parts: dict[str, tuple[Env, list[str], str]] = {}  # by "split.number": it, its splits, its types' prefix
        for split, given in splits.items():
            for number, part in enumerate(parts := given if isinstance(given, list) else [given], 1):
                if not _is_part(part) or ":" in split:
                    raise UsageError(f"--env_args: the split '{split}' must be named without a colon, and be {_PART}.")
                prefix = f"{Path(part['env']).stem.lower()} {number}: " * (len(parts) > 1)
                self._parts[f"{split}.{number}"] = (
                    make(part["env"], part.get("env_args")),
                    part.get("splits", []),
                    prefix,
                )
        if not self._parts:
            raise UsageError(
                'mix needs --env_args, such as \'{"train": {"env": "chores"}, "test": {"env": "chores"}}\'.'
            )
        self.wrapped = [env for env, _, _ in self._parts.values()]
        self.isolated = any(env.isolated for env in self.wrapped)
        self.max_turns = max(env.max_turns for env in self.wrapped)
        alike = len({env.instructions for env in self.wrapped}) == 1
        self.instructions = self.wrapped[0].instructions if alike else ""  # otherwise `reset` prepends them
        self.without_reward = next((env.without_reward for env in self.wrapped if env.without_reward), "")
        self.tools = schemas_of(self.wrapped[0])
        if any(schemas_of(env) != self.tools for env in self.wrapped):
            raise UsageError("--env_args: all parts of a mix must have the same tools.")
        self._ids: dict[str, dict[str, Any]] = {}  # by part: its own id for each text

    def splits(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {}
        for name, (env, wanted, _) in self._parts.items():
            split, own = name.rpartition(".")[0], tasks_of(env)
            wanted = wanted or [other for other in own if (other == "train") == (split == "train")]
            if not wanted or not set(wanted) <= set(own):
                raise UsageError(f"--env_args: the `splits` of a part of '{split}' must be among {', '.join(own)}.")
            splits.setdefault(split, []).extend(dict.fromkeys(f"{name}:{t}" for other in wanted for t in own[other]))
        return splits

    def reset(self, task: str) -> str:
        self._env, own = self._find(task)
        self._turns = 0
        return self._heading(self._env) + self._env.reset(own)

    def step(self, action: str) -> Step:
        """Each part's own turn limit holds, whatever `--max_turns` allows."""
        step, self._turns = self._env.step(self._env.parse(action)), self._turns + 1
        return replace(step, done=True) if self._turns == self._env.max_turns else step

    def parse(self, reply: str) -> str:
        """It is not given the task, so a part that reads replies in its own way does that in `step`."""
        action = super().parse(reply)
        alike = all(type(env).parse is Env.parse for env in self.wrapped)
        if alike and super().parse(action) == action:  # `step` parses it again, and its own text may hold a tag
            return action
        return reply if after_reasoning(reply) else ""

    def task_type(self, task: str) -> str:
        env, own = self._find(task)
        return self._parts[task.partition(":")[0]][2] + env.task_type(own)

    def goal(self, task: str, opening: str) -> str:
        env, own = self._find(task)
        return env.goal(own, opening.removeprefix(self._heading(env)))

    def expert(self) -> str | None:
        return None if (action := self._env.expert()) is None else self._env.reply(action)

    def skills(self, task: str) -> str:
        env, own = self._find(task)
        return env.skills(own)

    def close(self) -> None:
        for env in self.wrapped:
            env.close()

    def part(self, task: str) -> Env:
        return self._find(task)[0]

    def _find(self, task: str) -> tuple[Env, str]:
        name, _, own = task.partition(":")
        env = self._parts[name][0]
        if own.lstrip("-").isdecimal() and name not in self._ids:  # its ids may be integers
            self._ids[name] = {str(task): task for tasks in tasks_of(env).values() for task in tasks}
        return env, self._ids.get(name, {}).get(own, own)

    def _heading(self, env: Env) -> str:
        return "" if env.instructions in ("", self.instructions) else f"{env.instructions}\n\n"


def action_in(env: Env, reply: str) -> str:
    """The action alone, to show or to train on. For `step`, a mixture's own `parse` may pass on the whole reply."""
    return Env.parse(env, reply) if isinstance(env, Mix) else env.parse(reply)


def _is_part(part: Any) -> bool:
    kinds = {"env": str, "env_args": dict, "splits": list}
    fits = isinstance(part, dict) and "env" in part and all(type(v) is kinds.get(k) for k, v in part.items())
    return fits and all(isinstance(split, str) for split in part.get("splits", []))
