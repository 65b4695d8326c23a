"""The two promises: programs written against a release keep working, and what they stored keeps opening.

released/format-1 was recorded from commit 6cf7929 by released/record.py. It never changes.
"""

import importlib
import inspect
import json
import runpy
import shutil
import sys
import tarfile
from functools import reduce

import pytest
import torch
from released import record
from roles import meaningful_replies
from safetensors.torch import load_file
from support import ROOT, flags, lines, relative_error

RELEASE = ROOT / "tests" / "released" / "format-1"
API = json.loads((RELEASE / "api.json").read_text())


def broken_calls(released, present):
    """The released parameters that a caller can no longer rely on, and the new ones that they would have to give."""
    present = [
        name.partition("=")[0] if name.partition("=")[0] in released else name for name in present
    ]  # now optional
    positional = released[: released.index("*")] if "*" in released else released
    moved = [old for old, new in zip(positional, [*present, *[""] * len(positional)], strict=False) if old != new]
    missing = [old for old in released if old not in present]
    new = present[len(positional) :]
    required = [name for name in new if name not in released and "=" not in name and not name.startswith("*")]
    return [name for name in dict.fromkeys([*moved, *missing, *required]) if not name.startswith("_")]


@pytest.mark.parametrize(
    ("present", "broken"),
    [
        ("a b=1 c=2 * d=3", ""),
        ("a c=2 b=1", "b=1"),
        ("a=0 b=1", ""),
        ("a b=2", "b=1"),
        ("a", "b=1"),
        ("a b=1 * c", "c"),
        ("x b=1", "a"),
    ],
)
def test_a_changed_signature_is_found(present, broken):
    assert broken_calls(["a", "b=1"], present.split()) == broken.split()


@pytest.mark.parametrize("name", API)
def test_every_released_name_argument_and_flag_exists(name):
    module = importlib.import_module(name)
    for public, parameters in API[name]["names"].items():
        owner, _, member = public.partition(".")
        if member and parameters is None:
            kinds = [kind for kind in getattr(module, owner).__mro__ if kind.__module__ not in ("builtins", "abc")]
            assert any(member in record.members(kind) for kind in kinds if kind.__module__ != "typing"), public
            continue
        value = reduce(getattr, public.split("."), module)
        if parameters is not None:  # a script's flags are the parameters of its Config
            assert not broken_calls(parameters, record.parameters(value)), public
    if API[name]["runs"]:
        source = inspect.getsource(module)
        assert "__main__" in source and set(API[name]["flags"]) <= set(record.flags_in(source))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    here = tmp_path_factory.mktemp("released")
    with tarfile.open(RELEASE / "runs.tar.xz") as archive:
        archive.extractall(here, filter="data")
    record.replace_in_files(here, {record.HERE: here, record.TESTS: ROOT / "tests"})
    return here


@pytest.fixture
def start(stored, monkeypatch):
    """Run a file as a user does, with the settings of a script's recorded run."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # most of such a short run's time

    def start(file, script, **changes):
        settings = record.settings_of(script, stored, ROOT / "tests") | changes
        monkeypatch.setattr(sys, "argv", [str(file), *flags(**settings)])
        with meaningful_replies():
            runpy.run_path(str(file), run_name="__main__")

    return start


def as_released(metrics):
    """`reward` is newer, and in these environments it is the success."""
    assert metrics.pop("reward", metrics.get("success")) == metrics.get("success")
    return metrics


def assert_ends_as_released(run, stored, script):
    assert (run / "result.json").is_file()
    evaluations = [json.loads(line, object_hook=as_released) for line in (run / "evaluations.jsonl").open()]
    assert evaluations == lines(stored / f"{script}.jsonl")
    if record.SCRIPTS[script].get("updates"):
        files = [
            stored / "student/model.safetensors",
            stored / f"{script}.safetensors",
            run / "model/model.safetensors",
        ]
        before, released, present = (torch.cat([w.flatten() for w in load_file(file).values()]) for file in files)
        assert relative_error(present - before, released - before) < 0.02  # CPUs round differently


@pytest.mark.parametrize("script", record.SCRIPTS)
def test_a_released_script_runs_as_a_fork(stored, start, tmp_path, script):
    start(shutil.copy(stored / script / "script.py", tmp_path / "fork.py"), script, out=tmp_path / "run")
    assert_ends_as_released(tmp_path / "run", stored, script)


@pytest.mark.parametrize("script", record.SCRIPTS)
def test_a_released_run_resumes(stored, start, tmp_path, script):
    run = shutil.copytree(stored / script, tmp_path / "run")
    logs = {file.name: lines(file) for file in run.glob("*.jsonl")}
    start(ROOT / f"{script.replace('.', '/')}.py", script, out=run)
    assert_ends_as_released(run, stored, script)
    for name, before in logs.items():  # `seconds` would differ if an update had been done again
        before = [line for line in before if line.get("update", 0) <= 1]
        assert lines(run / name)[: len(before)] == before, name


def test_a_released_runs_cached_hints_are_reused(stored, start, tmp_path, capsys):
    start(ROOT / "pi_selection.py", "pi_selection", out=tmp_path / "run", reuse=stored / "pi_selection", updates=0)
    printed = capsys.readouterr().out
    for name in ("rollouts", "trajectories", "candidates", "errors", "scores", "selection"):
        assert f"Reusing {stored / 'pi_selection' / name}.jsonl" in printed


def test_a_released_teacher_is_reused(tmp_path, monkeypatch):
    import gats
    from common.run import parse

    monkeypatch.chdir(tmp_path)
    trained = tmp_path / "runs" / "stages" / "tiny-teacher-chores-1f561ed56d08"  # what `python gats.py` made
    shutil.copytree(ROOT / "lab" / "models" / "tiny-teacher", trained / "model")
    (trained / "config.yaml").write_text("student: tiny-teacher")
    (trained / "result.json").write_text("{}")
    monkeypatch.setattr(gats, "stored_score", lambda *_: 0.5)
    cfg = parse(gats.Config, gats.LAPTOP, ["--engine=transformers", "--precision=fp32"])
    cfg.student = str(ROOT / "lab" / "models" / "tiny")
    assert gats.prepare_teacher(cfg) == (str(trained / "model"), 0.5)
