"""AppWorld: everyday tasks, done by writing Python that calls the APIs of nine apps.

The upstream package needs pydantic 1, so it lives in a virtual environment of its own and is spoken to over HTTP.
Each episode has a new server in a new sandbox, from its first code to its end.

The splits are upstream's. Success is its task goal completion, and the score is the share of tests that pass. An
episode that reaches the turn limit fails unchecked. As upstream, code can change the apps' databases without the APIs.
Each server takes 260 MB or more, so set --parallel_episodes to what your memory allows. Servers start faster if you run
compileall on that environment's lib/, since the sandbox cannot save what it compiles.
"""

import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from envs import Env, NotInstalledError, Step, UsageError
from envs._infrastructure import infrastructure
from envs.shell import _appworld_server, _sandbox

_SPLITS = ("train", "dev", "test_normal", "test_challenge")
_DOWNLOAD = "Run `appworld download data --root FOLDER` from its virtual environment, and set APPWORLD_ROOT to FOLDER."
_LONGEST_CODE = 20_000  # characters
_INSTRUCTIONS = """\
Do a task for your supervisor by writing Python, one block a turn. Variables last, and you see only what you print.
You reach the supervisor's apps through `apis`. To learn how:
print(apis.api_docs.show_app_descriptions())
print(apis.api_docs.show_api_descriptions(app_name="supervisor"))
print(apis.api_docs.show_api_doc(app_name="supervisor", api_name="show_account_passwords"))
Nobody will answer questions. End with `apis.supervisor.complete_task()`, or if the task asks for something, with \
`apis.supervisor.complete_task(answer=...)`, giving the bare number, name or yes or no."""
_ASK = "Reason briefly in <think> </think> tags, then give the code in <action> </action> tags."
_SKILLS = (
    "- Read an API's documentation before you first call it.",
    "- Get the passwords from the supervisor app, log in to each app that you need, and keep its access token.",
    "- Lists come in pages. Raise `page_index` until a page is empty.",
    "- Friends, family and the like are the contacts in the phone app. Look values up, and never make them up.",
    "- Look before you change anything, and change nothing that the task does not ask for.",
    "- Give `complete_task` an answer only if the task is a question.",
)


class AppWorld(Env):
    """A block of code may run for `seconds`, and `characters` of its output are shown. A server may use `memory_mb`."""

    instructions = _INSTRUCTIONS
    max_turns = 40
    context, whole_history = 32768, True
    isolated = True  # a step waits for the server

    def __init__(self, seconds: int = 100, characters: int = 10_000, memory_mb: int = 2048) -> None:
        for name, value in (("seconds", seconds), ("characters", characters), ("memory_mb", memory_mb)):
            if type(value) is not int or not 0 < value <= 1_000_000:
                raise UsageError(f"--env_args: {name} must be a whole number from 1 to 1000000, not {value!r}.")
        if not (venv := os.environ.get("APPWORLD_VENV")):
            raise NotInstalledError(
                f"AppWorld needs a virtual environment of its own. Run: {_appworld_server.INSTALL}."
            )
        self._installation = _appworld_server.locate(Path(venv).expanduser().absolute())
        self._data = (Path(os.environ.get("APPWORLD_ROOT") or ".").expanduser() / "data").resolve()
        for name in ("tasks", "base_dbs", "api_docs", *(f"datasets/{split}.txt" for split in _SPLITS)):
            if not (self._data / name).exists():
                raise NotInstalledError(f"There is no {self._data / name}. {_DOWNLOAD}")
        for shown in (*self._installation.shown, Path("/usr/share"), Path("/usr/lib")):
            if self._data.is_relative_to(shown):
                raise UsageError(f"The agent can read {shown}, and so the solutions. Move {self._data} out of it.")
        _sandbox.require()
        self._seconds, self._characters, self._memory_mb = seconds, characters, memory_mb
        self._world: _appworld_server.World | None = None

    def splits(self) -> dict[str, list[str]]:
        return {split: list(_tasks(self._data, split)) for split in _SPLITS}

    def reset(self, task: str) -> str:
        self.close()
        if not any(task in _tasks(self._data, split) for split in _SPLITS):
            raise UsageError(f"No AppWorld task '{task}' in {self._data}.")
        self._task, specs = task, self._read(task, "specs.json")
        who = "{first_name} {last_name}, {email}, phone {phone_number}".format_map(specs["supervisor"])
        return f"Your supervisor: {who}\nTask: {specs['instruction']}\n{_ASK}"

    @infrastructure("AppWorld")
    def step(self, action: str) -> Step:
        code = action.replace("\0", "").encode(errors="replace").decode().strip()
        if not 0 < len(code) <= _LONGEST_CODE:
            return Step(f"Give a block of code, of at most {_LONGEST_CODE} characters.", valid=False)
        if self._world is None:  # not in `reset`, which is also called just to learn a task's goal
            self._world = _appworld_server.World(
                self._installation, self._data, self._task, self._seconds, self._memory_mb
            )
        try:
            output, completed = self._world.execute(code)
        except _appworld_server.Stopped as why:
            self.close()
            return Step(f"Your code ended the session: {why}.", done=True, valid=False, score=0.0)
        observation, valid = self._shown(output), not output.startswith("Execution failed.")
        if not completed:
            return Step(observation, valid=valid)
        try:
            success, score = self._world.check()
        finally:
            self.close()
        return Step(observation, True, success, valid, score=score)

    def parse(self, reply: str) -> str:
        """In action tags or not, the code may appear in a Markdown fence. Of several, the first is taken."""
        action = super().parse(reply)
        fenced = re.search(r"(?ms)^[ \t]*```\w*[ \t\r]*\n(.*?)(?:^[ \t]*```|\Z)", action)
        return fenced[1].strip() if fenced else action

    def reply(self, action: str) -> str:
        return f"<action>\n{action}\n</action>"

    def task_type(self, task: str) -> str:
        return f"difficulty {self._read(task, 'ground_truth/metadata.json')['difficulty']}"

    def goal(self, task: str, opening: str) -> str:
        return self._read(task, "specs.json")["instruction"]

    def skills(self, task: str) -> str:
        return "\n".join(_SKILLS)

    def close(self) -> None:
        if self._world is not None:
            self._world.close()
            self._world = None

    def _shown(self, output: str) -> str:
        """An object's address differs in every process, and would make replays differ."""
        text = re.sub(r"(?<= at )0x[0-9a-f]{6,}", "0x0", output).strip().encode(errors="replace").decode()
        if (gap := len(text) - self._characters) <= 0:
            return text
        half = self._characters // 2  # an error's cause comes last
        return f"{text[:half]}\n[{gap} characters are left out. Print less at a time.]\n{text[half + gap :]}"

    def _read(self, task: str, name: str) -> dict[str, Any]:
        try:
            return json.loads((self._data / "tasks" / task / name).read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read {name} of the task {task}: {error}. {_DOWNLOAD}") from None


@cache
def _tasks(data: Path, split: str) -> tuple[str, ...]:
    """A line is an id, perhaps with a tag after a colon."""
    lines = (data / "datasets" / f"{split}.txt").read_text("utf-8-sig").splitlines()
    return tuple(dict.fromkeys(line.partition(":")[0].strip() for line in lines if line.strip()))
