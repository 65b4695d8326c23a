"""Evaluating, keeping and exporting what a run has trained, and doing so from Python."""

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from forks import Job
from pages import blocks, python_m
from pytest import approx
from safetensors.torch import load_file
from support import PARITY, ROOT, SMALL, lines, make_model, plain_model, result

import gats
import opd_evolver
from baselines import grpo, opd, sft
from common.policy import Student
from common.run import Run, configure, parse, resolve
from envs import Env, Step, UsageError
from tools import evaluate

EVALUATED = SMALL | {"eval_tasks": 7, "eval_samples": 4, "eval_temperature": 0.9, "history": 1, "seed": 3}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluated(model, *flags):
    return evaluate.evaluate(evaluate.configure(str(model), list(flags)), str(model))


@pytest.fixture(scope="module")
def run(student, tmp_path_factory):
    settings = EVALUATED | {"lora_rank": 2, "lr": 3e-2, "keep_models": "all", "eval_every": 1}
    settings |= {"env_args": {"padding": 2}, "student": student, "out": str(tmp_path_factory.mktemp("run"))}
    return grpo.train(grpo.Config(**settings))["folder"]


@pytest.mark.parametrize(("part", "update"), [("", 2), ("model", 2), ("adapter", 2), ("models/update-1", 1)])
def test_an_evaluation_repeats_the_runs_own(run, part, update):
    own = [line["splits"] for line in lines(run / "evaluations.jsonl")]
    assert own[1] != own[2] and evaluated(run / part, "--out=again")["details"]["final"] == own[update]


def test_every_transcript_is_written_once_and_gives_pass_at_k(run):
    for _ in range(2):
        found = evaluated(run, "--split=train, test", "--out=out")
    episodes = lines("out/episodes.jsonl")
    assert [episode["split"] for episode in episodes] == ["train"] * 28 + ["test"] * 28
    solved = {episode["task"] for episode in episodes[28:] if episode["success"]}
    assert found["pass_at_k"]["test"]["4"] == approx(len(solved) / 7)
    assert found["pass_at_k"]["test"]["1"] == approx(sum(episode["success"] for episode in episodes[28:]) / 28)
    assert "pass@4" in Path("out/report.html").read_text()


def test_an_evaluation_is_not_reported_again_for_other_weights():
    flags = [f"--env={PARITY}", "--eval_tasks=1", "--eval_samples=1", "--max_new_tokens=2", "--out=out"]
    evaluated(make_model("model"), *flags)
    with pytest.raises(UsageError, match=r"The student .* has changed"):
        evaluated(make_model("model", seed=5), *flags)


def test_another_environment_and_a_model_without_a_run(run, student):
    assert evaluate.configure(str(run), ["--env=chores"]).env_args == {}
    assert evaluate.configure(str(run), [f"--env={os.path.relpath(PARITY)}"]).env_args == {"padding": 2}
    assert evaluate.configure(student, [f"--env={PARITY}"]).history == "all"
    for model, flags, message in [
        (student, [], "give --env"),
        (run, ["--split=dev"], "one of train, test"),
        (run, ["--memory=trained"], "is for a run of opd_evolver"),
    ]:
        with pytest.raises(UsageError, match=message):
            evaluated(model, *flags)


@pytest.mark.slow
def test_two_ranks_evaluate_as_one_does_and_export_an_adapter(run, student, tmp_path):
    before = f"import sys; sys.argv.insert(1, {str(run)!r})"
    Job("tools.evaluate", {"out": tmp_path / "out"}, 2, before).wait()
    assert result(tmp_path / "out")["final"] == result(run)["final"] and len(lines("out/episodes.jsonl")) == 28
    Job("baselines.grpo", SMALL | {"lora_rank": 2, "student": student, "out": tmp_path / "two"}, 2).wait()
    assert_adapter_is_the_model(tmp_path / "two", student)


def assert_adapter_is_the_model(run, base):
    from peft import AutoPeftModelForCausalLM, PeftModel

    ids = torch.arange(9)[None]
    wanted = plain_model(run / "model")(ids).logits
    assert (wanted - plain_model(base)(ids).logits).abs().max() > 1e-2
    for tuned in (
        PeftModel.from_pretrained(plain_model(base), run / "adapter"),
        AutoPeftModelForCausalLM.from_pretrained(run / "adapter"),
    ):
        assert torch.allclose(tuned(ids).logits, wanted, atol=1e-4)


def test_an_adapter_loads_with_peft_and_serves_as_student_and_teacher(run, student, capsys):
    assert_adapter_is_the_model(run, student)
    adapter = shutil.copytree(run / "adapter", "mine", ignore=shutil.ignore_patterns("tok*", "chat*"))
    found = opd.train(opd.Config(**SMALL | {"minibatch_turns": 99}, student=adapter, teacher=str(run)))
    assert lines(found["folder"] / "metrics.jsonl")[0]["loss"] < 1e-4
    assert resolve(adapter) and capsys.readouterr().out.count("Merging") == 1
    Path("mine/adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(UsageError, match="Cannot merge the adapter"):
        resolve(adapter)


def test_the_best_model_outlives_a_better_one_that_was_never_checkpointed(student, monkeypatch):
    rewards, real = [0.9, 0.1, 0.5, 0.7, None, 0.2, 0.5], Run._evaluate

    def scripted(*arguments):
        if (reward := rewards.pop(0)) is None:
            raise KeyboardInterrupt
        return {"test": real(*arguments)["test"] | {"reward": reward}}

    monkeypatch.setattr(Run, "_evaluate", scripted)
    monkeypatch.setattr(Run, "_is_due", lambda self, every: every == 1 or self._update == 2 or len(rewards) == 1)
    settings = SMALL | {
        "eval_tasks": 1,
        "eval_every": 1,
        "keep_models": "best",
        "best_split": "test",
        "student": student,
    }
    with pytest.raises(KeyboardInterrupt):
        grpo.train(grpo.Config(**settings | {"updates": 4}, out="run"))
    assert sorted(os.listdir("run/models")) == ["update-2", "update-3"]
    assert grpo.train(grpo.Config(**settings | {"updates": 4}, out="run"))["best_model"] == "models/update-2"
    assert os.listdir("run/models") == ["update-2"]
    rewards += [0, 0, 0]
    grpo.train(grpo.Config(**settings | {"keep_models": "last", "best_split": None}, out="short"))
    kept, short = (load_file(f"{folder}/model.safetensors") for folder in ("run/models/update-2", "short/model"))
    assert all(torch.equal(kept[name], short[name]) for name in short)


@pytest.mark.parametrize("split", [None, "train", "dev"])
def test_the_best_needs_a_held_out_split(student, split):
    with pytest.raises(UsageError, match="--best_split one of: test"):
        grpo.train(grpo.Config(**EVALUATED, student=student, keep_models="best", best_split=split))


@pytest.mark.parametrize(
    ("method", "schedule", "warmup", "factors"),
    [
        (grpo, None, 0, [1, 1, 1, 1]),
        (grpo, None, 2, [1 / 2, 1, 1, 1]),
        (grpo, "linear", 0, [1, 3 / 4, 2 / 4, 1 / 4]),
        (grpo, "cosine", 2, [1 / 2, 1, *((1 + math.cos(math.pi * k / 3)) / 2 for k in (1, 2))]),
        (sft, None, 0, [1, 3 / 4, 2 / 4, 1 / 4]),
        (sft, None, 2, [1 / 2, 1, 2 / 3, 1 / 3]),
        (sft, "constant", 0, [1, 1, 1, 1]),
    ],
)
def test_the_rate_of_each_update(student, monkeypatch, method, schedule, warmup, factors):
    rates, step = [], Student.step
    monkeypatch.setattr(Student, "step", lambda self: rates.append(self.optimizer.param_groups[0]["lr"]) or step(self))
    settings = SMALL | {"updates": 4, "minibatch_turns": 999, "lr_schedule": schedule, "warmup_updates": warmup}
    settings |= {"student": student, "out": "run"} | ({"score_tasks": 1} if method is sft else {})
    method.train(method.Config(**settings))
    assert rates == approx([1e-3 * factor for factor in factors])
    if schedule == "linear":
        assert [line["lr"] for line in lines("run/metrics.jsonl")] == rates
        with pytest.raises(UsageError, match="--updates was 4"):
            method.train(method.Config(**settings | {"updates": 5}))


def test_a_warm_up_keeps_the_methods_own_schedule(student):
    with Run(grpo.Config(**SMALL | {"updates": 3}, warmup_updates=2, student=student, out="run"), __file__) as run:
        run.load()
        for _ in run.updates(lr=lambda update: 1 / update):
            run.log([])
    assert [line["lr"] for line in lines("run/metrics.jsonl")] == approx([1 / 2, 1 / 2, 1 / 3])


def test_a_forks_own_default_schedule_is_obeyed(student):
    @dataclass
    class Config(grpo.Config):
        lr_schedule: str = "linear"

    grpo.train(Config(**SMALL, student=student, out="run"))
    assert [line["lr"] for line in lines("run/metrics.jsonl")] == approx([1e-3, 5e-4])


@pytest.fixture(scope="module")
def evolver(tmp_path_factory):
    short = {"updates": 1, "stream_tasks": 48, "tasks_per_update": 2, "eval_tasks": 4, "eval_samples": 1}
    return opd_evolver.train(configure(opd_evolver, **short, out=str(tmp_path_factory.mktemp("evolver"))))["folder"]


def test_opd_evolver_is_evaluated_as_in_its_run_or_from_its_memory(evolver):
    assert evaluated(evolver, "--out=own")["details"]["final"] == result(evolver)["details"]["final"]
    assert {episode["label"] for episode in lines("own/episodes.jsonl")} == {"no memory", "with memory"}
    trained = evaluated(evolver, "--memory=trained", "--out=trained")["details"]["final"]["test"]
    assert trained["select_replies"] > result(evolver)["details"]["final"]["test"].get("select_replies", 0)


def test_a_fork_is_evaluated_with_its_own_agent(evolver):
    fork = shutil.copytree(evolver, "fork")
    script = Path(fork, "script.py")
    script.write_text(script.read_text().replace("    if cfg.select_all:", "    if True:"))
    assert "select_replies" not in {k for k, v in evaluated(fork)["details"]["final"]["test"].items() if v}
    assert result(evolver)["details"]["final"]["test"]["select_replies"]
    script.write_text(script.read_text().replace("def evaluation_agent", "def other"))
    with pytest.raises(UsageError, match="does not say how to make it"):
        evaluated(fork)
    Path(fork, "result.json").unlink()  # an unfinished run's model is not evaluated without its memory either
    with pytest.raises(UsageError, match="does not say how to make it"):
        evaluated(Path(fork, "model"))


@pytest.mark.slow
def test_opd_evolver_is_played_with_its_memory(evolver, tmp_path):
    assert " was used: " in python_m("tools.play", "--student", evolver, "--memory", "--episodes", 4, cwd=tmp_path)


def test_the_docs_use_a_trained_agent(evolver, capsys):
    shutil.copytree(evolver, "runs/evolver")
    (source,) = (text for _, text in blocks(ROOT / "docs/how-to/after-training.md") if "fast_loop" in text)
    exec(source, names := {})
    assert names["episode"].turns and names["log"].tasks[0].retrieved


def test_one_call_gives_the_config_of_the_command_line():
    for settings in {}, {"lr": 0.5, "env": "passcode"}, {"student": "Qwen2.5-7B", "env": "tau2_retail"}:
        flags = [f"--{name}={value}" for name, value in settings.items()]
        assert configure(opd_evolver, **settings) == parse(opd_evolver.Config, opd_evolver.LAPTOP, flags)


class Mine(Env):
    def splits(self):
        return {"train": ["a", "b"], "test": ["c"]}

    def reset(self, task):
        return task

    def step(self, action):
        return Step("", True, len(action) % 2 == 0)


def test_a_class_is_an_environment_and_the_result_comes_back(student):
    found = grpo.train(grpo.Config(**EVALUATED | {"env": Mine}, student=Path(student)))
    assert found == result(found["folder"]) | {"folder": found["folder"]} and "test" in found["final"]
    with pytest.raises(UsageError, match="Save the class in a"):
        gats.train(configure(gats, env=Mine))
    with pytest.raises(UsageError, match="Worker processes cannot import"):
        configure(grpo, env=type("Apart", (Mine,), {"isolated": True}))


@pytest.mark.slow
def test_the_notebook_runs(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "docs" / "notebook.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    (own,) = tmp_path.glob("runs/notebook-*")
    assert "image/png" in shown and "def train(" in (own / "script.py").read_text()
    assert result(own)["final"]["test"] > result(own)["before"]["test"] + 0.3


def answer(capsys, *flags):
    with pytest.raises(SystemExit, match="0"):
        parse(gats.Config, gats.LAPTOP, list(flags))
    return capsys.readouterr().out


@pytest.mark.parametrize("flags", [[], ["--student=Qwen2.5-7B"], ["--env_args.world=3", "--lr=1e-5"]])
def test_print_config_shows_what_would_run(capsys, flags):
    assert yaml.safe_load(answer(capsys, "--print_config", *flags)) == vars(parse(gats.Config, gats.LAPTOP, flags))


def test_help_shows_the_defaults_in_force(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    text = " ".join(answer(capsys, "--help").split())
    assert (
        all(f"default: {value})" in text for value in ("chores", "0.0008", "tiny-teacher")) and "alfworld)" not in text
    )
    assert "default: Qwen2.5-1.5B)" in " ".join(answer(capsys, "-h", "--student=Qwen2.5-7B").split())
