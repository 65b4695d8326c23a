"""Settings, run folders, resuming and bad input, as a user meets them."""

import json
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from parity import Parity
from pytest import approx
from support import ROOT, SMALL, flags, lines, make_model, make_tokenizer, plain_model

import gats
from baselines import grpo, sft
from common.run import Run, folder, main, parse
from common.run.metrics import wilson_interval
from envs import UsageError


def outcome(path):
    metrics = [line | {"seconds": 0} for line in lines(Path(path, "metrics.jsonl"))]
    return metrics, [
        Path(path, name).read_bytes() for name in ("model/model.safetensors", "episodes.jsonl", "result.json")
    ]


def test_defaults_then_laptop_values_then_the_file_then_flags(tmp_path):
    def read(*arguments):
        return parse(gats.Config, gats.LAPTOP, list(arguments))

    assert read() == gats.Config(**gats.LAPTOP)
    assert read("--student", "Qwen2.5-7B", "--env", "chores") == gats.Config(student="Qwen2.5-7B", env="chores")
    file = tmp_path / "settings.yaml"
    file.write_bytes(b"\xef\xbb\xbf# mine\r\n\r\nlr: 1e-6\r\nseed: 3\r\nenv_args: {world: 2}\r\n")
    expected = gats.Config(**gats.LAPTOP | {"lr": 1e-6, "seed": 4, "env_args": {"world": 2}})
    assert read("--config", str(file), "--seed", "4") == read("--seed", "4", "--config", str(file)) == expected


def test_help_explains_every_setting(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    with pytest.raises(SystemExit):
        parse(gats.Config, gats.LAPTOP, ["--help"])
    flags = re.findall(r"^  --(\w+)\s+\S+\s+(.*)", capsys.readouterr().out, re.MULTILINE)
    assert {name for name, text in flags if not text.startswith("(type")} == set(vars(gats.Config()))


@pytest.mark.draws
def test_a_run_folder_holds_what_it_promises(settings):
    settings |= {"eval_tasks": 7, "eval_samples": 2, "eval_every": 1}
    gats.train(cfg := gats.Config(**settings))
    out = Path(settings["out"])
    assert parse(gats.Config, gats.LAPTOP, ["--config", str(out / "config.yaml")]) == replace(cfg, out=None)
    assert (out / "script.py").read_text() == (ROOT / "gats.py").read_text()
    assert json.loads((out / "origin.json").read_text())["script"] == "gats.py"
    assert (out / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert plain_model(out / "model").config.vocab_size == 288
    wanted = {"success", "loss", "logprob_gap", "env_steps", "seconds", "entropy", "gradient_norm", "clip_fraction"}
    for update, line in enumerate(lines(out / "metrics.jsonl"), 1):
        assert line["update"] == update and all(
            line[name] is not None for name in wanted | {"reply_length", "teacher_weight"}
        )
    assert [line["update"] for line in lines(out / "evaluations.jsonl")] == [0, 1, 2]
    result = json.loads((out / "result.json").read_text())
    final = result["details"]["final"]["test"]
    assert (result["format"], result["final"], final["episodes"]) == (1, {"test": final["success"]}, 14)
    assert {kind: metrics["episodes"] for kind, metrics in final["by_type"].items()} == {"even": 8, "odd": 6}
    assert sum(f["success"] * f["episodes"] for f in final["by_type"].values()) == approx(final["success"] * 14)


def test_wilson_intervals_match_published_values():
    assert wilson_interval(81 / 263, 263) == approx([0.2553, 0.3662], abs=1e-4)  # Newcombe (1998)
    assert wilson_interval(0, 20) == approx([0, 0.1611], abs=1e-4)


def test_zero_updates_only_evaluates_and_needs_no_teacher(settings):
    gats.train(gats.Config(**settings | {"updates": 0, "eval_tasks": 7, "teacher": "no/such-model"}))
    result = json.loads(Path(settings["out"], "result.json").read_text())
    assert result["before"] == result["final"] and result["details"]["final"]["test"]["tasks"] == 7
    assert lines(Path(settings["out"], "metrics.jsonl")) == []


def test_each_task_comes_up_once_an_epoch(settings):
    with Run(gats.Config(**settings | {"tasks_per_update": 4}), __file__) as run:
        tasks = [task for update in range(1, 6) for task in run.tasks(update)]
    assert sorted(tasks[:10]) == sorted(tasks[10:]) == run.splits["train"] and tasks[:10] != tasks[10:]


@pytest.mark.parametrize("changes", [{"teacher_score": 0.01, "window": 1}, {"lora_rank": 2}])
def test_a_finished_run_can_be_made_longer(settings, tmp_path, changes):
    settings |= changes
    for updates in (2, 4, 4):
        gats.train(gats.Config(**settings | {"updates": updates, "save_every": updates}))
    gats.train(gats.Config(**settings | {"updates": 4, "out": str(tmp_path / "straight")}))
    assert outcome(settings["out"]) == outcome(tmp_path / "straight")
    assert [path.name for path in Path(settings["out"]).glob("checkpoint/update-*")] == ["update-4"]


def test_resuming_with_other_settings_is_refused_by_name(settings, student, tmp_path):
    gats.train(gats.Config(**settings))
    before = outcome(settings["out"])
    with pytest.raises(UsageError, match=r"--updates was 2 and is now 1\n  --lr was 0.001 and is now 0.5"):
        gats.train(gats.Config(**settings | {"lr": 0.5, "updates": 1}))
    with pytest.raises(UsageError, match="another script"):
        grpo.train(grpo.Config(**SMALL, student=student, out=settings["out"]))
    assert outcome(settings["out"]) == before
    for_sft = SMALL | {"student": student, "out": str(tmp_path / "sft"), "score_tasks": 1}
    sft.train(sft.Config(**for_sft))
    with pytest.raises(UsageError, match="--updates was 2 and is now 3"):  # its learning rate depends on --updates
        sft.train(sft.Config(**for_sft | {"updates": 3}))


@pytest.mark.parametrize(
    "tail", [b"", b"\r\n\r\n", b'\n{"upd', b'\n{"update": 3}', b'\n{"update": 3}\n{"update": 4}\n']
)
def test_a_log_is_taken_back_to_its_checkpoint(tmp_path, tail):
    (log := tmp_path / "metrics.jsonl").write_bytes(b'\xef\xbb\xbf{"update": 1}\r\n{"update": 2}' + tail)
    folder.begin(tmp_path, gats.Config(), Path(gats.__file__), 2)
    folder.append(log, {"update": "next"})
    assert [line["update"] for line in folder.read_lines(log)] == [1, 2, "next"]


def test_resuming_with_other_tasks_is_refused_unless_they_were_revised(settings):
    class Mine(Parity):
        count = 10

        def splits(self):
            return {"train": super().splits()["train"][: self.count]}

    gats.train(gats.Config(**settings | {"env": Mine}))
    Mine.count = 9
    with pytest.raises(UsageError, match=r"tasks of .* have changed"):
        gats.train(gats.Config(**settings | {"env": Mine}))
    Mine.revision = 1
    for updates in (2, 3):
        assert gats.train(gats.Config(**settings | {"env": Mine, "updates": updates}))["updates"] == updates
    Mine.count = 8
    with pytest.raises(UsageError, match=r"tasks of .* have changed"):
        gats.train(gats.Config(**settings | {"env": Mine, "updates": 3}))


def test_a_teacher_that_is_loaded_inside_the_loop_must_not_change(student, tmp_path):
    def train(updates, seed):
        cfg = grpo.Config(**SMALL | {"updates": updates}, student=student, out=str(tmp_path / "run"))
        with Run(cfg, __file__) as run:
            run.load()
            for _ in run.updates():
                run.load_teacher(make_model(tmp_path / "teacher", seed=seed))

    train(1, seed=1)
    with pytest.raises(UsageError, match=r"The teacher .* has changed"):
        train(2, seed=2)


def test_an_edited_script_is_kept_beside_the_new_one(settings, tmp_path, monkeypatch, capsys):
    gats.train(gats.Config(**settings))
    (tmp_path / "gats.py").write_text("# edited")
    monkeypatch.setattr(gats, "__file__", str(tmp_path / "gats.py"))
    gats.train(gats.Config(**settings))
    assert "gats.py was edited" in capsys.readouterr().out
    copies = {path.read_text() for path in Path(settings["out"]).glob("script*.py")}
    assert copies == {"# edited", (ROOT / "gats.py").read_text()}


def test_a_folder_in_use_is_refused(settings):
    with folder.lock(Path(settings["out"])), pytest.raises(UsageError, match="Another run is using"):
        gats.train(gats.Config(**settings))


def test_a_finished_run_is_safe_from_another_script_and_from_a_lost_checkpoint(settings):
    shared = SMALL | {"student": settings["student"], "out": settings["out"]}
    grpo.train(grpo.Config(**shared))
    before = outcome(settings["out"])
    with pytest.raises(UsageError, match="another script"):
        gats.train(gats.Config(**shared))
    shutil.rmtree(Path(settings["out"], "checkpoint"))
    with pytest.raises(UsageError, match="lost its checkpoint"):
        grpo.train(grpo.Config(**shared))
    assert outcome(settings["out"]) == before


def test_a_run_goes_on_when_no_prompt_fits(settings, capsys):
    gats.train(gats.Config(**settings | {"max_context": 20}))
    assert [line["context_overflows"] for line in lines(Path(settings["out"], "metrics.jsonl"))] == [8, 8]
    assert capsys.readouterr().out.count("exceeded the context") == 1


@pytest.fixture(scope="module")
def bad_models(tmp_path_factory):
    here = tmp_path_factory.mktemp("bad_models")
    make_model(here / "base", tokenizer=make_tokenizer(template=None))
    os.truncate(Path(make_model(here / "cut"), "model.safetensors"), 5000)
    return here


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--updtes 3", "--updtes"),
        ("--updates many", "updates"),
        ("--updates -1", "--updates must be at least 0"),
        ("--lr .nan", "--lr must be above 0"),
        ("--temperature 0", "--temperature must be at least"),
        ("--schedule gaps", "schedule"),
        ("--config missing.yaml", "missing.yaml"),
        ("--config typo.yaml", "learning_rate"),
        ("--config blank.yaml", "--seed needs a value"),
        ("--student no/such-model", "Cannot load the model no/such-model"),
        ("--student full", "neither a model's folder"),
        ("--student base", "has no chat template"),
        ("--student cut", "Cannot load the model"),
        ("--student cut --teacher_score null", "Cannot load the model"),
        ("--out foreign", "is not a run's settings"),
        ("--config twice.yaml", "line 3 repeats the key 'lr'"),
        ("--teacher_lr 0.1", "--teacher_lr would have no effect"),
        ("--schedule fixed --window 3", "--window would have no effect"),
        ("--vllm_memory 0.3", "--vllm_memory would have no effect"),
        ("--teacher_score 0", "is 0: it has nothing to teach"),
        ("--teacher_score 74", "at most 1"),
        ("--env chore", "No environment 'chore'"),
        ('--env_args {"wrld":1}', "Its arguments are: padding, winnable"),
        ("--max_context 9000", "the student's 4096 or less"),
        ("--lora_rank 2", 'pip install ".[lora]"'),
        ("--out full", "is not a run folder"),
        ("--out typo.yaml/run", "Cannot write to"),
    ],
)
def test_bad_input_ends_in_a_short_message_before_any_training(
    settings, bad_models, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Path("typo.yaml").write_text("learning_rate: 1")
    Path("blank.yaml").write_text("seed:\nupdates: 1\n")
    Path("twice.yaml").write_text("lr: 1\nseed: 1\nlr: 2\n")
    Path("foreign").mkdir()
    Path("foreign/config.yaml").write_text("[")
    Path("full").mkdir()
    Path("full/mine.txt").write_text("mine")
    for model in bad_models.iterdir():
        Path(model.name).symlink_to(model)
    monkeypatch.setitem(sys.modules, "peft", None)
    monkeypatch.setattr(sys, "argv", ["gats.py", *flags(**settings), *arguments.split()])
    with pytest.raises(SystemExit) as stop:
        main(gats.train, gats.Config, gats.LAPTOP)
    error = capsys.readouterr().err.partition("error: ")[2]
    assert stop.value.code == 2 and message in error and len(error.splitlines()) <= 8
    assert not Path(settings["out"]).exists() and not Path("runs").exists() and os.listdir("full") == ["mine.txt"]


def test_a_bug_in_a_method_keeps_its_traceback(settings, monkeypatch):
    monkeypatch.setattr(gats, "opd_loss", lambda *_: 1 / 0)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "argv", ["gats.py", *flags(**settings)])
    with pytest.raises(ZeroDivisionError):
        main(gats.train, gats.Config, gats.LAPTOP)


def test_trackers_get_the_metrics(settings):
    pytest.importorskip("wandb", reason="needs the wandb extra")
    events = pytest.importorskip(
        "tensorboard.backend.event_processing.event_accumulator", reason="needs the tensorboard extra"
    )
    gats.train(gats.Config(**settings, wandb="test", tensorboard=True))
    out = Path(settings["out"])
    logged = events.EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == approx([line["loss"] for line in lines(out / "metrics.jsonl")])
    (offline,) = out.glob("wandb/offline-run-*/*.wandb")
    assert b"logprob_gap" in offline.read_bytes()


def test_a_budget_of_steps_gives_the_run_of_as_many_updates_as_reach_it(settings, tmp_path, capsys):
    settings |= {"eval_tasks": 2, "eval_every": 0, "save_every": 0}
    gats.train(gats.Config(**settings | {"updates": 2, "out": str(tmp_path / "two")}))
    first, second = (line["env_steps"] for line in lines(tmp_path / "two" / "metrics.jsonl"))
    for budget in (first + 1, first + second, first + second):  # the last finds its run finished
        out = tmp_path / str(budget)
        gats.train(gats.Config(**settings | {"updates": 9, "max_env_steps": budget, "out": str(out)}))
        assert outcome(out) == outcome(tmp_path / "two")
    assert "| 2/9 " not in capsys.readouterr().err  # the progress bar ends with the budget
