"""LifelongAgentBench's OS tasks (Zheng et al., 2025): administer a Linux machine, which a script then checks.

Every fifth task is `test`, and seven that call apt or write into /bin are left out. Unlike upstream, a malformed reply
costs only a turn. It has run only on the copy of the tasks in MemTensor/MemRL, where up to four references fail.
"""

import ast
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from envs import UsageError, require_packages
from envs._data import GET_LIFELONG, lifelong_tasks
from envs.shell._sandbox import Limits
from envs.shell._shell import Shell, Terminal, split

_INSTRUCTIONS = (
    "Carry out a task on a Linux machine with no network, where you are root. Each action is a bash script, which "
    "starts in / and gets no keyboard input, and you see its output. When the machine is as the task asks, use the "
    "action `submit`."
)
_SKILLS = (
    "- Do the whole task in one script, with absolute paths and without sudo. Mend what fails, then `submit`.\n"
    "- Make groups before users and folders before files. Set owners before permissions.\n"
    "- Names, paths, modes and texts must be exactly those of the task."
)
_PACKAGES = {"addgroup": "adduser", "useradd": "passwd", "vi": "vim", "pgrep": "procps"}
# Installing a package needs the network, and the system's programs are read-only.
_IMPOSSIBLE = re.compile(r"\bapt(-get)? |(>|touch|ln -sf? \S+) (/usr)?/bin/")


@dataclass(frozen=True)
class _Task:
    instruction: str
    setup: str
    reference: str
    check: str
    skills: list[str]


class LifelongOs(Shell):
    instructions = _INSTRUCTIONS
    limits = Limits(seconds=20)

    def __init__(self, reasoning: bool = True, turns: int = 5, output_chars: int = 1500, system: str = "/") -> None:
        super().__init__(reasoning, turns, output_chars, system)

    def load_tasks(self) -> None:
        require_packages("lifelong_os", "pyarrow")
        if not self.many_users:
            raise UsageError(
                "These tasks add users, but this account may lend the sandbox only its own. Run `sudo apt install "
                "uidmap`, and see that /etc/subuid and /etc/subgid list you: "
                "`sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER`. Or run as root."
            )
        self._tasks = _read(self.data_folder("LIFELONG_DATA", GET_LIFELONG))
        scripts = "\n".join(f"{task.setup}\n{task.reference}\n{task.check}" for task in self._tasks.values())
        self.require_programs({name: package for name, package in _PACKAGES.items() if f"{name} " in scripts})

    def splits(self) -> dict[str, list[str]]:
        return split((name, task.instruction) for name, task in self._tasks.items())

    def expert(self) -> str:
        reference = self._tasks[self.task].reference
        return "submit" if self.last_command and self.last_command[0] == self.read_command(reference) else reference

    def skills(self, task: str) -> str:
        return f"{_SKILLS}\n- Commands that suit this task: {', '.join(self._tasks[task].skills)}."

    def read_command(self, action: str) -> str:
        """This also reads upstream's two forms: `Act: bash` with blocks of code, and `Act: finish`."""
        if act := re.search(r"\bAct:\s*(bash|finish)", action, re.IGNORECASE):
            blocks = re.findall(r"```bash\r?\n(.*?)\n```", action, re.DOTALL)
            action = "submit" if act[1].lower() == "finish" else "\n\n".join(blocks)
        return super().read_command(action)

    def prepare(self, task: str, terminal: Terminal) -> str:
        if task not in self._tasks:
            raise UsageError(f"No LifelongAgentBench OS task '{task}'.")
        terminal.keeps_folder = False  # as upstream
        if (result := terminal.enter(self._tasks[task].setup)).status:
            raise RuntimeError(f"The setup of task {task} failed: {result}")
        return self._tasks[task].instruction

    def grade(self, terminal: Terminal, answer: str) -> tuple[bool, float]:
        # No process of the agent's is left to read the script, and no file of its own is on the front of PATH.
        result = terminal.run(self._tasks[self.task].check)
        if result.exceeded == "time":  # on a busy machine, this says nothing of the agent's work
            raise RuntimeError(f"The check of task {self.task} ran out of time.")
        passed = result.status == 0
        return passed and self.last_command is not None, float(passed)


@cache
def _read(folder: Path) -> dict[str, _Task]:
    tasks = lifelong_tasks(folder, "os_interaction", _task)
    return {id: task for id, task in tasks.items() if not _IMPOSSIBLE.search(f"{task.setup}\n{task.reference}")}


def _task(record: dict[str, Any]) -> _Task:
    nested = (record[key] for key in ("initialization_command_item", "evaluation_info", "skill_list"))
    setup, info, skills = (ast.literal_eval(value) if isinstance(value, str) else value for value in nested)
    items = (setup, info["ground_truth_command_item"], info["evaluation_command_item"])
    if any(item["command_name"] != "bash" for item in items):
        raise ValueError("only bash scripts can be run")
    first, reference, check = (item["script"].strip() for item in items)
    return _Task(record["instruction"].strip(), first, reference, check, list(skills))
