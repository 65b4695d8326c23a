"""How a script starts, and how its settings are read: _defaults.py, then --config files, then flags."""

import argparse
import inspect
import io
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from types import ModuleType, NoneType
from typing import Any, TypeVar, get_args, get_type_hints

import yaml
from jsonargparse import ArgumentError, ArgumentParser, get_loader

from common import ranks
from common._interrupts import Interrupted, RunError
from common.run import _defaults, dry_run, files, folder, places, stopping
from common.run._defaults import Values
from common.settings import Settings, require
from envs import UsageError, name_of
from envs.flags import merged, split_env_args
from envs.redaction import print_any_text, printable, redact, withhold_key

_S = TypeVar("_S", bound=Settings)


def main(train: Callable[[_S], object], kind: type[_S], laptop: Values) -> None:
    """Run a script."""
    with errors_as_messages():
        train(parse(kind, laptop, train=train))


def configure(method: ModuleType, **settings: Any) -> Any:
    """A method's `Config` as its command line would make it: without a `student`, it is for a laptop."""
    if "env" in settings:
        settings["env"] = name_of(settings["env"])
    return _combine(method.Config, method.LAPTOP, {}, [], settings, {})


def parse(
    kind: type[_S],
    laptop: Values,
    arguments: list[str] | None = None,
    inherited: Values | None = None,
    train: Callable[[_S], object] | None = None,
) -> _S:
    """Read the command line. `inherited` are the settings of a run, where those are to be the defaults.

    With `train`, --print_config first makes all its checks that need no weights.
    """
    arguments, changes = split_env_args(sys.argv[1:] if arguments is None else arguments)
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--config", action="append", default=[], type=Path)
    first.add_argument("-h", "--help", action="store_true")
    first.add_argument("--print_config", action="store_true")
    asked, arguments = first.parse_known_args(arguments)
    flags = _typed(kind, arguments, "")
    if not (asked.help or asked.print_config):
        return _combine(kind, laptop, inherited or {}, asked.config, flags, changes)

    with redirect_stdout(io.StringIO()):  # what is printed may be saved as a --config file
        cfg = _combine(kind, laptop, inherited or {}, asked.config, flags, changes)
    values = redact(folder.settings_of(cfg))
    if asked.help:
        parser = _parser(kind)  # type: ignore[arg-type]
        parser.set_defaults(values)
        parser.print_help()
    else:
        if train:
            with redirect_stdout(sys.stderr):
                left_out = dry_run.check(lambda: train(cfg))
                if left_out:
                    ranks.say(left_out)
        print(yaml.safe_dump(values, sort_keys=False), end="")
    sys.exit(0)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """Bad input, a `RunError` or a signal ends the process with a message; any other error keeps its traceback."""
    print_any_text()
    try:
        stopping.end_with_launcher()
        yield
    except (UsageError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        ranks.abort(2 if isinstance(error, UsageError) else 1)
    except Interrupted as stop:
        ranks.abort(128 + stop.number)
    except Exception as error:
        if ranks.SIZE == 1:
            sys.excepthook = _print_traceback
            raise  # for a debugger
        _print_traceback(type(error), error, error.__traceback__)
        ranks.abort(1)


def _print_traceback(*error: Any) -> None:
    print(printable("".join(traceback.format_exception(*error))), end="", file=sys.stderr)


def _combine(
    kind: type[_S], laptop: Values, inherited: Values, configs: list[Path], flags: Values, changes: Values
) -> _S:
    """`changes` are those of --env_args.KEY."""
    from_files: Values = {}
    for config in configs:
        from_files = _overlaid(from_files, _read_file(kind, config))
    given = _overlaid(from_files, flags)
    withhold_key(None, named=[flags, changes])

    resumed = places.settings_of(given["out"]) if given.get("out") else {}
    if resumed and resumed.keys() <= vars(kind()).keys():  # otherwise it is another script's, which `Run` refuses
        values = vars(kind()) | _typed(kind, resumed, f"{given['out']} holds a run of another script: ")
    else:
        values = _defaults.for_new_run(kind, laptop, given, changes, inherited)
    if any(map(_is_a_runs_own, configs)):  # it is complete
        values["env_args"] = {}
    values = _overlaid(values, from_files)

    settings = _overlaid(values, flags)
    settings["env_args"] = merged(settings["env_args"], changes)
    cfg = kind(**settings)
    for name, reason in cfg.without_effect().items():
        require(flags.get(name, values[name]) == values[name], f"--{name} would have no effect: {reason}")
    return cfg


def _overlaid(earlier: Values, later: Values) -> Values:
    """The later values win, and in `env_args` they do so key by key."""
    return earlier | later | {"env_args": earlier.get("env_args", {}) | later.get("env_args", {})}


def _is_a_runs_own(config: Path) -> bool:
    return config.name == "config.yaml" and places.run_of(config.parent) == config.parent.resolve()


def _read_file(kind: type[Settings], config: Path) -> Values:
    if _is_a_runs_own(config):  # it may be a stranger's, so its URLs get no key
        return _typed(kind, places.settings_of(config.parent), f"--config {config}: ")
    try:
        settings = files.load_yaml(config.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"--config {config} cannot be read as UTF-8 YAML: {error}") from None
    require(isinstance(settings, dict), f"--config {config} holds no settings. Write a line `name: value` for each.")
    withhold_key(None, named=settings)
    return _typed(kind, files.upgrade(settings), f"--config {config}: ")


def _typed(kind: type[Settings], given: list[str] | Values, source: str) -> Values:
    """The settings that flags or a file give, each as its field's type."""
    parser = _parser(kind)  # type: ignore[arg-type]
    try:
        if isinstance(given, list):
            parsed = parser.parse_args(given, defaults=False)
        else:
            parsed = parser.parse_object(given, defaults=False)
    except ArgumentError as error:
        raise UsageError(f"{source}{error}\nSee --help for the settings and their types.") from None
    types = get_type_hints(kind)
    settings = {name: parsed[name] for name in vars(kind()) if name in parsed}
    for name, value in settings.items():
        require(value is not None or NoneType in get_args(types[name]), f"{source}--{name} needs a value.")
        if types[name] == dict[str, Any]:
            settings[name] = {key: _unquoted(part) for key, part in value.items()}
    return settings


def _unquoted(value: Any) -> Any:
    """A number, true, false or null may be in quotes. Any other text stays text, even if it would parse as YAML."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?[\w.][\w.+-]*", value):
        read = get_loader("yaml")(value)
        return read if isinstance(read, int | float | None) else value
    return value


@cache
def _parser(kind: type[Settings]) -> ArgumentParser:
    """A parser with a flag for each field, whose comment is its help. The method's own come first."""
    comments: dict[str, str] = {}
    for base in reversed(kind.__mro__[:-1]):
        with suppress(OSError, TypeError):  # a notebook's class has no source file
            comments |= re.findall(r"^    (\w+): .*?  # (.*)$", inspect.getsource(base), re.MULTILINE)
    parser = ArgumentParser(
        usage="%(prog)s [--config FILE] [--print_config] [--SETTING VALUE ...]",
        description=f"{kind.__doc__} These defaults are for this command's --student and --env. --config takes a YAML "
        "file of settings, which flags override, and --print_config checks and shows what would run.",
        exit_on_error=False,
        allow_abbrev=False,
    )
    types = get_type_hints(kind)
    own = parser.add_argument_group("This method")
    shared = parser.add_argument_group("All methods")
    for name in vars(kind()):
        group = shared if name in Settings.__dataclass_fields__ else own
        accepted = dict if types[name] == dict[str, Any] else types[name]  # `Any` would read "Answer: 5" as an object
        text = comments.get(name, "").replace("%", "%%")
        group.add_argument(f"--{name}", type=accepted, help=text)
    return parser
