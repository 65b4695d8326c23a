"""What an environment is, and how one is found by name. Nothing in `envs` imports torch."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from envs._directory import Directory
from envs.redaction import redact
from envs.tools import MALFORMED, as_schemas, calls_in

DEFAULT_ENV = "alfworld"
Message = dict[str, Any]  # as `apply_chat_template` takes it: `role`, `content`, and perhaps `tool_calls`

_FOLDERS = {
    "envs": "alfworld ama_bench chores memoryarena minihack mix passcode reasoning_gym scienceworld tau2_retail "
    "textarena webshop",
    "envs.sql": "intercode_sql lifelong_db",
    "envs.shell": "appworld intercode_bash intercode_ctf lifelong_os",
}
_BUILT_IN = {name: f"{folder}.{name}" for folder, names in _FOLDERS.items() for name in names.split()}
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet")
_CHECKED_TYPES = {bool: "true or false", str | None: "a text"}  # of a shipped environment's arguments
_IMPORTED: dict[Path, tuple[ModuleType, str | None]] = {}  # users' files, and the directory that each changed to
_DEFINED: dict[str, type["Env"]] = {}  # by `name_of`
_ACTION = r"<action>(?P<action>(?:(?!<action>).)*?)</action>"
_JSON_CALL = r"""\{\s*"(?:name|type|arguments|parameters)"\s*: (?: "(?:[^"\\]|\\.)*+" | [^"<] )*+"""
_XML_CALL = r"<tool_call>\s*<function= .*? (?: </function>\s*</tool_call> | \Z )"
_OPEN = "<think(?:ing)?>"
_CLOSE = "</think(?:ing)?>"
_MARKUP = re.compile(
    rf"""
    # A tag is plain text inside an action or a call, in quotes, or in the words "<think> (</think>) tags".
    (?P<text> {_ACTION} | {_JSON_CALL} | {_XML_CALL}
      | ["'`] (?:{_OPEN}|{_CLOSE}) ["'`] | (?<=[ ]) {_OPEN} (?:[ ]{_CLOSE})? [ ]tags\b )
    | {_OPEN} .*? (?: {_CLOSE} (?![ ]tags\b) | (?P<open_thought> \Z ) )
    | (?P<lone_close> {_CLOSE} )
    # gpt-oss reasons in its analysis channel. The markers of its other channels are dropped.
    | <\|channel\|>analysis .*? (?: <\|end\|> | (?=<\|channel\|>final) | (?P<open_channel> \Z ) )
    | <\|(?:start|channel|constrain)\|> [^<]* | <\|(?:message|end|return|call)\|>
    """,
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)


class UsageError(Exception):
    """Bad input. The message names the cause and the fix, and scripts print it without a traceback."""


class NotInstalledError(UsageError):
    """This machine lacks a package, a program or data. A plan for another machine goes on without it."""


class EndpointError(RuntimeError):
    """For an environment to raise when its judge or customer has failed. The episode is left out, with no replay."""


@dataclass(frozen=True)
class Step:
    """The environment's answer to one action."""

    observation: str
    done: bool = False
    success: bool = False  # the task is complete; an episode can be done without it
    valid: bool = True  # the action was one that could be carried out here
    mistake: bool | None = None  # optional: by a rule of this world, the action was the wrong one. Never shown
    score: float | None = None  # optional: the benchmark's partial credit so far, at most 1. Reported, not trained on
    reward: float | None = None  # optional: for this step alone. Without one, a success counts 1 and all else 0
    info: Mapping[str, float] = field(default_factory=dict, compare=False)  # optional: metrics, logged as info/NAME

    def __post_init__(self) -> None:
        if hasattr(self.success, "__float__") and not (self.success >= 0 and float(self.success).is_integer()):
            raise UsageError(f"Step(success={self.success}): success is true or false. Give a number as `reward`.")


class Env(ABC):
    """A text world that runs one episode at a time and is reused for many.

    `--env_args` goes to the constructor. The same task and actions must always give the same observations.
    `reset` and `step` may be `async def`, and the episodes then run side by side.
    """

    instructions: str = ""  # is prepended to the first observation
    max_turns: int = 20  # the caller enforces it, and `--max_turns` overrides it
    isolated: bool = False  # True runs it in worker processes: for slow or thread-unsafe simulators
    context: int = 0  # tokens that its prompts need: the default of `--max_context` is raised to this
    whole_history: bool = False  # True makes `--history all` the default: for conversations, which have no other state
    tools: Sequence[dict[str, Any]] = ()  # JSON schemas, which the model's chat template renders: see tools.py
    without_reward: str = ""  # if some tasks cannot be judged, this says which. No success is then reported
    shared_args: Mapping[str, Any] = {}  # those of its arguments that a table of --eval_env gets too
    revision: int = 0  # raise it when a fix changes the tasks. A stopped run then goes on with the new ones
    _wrapped_parts: Sequence["Env"] = ()  # the parts of a mix or a passcode

    @classmethod
    def needs(cls, env_args: dict[str, Any]) -> tuple[int, bool]:
        """`context` and `whole_history`. Override it where they depend on the constructor's arguments."""
        return cls.context, cls.whole_history

    @classmethod
    def upgrade_args(cls, env_args: dict[str, Any]) -> dict[str, Any]:
        """For a shipped environment whose defaults have changed: what a run of revision 0 meant by these arguments."""
        return env_args

    @abstractmethod
    def splits(self) -> dict[str, list[str]]:
        """Task ids by split. `train` is trained on, and every other split is held out."""

    @abstractmethod
    def reset(self, task: str) -> str:
        """Start a task and return the first observation, which states the goal."""

    @abstractmethod
    def step(self, action: str) -> Step:
        """Carry out an action, which may be any text at all."""

    def parse(self, reply: str) -> str:
        """The action in a model's reply, outside its reasoning: the last one in action tags, or else all the text.

        It is empty if the reply ends inside its reasoning, and `step` should then do nothing. With `tools`, a reply's
        calls become a line of JSON each, and `step` gets them one at a time. It never gets a malformed one.
        """
        text = after_reasoning(reply)
        schemas = as_schemas(self.tools)
        calls = calls_in(text, schemas) if schemas else []
        if calls is None:
            return MALFORMED
        if calls:
            return "\n".join(call.action() for call in calls)
        tagged = re.findall(_ACTION, text, re.DOTALL | re.IGNORECASE)
        return tagged[-1].strip() if tagged else text

    def reply(self, action: str) -> str:
        """An action as the instructions ask for it to be written. SFT on the expert's episodes trains on this.

        A thought in it must not depend on the action, or the model learns to decide there and only copy the action.
        """
        return action

    def task_type(self, task: str) -> str:
        """Success is also reported for each type of task."""
        return "all"

    def goal(self, task: str, opening: str) -> str:
        """The part of `opening`, the initial observation, that says what is wanted. A memory is searched with it."""
        return opening

    def expert(self) -> str | None:
        """Optional: the expert's next action, or None if it gives up. Asked before every step of its episode."""
        raise NotImplementedError

    def skills(self, task: str) -> str:
        """Optional: advice for this task, to be shown to a teacher."""
        raise NotImplementedError

    def earlier_messages(self, task: str) -> list[Message]:
        """Optional: the chat before the initial observation, such as a system message and earlier turns.

        The initial observation follows as the user's, or as the tool's if the last call here still lacks its result.
        """
        return []

    def task_tools(self, task: str) -> Sequence[dict[str, Any]]:
        """Optional: the tools of one task. Set `tools` to them in `reset` too, so that `parse` reads their calls."""
        return self.tools

    def demonstrated_chat(self, task: str) -> list[Message]:
        """Optional: a whole chat, from its first message. SFT trains on each reply in it, in place of the expert's."""
        return []

    def evaluation_splits(self) -> dict[str, list[str]]:
        """The tasks by split, where this environment is only evaluated."""
        return {split: tasks for split, tasks in tasks_of(self).items() if split != "train"}

    def content_key(self, task: str) -> str | None:
        """Optional: equal for the same task in two environments, such as one question in two files."""
        return None

    def for_worker(self, task: str) -> "Env | None":
        """Optional, if `isolated`: a small copy that can run this task. A worker is sent it, and makes no instance."""
        return None

    def notes_for_user(self) -> str:
        """Optional: a few lines that are printed once, as a run starts."""
        return ""

    def close(self) -> None:  # noqa: B027
        """Optional: release what the environment holds."""


_METHODS = [name for name, member in vars(Env).items() if inspect.isfunction(member)]


def undated_template(tokenizer: Any) -> str:
    """The chat template with a fixed day wherever it writes today's date, so that no reply depends on that."""
    day = date(2024, 7, 26)
    return re.sub(
        r"strftime_now\((['\"])(.*?)\1\)", lambda call: repr(day.strftime(call[2])), tokenizer.get_chat_template()
    )


def after_reasoning(reply: str) -> str:
    """The text of a reply outside its reasoning, stripped, or "" if the reply ends inside its reasoning.

    Reasoning is in `<think>` or `<thinking>` tags, or in gpt-oss's analysis channel. A closing tag without an opening
    one ends reasoning that the chat template opened, so all that precedes it is reasoning.
    """
    pieces: list[str] = []
    start = 0
    for markup in _MARKUP.finditer(reply):
        if markup.lastgroup == "text":
            continue
        if markup.lastgroup in ("open_thought", "open_channel"):
            return ""
        if markup.lastgroup == "lone_close":
            pieces.clear()
        else:
            pieces.append(reply[start : markup.start()].strip())
        start = markup.end()
    pieces.append(reply[start:].strip())
    return "\n".join(piece for piece in pieces if piece)


def provides(env: Env, method: str) -> bool:
    """Whether `env` has an optional method, such as `expert` or `skills`. A wrapper has those of all its parts."""
    if env._wrapped_parts:
        return all(provides(part, method) for part in env._wrapped_parts)
    return getattr(type(env), method) is not getattr(Env, method)


def is_async(env: Env) -> bool:
    """Whether `reset` or `step` must be awaited. A wrapper's must, if those of any part must."""
    is_own = inspect.iscoroutinefunction(env.reset) or inspect.iscoroutinefunction(env.step)
    return is_own or any(is_async(part) for part in env._wrapped_parts)


def tasks_of(env: Env) -> dict[str, list[Any]]:
    """`env.splits()` as lists of plain texts or integers, though it may give ranges or numpy's arrays."""
    splits = {}
    for split, tasks in env.splits().items():
        splits[str(split)] = [task.item() if hasattr(task, "item") else task for task in tasks]
    return splits


def needs_of(name: str, env_args: dict[str, Any]) -> tuple[int, bool]:
    """An environment's `context` and `whole_history`, without making it."""
    return class_of(name).needs(env_args)


def upgraded_args(name: str, env_args: dict[str, Any]) -> dict[str, Any]:
    """The `env_args` of a run that recorded no `revision`, with the defaults that have changed since written out."""
    return class_of(name).upgrade_args(env_args) if _is_shipped(name) else env_args


def _is_shipped(name: str) -> bool:
    return name.lower() in _BUILT_IN or is_table(name)


def class_of(name: str) -> type[Env]:
    """`Env` itself if there is no such environment, which `make` will say."""
    with suppress(UsageError), Directory():
        return _find(name)
    return Env


def require_packages(extra: str, *packages: str) -> None:
    """Refuse to go on without the packages of one of the project's extras."""
    for package in packages:
        if not importlib.util.find_spec(package):
            raise NotInstalledError(f'{package} is not installed. In the checkout: pip install ".[{extra}]"')


def is_table(name: str) -> bool:
    """Whether `--env` names a table of questions: a file, a folder of them, or a Hugging Face dataset."""
    lowered = name.lower()
    if lowered.removesuffix(".gz").endswith(_TABLES) or lowered.startswith("hf:"):
        return True
    return lowered not in _BUILT_IN and os.path.isdir(os.path.expanduser(name))


def name_of(env: "str | Path | type[Env]") -> str:
    """What a setting holds for a path, or for a class such as a notebook's. Only this process can make the class."""
    if isinstance(env, Env):
        raise UsageError(f"Give the class {type(env).__name__}, not an instance. Its arguments go into env_args.")
    if not isinstance(env, type):
        return str(env)
    if not issubclass(env, Env) or env.__abstractmethods__:
        raise UsageError(f"{env.__name__} must be a subclass of envs.Env that defines splits, reset and step.")
    if env.isolated:
        raise UsageError(f"Worker processes cannot import {env.__name__}. Save it in a .py file, and give that.")
    _DEFINED[f"class:{env.__name__}"] = env
    return f"class:{env.__name__}"


def make(name: str, env_args: dict[str, Any] | None = None) -> Env:
    """Build a shipped environment by name, the one that a Python file defines, or one from a file of questions."""
    directory = Directory()
    with directory:
        env = _construct(name, env_args or {})
    methods = {method: getattr(env, method) for method in _METHODS if callable(getattr(env, method))}
    for method, function in methods.items():
        if inspect.iscoroutinefunction(function) and method not in ("reset", "step"):
            raise UsageError(f"{type(env).__name__}.{method} is async, but only `reset` and `step` may be.")
    if directory.path and not is_table(name):  # its file or its constructor has changed the directory
        vars(env).update({method: directory.around(function) for method, function in methods.items()})
        vars(env)["isolated"] = env.isolated or is_async(env)  # it cannot wait there while the trainer goes on here
    return env


def _construct(name: str, env_args: dict[str, Any]) -> Env:
    kind = partial(_find(name), name) if is_table(name) else partial(_find(name))  # type: ignore[call-arg]
    signature = inspect.signature(kind)
    try:
        given = signature.bind(**env_args).arguments
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "none"
        raise UsageError(f"--env_args does not fit {name}: {error}. Its arguments are: {accepted}.") from None
    for key, value in given.items():
        wanted = signature.parameters[key].annotation
        if _is_shipped(name) and wanted in _CHECKED_TYPES and not isinstance(value, wanted):
            raise UsageError(f"--env_args: {key} must be {_CHECKED_TYPES[wanted]}, not {redact(value)!r}.")
    try:
        return kind(**env_args)
    except SystemExit as error:  # it would end the run with a status of its own choice
        raise UsageError(f"{name} called sys.exit({error.code!r}) as it was made.") from None


def import_file(path: Path) -> ModuleType:
    """A user's Python file. It is run once, but a change of directory that it makes is repeated on each import."""
    path = path.resolve()
    if path not in _IMPORTED:
        before = os.getcwd()
        module = _run_file(path)
        _IMPORTED[path] = module, os.getcwd() if os.getcwd() != before else None
    module, changed_to = _IMPORTED[path]
    if changed_to:
        os.chdir(changed_to)
    return module


def _run_file(path: Path) -> ModuleType:
    """It can import the files beside it, unless an installed package has the same name."""
    spec = importlib.util.spec_from_file_location(f"_env_{path.stem}", path)
    if not (spec and spec.loader):
        raise UsageError(f"{path} is neither a Python file nor a table ({', '.join(_TABLES)}).")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        spec.loader.exec_module(module)
    except SystemExit as error:
        raise UsageError(f"{path} called sys.exit({error.code!r}) as it was imported.") from None
    return module


def _find(name: str) -> type[Env]:
    if name in _DEFINED:
        return _DEFINED[name]
    if is_table(name):
        return importlib.import_module("envs.questions").Questions
    if name.lower() in _BUILT_IN:
        module = importlib.import_module(_BUILT_IN[name.lower()])
    elif Path(name).is_file():
        module = import_file(Path(name))
    elif name.startswith("class:"):
        raise UsageError(f"{name} was defined in another process. Save it in a .py file, and give that as --env.")
    else:
        names = ", ".join(sorted(_BUILT_IN))
        raise UsageError(f"No environment '{name}'. Give one of {names}, a .py file, a table or hf:NAME.")
    classes = {value for value in vars(module).values() if inspect.isclass(value) and issubclass(value, Env)}
    own = [kind for kind in classes if kind.__module__ == module.__name__]
    if len(own) != 1:
        raise UsageError(f"{name} must define exactly one subclass of envs.Env, but it defines {len(own)}.")
    if own[0].__abstractmethods__:
        raise UsageError(f"{name}: {own[0].__name__} must define {', '.join(sorted(own[0].__abstractmethods__))}.")
    return own[0]
