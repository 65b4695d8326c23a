"""The settings that a command leaves out. Each source below replaces the ones before it:

1. the script's `Config`
2. its `LAPTOP`, if the student is a tiny model or was trained from one
3. what the student brings: a tiny model's settings.yaml, and a run's environment and prompt settings
4. what the environment needs

A run that is resumed takes them all from its config.yaml instead.
"""

from contextlib import suppress
from copy import deepcopy
from os.path import realpath
from pathlib import Path
from typing import Any, Literal, get_origin, get_type_hints

from common import model_names, models, ranks
from common.run import files, places
from common.settings import OF_PROMPTS, Settings
from envs import UsageError, class_of, needs_of
from envs._wrapper import Wrapper
from envs.flags import merged
from envs.redaction import redact

Values = dict[str, Any]
_WINDOW = 2  # turns of history, where a whole episode would not fit the student


def for_new_run(kind: type[Settings], laptop: Values, given: Values, changes: Values, inherited: Values) -> Values:
    """Defaults that suit the `given` student and environment. `changes` are those of --env_args.KEY.

    `inherited` settings stand in for sources 2 and 3.
    """
    values = vars(kind())
    student = str(given.get("student", values["student"]))
    if inherited:
        values |= inherited
    else:
        for source, settings in _brought_by(student, kind, laptop).items():
            _replace(values, settings, source, given)

    env = given.get("env", values["env"])
    is_other_env = realpath(env).lower() != realpath(values["env"]).lower()
    if is_other_env:
        values |= {"env_args": {}, "max_turns": None, "eval_env": None}  # these were chosen for the default one
    if is_other_env or not inherited:
        env_args = merged(values["env_args"] | given["env_args"], changes)
        if student.lower() in model_names.TINY_MODELS and not inherited and not _is_in(values["env"], env, env_args):
            ranks.say(f"{student} knows only the phrases of its own world. For English, try --student SmolLM2-135M.")
        _replace(values, _needed_by(env, env_args, values, given), env, given)
    for name in Settings(eval_env=given.get("eval_env")).eval_envs:
        _replace(values, _needed_by(name, {}, values, given), name, given)
    return values


def began_from(student: str) -> str | None:
    """The tiny model that `student` is, or was trained from in one or several runs."""
    if student.lower() in model_names.TINY_MODELS:
        return student.lower()
    run = places.run_of(student)
    if not run:
        return None
    recorded = files.read_origin(run)
    if "began_from" in recorded:
        return recorded["began_from"]
    return began_from(files.read_config(run)["student"])


def _brought_by(student: str, kind: type[Settings], laptop: Values) -> dict[str, Values]:
    """Sources 2 and 3, each under its name."""
    sources = {}
    tiny = began_from(student)
    if tiny:
        sources["LAPTOP"] = laptop
        file = Path(model_names.resolve(tiny), "settings.yaml")
        own = files.load_yaml(file.read_bytes()) if file.is_file() else {}
        # Two methods may mean different things by one name. So a method's setting counts only if its LAPTOP has it,
        # and not if it is a choice among the method's own words, as OPD-Evolver's `teacher` is.
        types = get_type_hints(kind)
        known = [name for name in own if name in laptop or name in vars(Settings())]
        sources[tiny] = {name: own[name] for name in known if get_origin(types[name]) is not Literal}
    stored = places.settings_of(student)
    if stored:
        sources[student] = {name: stored[name] for name in OF_PROMPTS if name in stored}
        script = vars(kind()) | sources.get("LAPTOP", {})
        sources[student]["max_context"] = max(stored["max_context"], script["max_context"])
    return sources


def _is_in(world: str, env: str, env_args: Values) -> bool:
    """Whether `env` is the environment `world`, extends it, or wraps nothing else."""
    kind = class_of(env)
    if issubclass(kind, Wrapper) and kind is not class_of(world):
        return all(_is_in(world, part["env"], part.get("env_args") or {}) for part in kind._parts_in(env_args))
    return issubclass(kind, class_of(world))


def _needed_by(env: str, env_args: Values, values: Values, given: Values) -> Values:
    """Room for the episodes of the environment's expert."""
    context, whole_history = needs_of(env, env_args)
    needed: Values = {"max_context": max(values["max_context"], context)}
    if whole_history:
        return needed | {"history": "all"}  # `Run` refuses a student that reads less
    if needed["max_context"] > values["max_context"] and "max_context" not in given:
        with suppress(UsageError):  # `Run` says what is wrong with the student
            limit = models.context_limit(model_names.resolve(str(given.get("student", values["student"]))))
            if limit and limit < context:
                return {"max_context": limit, "history": _WINDOW if values["history"] == "all" else values["history"]}
    return needed


def _replace(values: Values, settings: Values, source: str, given: Values) -> None:
    """Aloud, so that an edit of `Config` is never overridden in silence."""
    changed = [name for name, value in settings.items() if value != values[name] and name not in given]
    if changed:
        changes = [f"{name} {redact(values[name], name)} -> {redact(settings[name], name)}" for name in changed]
        ranks.say(f"{source} replaces: {', '.join(changes)}.")
    values |= deepcopy(settings)
