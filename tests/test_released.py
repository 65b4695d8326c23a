"""The two promises: programs that follow a release's docs keep working, and what it stored keeps opening.

Each archive in released/ was recorded by released/record.py from the commit of its name, and never changes.
"""

import json
import runpy
import shutil
import sys
import tarfile
from functools import cache

import pytest
import torch
from pages import blocks, follow
from released import record
from roles import meaningful_replies
from support import ROOT, flags, lines, result
from test_docs import commands_in, faults_in
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import gats
from baselines import grpo
from common.run import checkpoint, files, parse
from tools import evaluate

FIRST, LATEST = "6cf7929", "842742d"
RUNS = [(release, script) for release in (FIRST, LATEST) for script in record.SCRIPTS]
RUNS.remove((FIRST, "baselines.opd"))  # it had no such script


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    @cache
    def stored(release):
        here = tmp_path_factory.mktemp(release)
        with tarfile.open(ROOT / "tests" / "released" / f"{release}.tar.xz") as archive:
            archive.extractall(here, filter="data")
        record.replace_in_files(here, {record.HERE: here, record.TESTS: ROOT / "tests"})
        return here

    return stored


@pytest.fixture
def start(monkeypatch):
    """Run a file as a user does."""

    def start(file, **settings):
        monkeypatch.setattr(sys, "argv", [str(file), *flags(**settings)])
        with meaningful_replies():
            runpy.run_path(str(file), run_name="__main__")

    return start


@pytest.mark.parametrize(("release", "script"), RUNS)
def test_a_stopped_run_opens_whole_and_ends(stored, start, tmp_path, monkeypatch, release, script):
    run = shutil.copytree(stored(release) / script, tmp_path / "run")
    logs = {file.name: lines(file) for file in run.glob("*.jsonl")}
    settings = record.settings_of(script, stored(release), ROOT / "tests")
    compared, load = [], checkpoint.load

    def load_and_compare(path, student, others):
        done = load(path, student, others)
        if done:
            dcp_to_torch_save(path / "update-1", tmp_path / "whole.pt")
            for name, tensors in torch.load(tmp_path / "whole.pt").items():
                weight = student.parameters[name]
                present = {"weight": weight, **student.optimizer.state[weight]}
                compared.extend(torch.equal(present[part], tensors[part]) for part in tensors)
        return done

    monkeypatch.setattr(checkpoint, "load", load_and_compare)
    # Each way to resume gets one release: the same command again, and the folder alone.
    start(ROOT / f"{script.replace('.', '/')}.py", **(settings if release == FIRST else {}), out=run)
    assert result(run)["updates"] == settings.get("updates", 0) and "test" in result(run)["final"]
    assert all(compared) and bool(compared) == ("updates" in settings)
    for name, before in logs.items():  # logs, memories and hints. `seconds` would differ after a repeated update
        before = [line for line in before if line.get("update", 0) <= 1]
        assert lines(run / name)[: len(before)] == before, name


@pytest.mark.parametrize("release", [FIRST, LATEST])
def test_a_released_memory_agent_is_evaluated(stored, start, tmp_path, release):
    run = shutil.copytree(stored(release) / "baselines.reasoning_bank", tmp_path / "run")
    with meaningful_replies():
        found = evaluate.evaluate(evaluate.configure(str(run), [f"--out={tmp_path / 'again'}"]), str(run))
    assert found["final"]["test"] == lines(run / "evaluations.jsonl")[0]["splits"]["test"]["success"]
    assert found["details"]["final"]["test"]["write_replies"] == 2


@pytest.mark.parametrize("release", [FIRST, LATEST])
@pytest.mark.parametrize(("state", "message"), [("_Tasks", "The tasks of"), ("_Reference", "The student")])
def test_the_digests_in_a_released_checkpoint_are_checked(stored, start, tmp_path, release, state, message, capsys):
    run = shutil.copytree(stored(release) / "opd_evolver", tmp_path / "run")
    (run / "origin.json").unlink(missing_ok=True)
    saved = json.loads((run / "checkpoint" / "state.json").read_text())
    saved["states"][state] = {"digest": "another"}
    (run / "checkpoint" / "state.json").write_text(json.dumps(saved))
    with pytest.raises(SystemExit, match="2"):
        start(ROOT / "opd_evolver.py", out=run)
    assert message in capsys.readouterr().err


def test_a_stored_config_with_a_removed_setting_serves_as_a_config_file(stored, tmp_path):
    import opd_evolver

    copy = shutil.copy(stored(LATEST) / "opd_evolver" / "config.yaml", tmp_path / "mine.yaml")
    assert "maintainer_cue" in files.load_yaml(copy.read_bytes())
    assert parse(opd_evolver.Config, opd_evolver.LAPTOP, [f"--config={copy}"]).stream_tasks == 24


def test_a_copy_of_the_released_grpo_trains_as_the_present_one(stored, start, tmp_path):
    settings = record.settings_of("baselines.grpo", stored(LATEST), ROOT / "tests")
    start(
        shutil.copy(stored(LATEST) / "baselines.grpo" / "script.py", tmp_path / "fork.py"),
        **settings,
        out=tmp_path / "a",
    )
    start(grpo.__file__, **settings, out=tmp_path / "b")
    assert len({(tmp_path / run / "model" / "model.safetensors").read_bytes() for run in "ab"}) == 1


def test_the_released_docs_commands_are_accepted(stored, tmp_path, monkeypatch):
    """But for those that the changelog lists as gone."""
    monkeypatch.chdir(stored(LATEST))
    changelog = (ROOT / "CHANGELOG.md").read_text()

    def is_listed(words):
        gone = [word for word in words if word.startswith(("lab.", "bench.")) and word != "lab.reproduce"]
        gone += [word for word in words if word == "--maintainer_cue"]
        return any(f"`{word}`" in changelog for word in gone)

    pages = [stored(LATEST) / "README.md", *stored(LATEST).glob("docs/**/*.md")]
    assert sum(len(commands_in(page.read_text(), tmp_path)) for page in pages) > 200
    faults = [fault for page in pages for fault in faults_in(page.read_text(), tmp_path, is_listed)]
    assert not faults, "\n".join(faults)


@pytest.mark.slow
def test_the_released_how_to_of_a_new_method(stored, tmp_path):
    (tmp_path / "baselines").mkdir()
    shutil.copy(stored(LATEST) / "baselines.grpo" / "script.py", tmp_path / "baselines" / "grpo.py")
    follow(stored(LATEST) / "docs" / "how-to" / "new-method.md", tmp_path, "--updates=1", "--eval_tasks=1")
    (line,) = lines(tmp_path / "runs" / "skilled" / "metrics.jsonl")
    assert line["teacher_kl"] > 0.1 and line["gradient_norm"] > 0


@pytest.mark.slow
def test_the_released_docs_python_runs(stored, tmp_path, monkeypatch):
    """With fewer updates, and a teacher that needs no training."""
    import opd_evolver

    docs = stored(LATEST) / "docs"
    cells = json.loads((docs / "notebook.ipynb").read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    sources += [text for language, text in blocks(docs / "how-to" / "after-training.md") if language == "python"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(gats, "LAPTOP", gats.LAPTOP | {"teacher": "tiny-expert", "teacher_score": 1.0, "eval_tasks": 1})
    short = ["--updates=1", "--stream_tasks=48", "--tasks_per_update=1", "--eval_tasks=0", "--out=runs/evolver"]
    opd_evolver.train(parse(opd_evolver.Config, opd_evolver.LAPTOP, short))
    names = {}
    for source in sources:
        exec(source.replace("updates=20", "updates=1"), names)
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 4 and names["episode"].turns
