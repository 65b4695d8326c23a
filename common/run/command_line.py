"""How a script starts, and how its settings are read: defaults, laptop values, --config, then flags."""

import argparse
import inspect
import json
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args, get_type_hints

from jsonargparse import ArgumentError, ArgumentParser

from common import ranks
from common.run import stopping
from common.settings import TINY_MODELS, Settings, require
from envs import UsageError, default_settings

_S = TypeVar("_S", bound=Settings)


def parse(kind: type[_S], laptop: dict[str, Any], arguments: list[str] | None = None) -> _S:
    """Read the command line. With a tiny student, the values in `laptop` replace the dataclass's defaults."""
    arguments, changes = _take_changes(sys.argv[1:] if arguments is None else arguments)
    settings = _read(kind, {}, arguments)
    defaults = laptop if settings["student"].lower() in TINY_MODELS else {}
    if (env := _read(kind, defaults, arguments)["env"]).lower() != defaults.get("env", kind.env):
        # The script's own were chosen for its default environment. A tiny model has no room for a longer context.
        defaults = (defaults or default_settings(env, kind.max_context)) | {"env_args": {}, "max_turns": None}
    settings = _read(kind, defaults, arguments)
    for keys, value in changes:
        settings["env_args"] = _changed(settings["env_args"], keys, value)
    usual = defaults.get("env_args", kind().env_args)
    if dropped := {key: value for key, value in usual.items() if key not in settings["env_args"]}:
        fix = "To keep them, change one key at a time: --env_args.KEY VALUE"
        ranks.say(f"Warning: --env_args replaces this script's defaults, and drops {json.dumps(dropped)}. {fix}")
    return kind(**settings)


def main(train: Callable[[_S], None], kind: type[_S], laptop: dict[str, Any]) -> None:
    """Run a script. Bad input, a `RunFault` or a signal ends in a message; any other error keeps its traceback."""
    try:
        stopping.end_with_launcher()
        train(parse(kind, laptop))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        ranks.abort(2)
    except stopping.RunFault as error:
        print(f"error: {error}", file=sys.stderr)
        ranks.abort(1)
    except stopping.Interrupted as stop:
        ranks.abort(128 + stop.number)
    except Exception:
        if ranks.SIZE == 1:
            raise
        traceback.print_exc()
        ranks.abort(1)


def _take_changes(arguments: list[str]) -> tuple[list[str], list[tuple[list[str], Any]]]:
    """The other arguments, and the keys and value of each `--env_args.KEY VALUE`. A value is JSON, or else text."""
    others, changes, rest = [], [], iter(arguments)
    for argument in rest:
        if not argument.startswith("--env_args."):
            others.append(argument)
            continue
        flag, equals, given = argument.partition("=")
        text = given if equals else next(rest, None)
        if text is None or (text.startswith("--") and not equals):
            raise UsageError(f"{flag} needs a value.")
        try:
            value = json.loads(text.lower() if text.lower() in ("true", "false", "null") else text)
        except ValueError:
            value = text
        changes.append((flag.split(".")[1:], value))
    return others, changes


def _changed(given: Any, keys: list[str], value: Any) -> Any:
    """A copy of a nested object with one value replaced."""
    if not keys:
        return value
    given = given if isinstance(given, dict) else {}
    return given | {keys[0]: _changed(given.get(keys[0]), keys[1:], value)}


def _read(kind: type[Settings], defaults: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    source = "".join(inspect.getsource(base) for base in reversed(kind.__mro__[:-1]))
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    parser = ArgumentParser(description=kind.__doc__, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--config", action="config", help="a YAML file of settings; flags override it")
    types, values = get_type_hints(kind), vars(kind()) | defaults
    for name in values:
        parser.add_argument(
            f"--{name}", type=types[name], default=values[name], help=comments.get(name, "").replace("%", "%%")
        )
    # The parser applies arguments from left to right, so files go first, wherever they were typed.
    splitter = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    splitter.add_argument("--config", action="append", default=[])
    files, flags = splitter.parse_known_args(arguments)
    for file in files.config:
        require(Path(file).is_file() and Path(file).read_bytes().strip(), f"--config {file} is missing or empty.")
    try:
        parsed = parser.parse_args([f"--config={file}" for file in files.config] + flags)
    except ArgumentError as error:
        raise UsageError(f"{error}\nSee --help for the settings and their types.") from None
    for name in values:
        require(parsed[name] is not None or NoneType in get_args(types[name]), f"--{name} needs a value.")
    return {name: parsed[name] for name in values}
