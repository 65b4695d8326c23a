"""What the three shell benchmarks share: an episode of bash commands in a sandbox, which ends with `submit`.

What `Shell` adds to `Env` is for those three subclasses, and is no part of their public interface.
"""

import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from envs import NotInstalledError, Step, UsageError, _data
from envs._expert import WithThought
from envs._infrastructure import infrastructure
from envs.shell._sandbox import Limits, Result, Sandbox, require

_ASK_REASONING = "Reason briefly in <think> </think> tags, then give one action in <action> </action> tags."
_ASK_BARE = "Reply with one action and nothing else."
_STOPPED = {
    "time": "it ran for more than {0.seconds:g} seconds",
    "output": "it printed more than {0.output} bytes",
    "memory": "it took more than {0.memory_mb} MB of memory",
    "processes": "it started more than {0.processes} processes",
}
# When the command ends, its last background job gets five more seconds, and its folder is reported after a NUL.
_ON_EXIT = (
    '{ set +eux; for _ in {1..50}; do kill -0 $! || break; sleep 0.1; done; printf "\\0cwd:%s" "$PWD" >&9; } 2>&-'
)


class Terminal(Sandbox):
    """A sandbox that remembers the current folder. Variables and background jobs end with each command."""

    folder = "/"
    keeps_folder = True

    def enter(self, command: str) -> Result:
        result = self.run(
            f"exec 9>&1; trap {shlex.quote(_ON_EXIT)} EXIT; cd {shlex.quote(self.folder)} 2>&-; unset OLDPWD; "
            f"eval -- {shlex.quote(command)}"
        )
        if report := re.search("\0cwd:(/[^\0]{0,4096})\\Z", result.output):
            self.folder = report[1] if self.keeps_folder else "/"
            return replace(result, output=result.output[: report.start()])
        return result


class Shell(WithThought):
    """`reasoning` asks for think and action tags. The state is judged at `submit`, or after `turns` actions. An
    observation shows at most `output_chars` characters. `system` is the root tree whose programs are offered."""

    context = 8192
    isolated = True  # a command may take its whole time limit
    limits = Limits(seconds=10)

    def __init__(self, reasoning: bool = True, turns: int = 10, output_chars: int = 1500, system: str = "/") -> None:
        for name, value in (("turns", turns), ("output_chars", output_chars)):
            if type(value) is not int or value < 1:
                raise UsageError(f"--env_args: {name} must be a whole number from 1, not {value!r}.")
        if not (isinstance(system, str) and os.path.isfile(os.path.expanduser(f"{system}/usr/bin/bash"))):
            raise UsageError(f"--env_args: system must be a root tree that holds usr/bin/bash, not {system!r}.")
        self.max_turns, self._output_chars, self._reasoning = turns, output_chars, reasoning
        self._system = os.path.realpath(os.path.expanduser(system))
        self._terminal: Terminal | None = None
        self.many_users = require(self._system)
        self.load_tasks()

    @abstractmethod
    def load_tasks(self) -> None:
        """Find the data."""

    @abstractmethod
    def prepare(self, task: str, terminal: Terminal) -> str:
        """Set a task up, and return its text."""

    @abstractmethod
    def grade(self, terminal: Terminal, answer: str) -> tuple[bool, float]:
        """Success and the benchmark's score. `answer` is what followed `submit`."""

    @infrastructure("The sandbox")
    def reset(self, task: str) -> str:
        self.close()
        self.task, self._turn = task, 0
        self.last_command: tuple[str, Result] | None = None  # the last command and what came of it
        self._terminal = self.new_terminal()
        return f"Task: {self.prepare(task, self._terminal)}\n{_ASK_REASONING if self._reasoning else _ASK_BARE}"

    @infrastructure("The sandbox")
    def step(self, action: str) -> Step:
        if self._terminal is None:
            return Step("The episode is over.", done=True, valid=False)
        self._turn += 1
        command = self.read_command(action)
        submitted = re.fullmatch(r"submit(?:\s+(.*))?", command, re.IGNORECASE | re.DOTALL)
        if submitted:
            observation, valid = "Submitted.", True
        elif not command:
            observation, valid = "That was no command.", False
        else:
            result = self._terminal.enter(command)
            self.last_command = command, result
            observation, valid = self._describe(result), result.status == 0
        if not submitted and self._turn < self.max_turns:
            return Step(observation, valid=valid)
        success, score = self.grade(self._terminal, (submitted and submitted[1]) or "")
        self.close()
        return Step(observation, done=True, success=success, valid=valid, score=score)

    def goal(self, task: str, opening: str) -> str:
        return opening.removesuffix(_ASK_REASONING).removesuffix(_ASK_BARE).removeprefix("Task: ").strip()

    def close(self) -> None:
        if self._terminal is not None:
            self._terminal.close()
            self._terminal = None

    def new_terminal(self) -> Terminal:
        return Terminal(self.limits, system=self._system)

    def read_command(self, action: str) -> str:
        """Models like to put a command in a code block."""
        fenced = re.fullmatch(r"```(?:(?:bash|sh|shell)?[ \r]*\n)?(.*)```", action.strip(), re.DOTALL)
        return (fenced[1] if fenced else action).replace("\r\n", "\n").replace("\0", "").strip()

    def _describe(self, result: Result) -> str:
        if result.exceeded:  # how far it got differs from one run to the next, so that is not shown
            return f"The command was stopped: {_STOPPED[result.exceeded].format(self.limits)}."
        text = result.output.replace("\0", "").rstrip("\n")
        if (gap := len(text) - self._output_chars) > 0:
            head = self._output_chars * 2 // 3
            text = f"{text[:head]}\n[{gap} characters are left out]\n{text[head + gap :]}"
        return (text or "(no output)") + (f"\n(exit status {result.status})" if result.status else "")

    def require_programs(self, packages: dict[str, str]) -> None:
        """Without a program that a task's own scripts call, the task would be judged wrongly."""
        folders = [Path(self._system, "usr", name) for name in ("bin", "sbin")]
        if missing := [name for name in packages if not any(os.path.lexists(folder / name) for folder in folders)]:
            where = "" if self._system == "/" else f" in {self._system}"
            wanted = " ".join(sorted({packages[name] for name in missing}))
            raise NotInstalledError(f"These tasks need {', '.join(missing)}{where}. Run: sudo apt install {wanted}")

    def data_folder(self, variable: str, fix: str) -> Path:
        folder = _data.data_folder(variable, fix)
        hidden = self._system == "/" and folder.parts[1:3] in (("usr", "local"), ("usr", "src"))
        if folder.is_relative_to(Path(self._system, "usr")) and not hidden:
            raise UsageError(f"The sandbox would show the solutions in {folder}. Move them, and set {variable}.")
        return folder


def split(keys: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The authors give no splits. Of (task, key) pairs, every fifth key is held out, with all tasks that share it."""
    splits: dict[str, list[str]] = {"train": [], "test": []}
    ranks: dict[str, int] = {}
    for task, key in keys:
        splits["test" if ranks.setdefault(key, len(ranks)) % 5 == 1 else "train"].append(task)
    return splits
