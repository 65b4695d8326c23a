"""What a command gets for the settings that it leaves out, and what a run keeps out of its files and its output."""

import json
import math
import os
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from forks import Job
from support import PARITY, ROOT, SMALL, lines

import gats
import opd_evolver
from baselines import grpo, opd
from common.run import Run, configure, in_epochs, parse
from envs import Env, Step, UsageError, needs_of
from envs.redaction import api_key
from tools import evaluate


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the list of URLs that get no key is kept there


def read(method, *arguments):
    return parse(method.Config, method.LAPTOP, list(arguments))


def test_env_args_merge_with_the_defaults_wherever_they_are_given():
    Path("c.yaml").write_text("env_args: {world: 1}")
    wanted = {"mistakes": 6, "world": 1}
    for given in ['--env_args={"world": 1}'], ["--env_args.world=1"], ["--config=c.yaml"]:
        assert read(opd_evolver, *given).env_args == wanted
    assert configure(opd_evolver, env_args={"world": 1}).env_args == wanted
    assert read(opd_evolver, '--env_args={"mistakes": 2}', "--config=c.yaml").env_args == wanted | {"mistakes": 2}


def test_another_environment_brings_its_own_arguments_and_turn_limit():
    def of_env(*arguments):
        cfg = read(opd_evolver, *arguments)
        return cfg.env_args, cfg.max_turns

    assert of_env() == of_env("--env", "Chores") == ({"mistakes": 6}, None)
    assert of_env("--student", "Qwen3-4B") == ({}, 40)
    assert of_env("--env", "webshop") == of_env("--env", "webshop", "--student", "Qwen3-4B") == ({}, None)
    assert of_env("--env", "webshop", "--max_turns", "40") == ({}, 40)


def test_an_environments_needs_reach_every_script_a_mix_and_an_evaluation(student):
    def room(cfg):
        return cfg.max_context, cfg.history

    large = "--student=Qwen3-4B"
    mix = '--env_args={"train": {"env": "chores"}, "test": {"env": "tau2_retail"}}'
    of_tau2 = needs_of("tau2_retail", {})[0], "all"
    assert room(read(gats, large, "--env=chores")) == (4096, 2)
    assert room(read(gats, large, "--env=tau2_retail")) == room(read(gats, large, "--env=mix", mix)) == of_tau2
    assert room(read(gats, large, "--env=tau2_retail", "--max_context=9000", "--history=3")) == (9000, 3)
    assert room(read(opd, large)) == (needs_of("alfworld", {})[0], "all") > (4096, "all")  # the script's own
    assert room(read(opd, f"--student={student}")) == (4096, 2)  # this student reads no more
    grpo.train(configure(grpo, updates=0, eval_tasks=0, history=2, out="run"))
    assert room(evaluate.configure("run", ["--env=tau2_retail"])) == of_tau2
    of_mix = {"env": "mix", "env_args": {"train": {"env": "chores"}, "test": {"env": "tau2_retail"}}}
    assert room(parse(gats.Config, of_mix, ["--env_args.test.env_args.user=mine"]))[1] == "all"


def test_what_replaces_a_forks_own_default_is_printed(capsys):
    @dataclass
    class Config(gats.Config):
        lr: float = 5e-5

    assert parse(Config, gats.LAPTOP, []).lr == 8e-4 and "lr 5e-05 -> 0.0008" in capsys.readouterr().out
    assert parse(Config, gats.LAPTOP, ["--student=tiny-alfworld"]).lr == 2e-4
    assert "lr 0.0008 -> 0.0002" in capsys.readouterr().out.partition("tiny-alfworld replaces")[2]
    assert parse(Config, gats.LAPTOP, ["--student=Qwen2.5-7B"]).lr == 5e-5 and "lr" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("student", "env", "parts", "is_foreign"),
    [
        ("tiny", "passcode", [], False),
        ("tiny", "mix", ["chores", "chores"], False),
        ("tiny-alfworld", ROOT / "lab/arena/games.py", [], False),
        ("tiny", ROOT / "lab/arena/games.py", [], True),
        ("tiny", "mix", ["chores", PARITY], True),
        ("tiny-alfworld", "chores", [], True),
    ],
)
def test_a_tiny_model_is_called_unfit_only_outside_its_own_world(student, env, parts, is_foreign, capsys):
    env_args = {split: {"env": part} for split, part in zip(["train", "test"], parts, strict=False)}
    configure(grpo, student=student, env=env, env_args=env_args)
    assert ("its own world" in capsys.readouterr().out) == is_foreign


def test_a_run_as_a_student_brings_its_environment_prompts_and_laptop_values(student):
    short = {"updates": 1, "eval_tasks": 0, "tasks_per_update": 1, "group_size": 2}
    grpo.train(configure(grpo, **short, env_args={"world": 3}, history=1, lr=0.1, out="first"))
    grpo.train(configure(grpo, **short, student="first", out="second"))
    shutil.rmtree("first")
    wanted = gats.LAPTOP | {"env_args": {"world": 3}, "history": 1}
    assert read(gats, "--student=second") == gats.Config(**wanted, student="second")
    grpo.train(grpo.Config(**SMALL | short, student=student, out="other"))
    wanted = {"env": PARITY, "history": "all", "max_new_tokens": 5}
    assert read(gats, "--student=other/model") == gats.Config(**wanted, student="other/model")


def test_a_resumed_run_keeps_the_settings_that_its_command_leaves_out(student):
    cfg = grpo.Config(**SMALL | {"updates": 1}, env_args={"padding": 1}, clip=0.3, student=student, out="run")
    grpo.train(cfg)
    assert read(grpo, "--out=run", "--updates=2") == replace(cfg, updates=2)


def test_a_run_leaves_its_callers_config_as_it_was():
    cfg = configure(grpo, env="Chores", out="run")
    with Run(cfg, __file__) as run:
        assert (run.cfg.env, run.cfg.engine, run.cfg.precision) == ("chores", "transformers", "fp32")
    assert cfg == configure(grpo, env="Chores", out="run")


def test_a_key_goes_only_to_an_endpoint_that_the_command_names(student, monkeypatch):
    url = "http://127.0.0.1:9/v1"
    Path("talks.py").write_text(Path(PARITY).read_text().replace("padding=0,", "padding=0, url=None,"))
    settings = SMALL | {"updates": 1, "env": "talks.py", "env_args": {"url": url}, "student": student, "out": "run"}
    grpo.train(grpo.Config(**settings))
    os.environ["OPENAI_API_KEY"] = "made-up-0123456789"
    for found in (
        lambda *more: evaluate.configure("run", list(more)),
        lambda *more: read(grpo, "--student=run", *more),
        lambda *more: read(grpo, "--out=run", *more),
        lambda *more: read(grpo, "--config=run/config.yaml", *more),
    ):
        monkeypatch.setattr("envs.redaction._named_urls", set())  # each is another command
        assert found().env_args["url"] == url and api_key(url) is None
        found(f"--env_args.url={url}")
        assert api_key(url) == "made-up-0123456789"
    for named, key in ([f"--env_args.url={url}"], "made-up-0123456789"), ([], None):
        monkeypatch.setattr("envs.redaction._named_urls", set())
        evaluate.evaluate(evaluate.configure("run", [*named, "--eval_tasks=1", f"--out={len(named)}"]), "run")
        assert api_key(url) == key


class Leaky(Env):
    max_turns = 1

    def splits(self):
        return {"train": ["a", "b"], "\x1b[31m$5_to_$10": ["c", "d"]}

    def reset(self, task):
        return f"OPENAI_API_KEY={os.environ['OPENAI_API_KEY']}"

    def step(self, action):
        return Step("", True, len(action) % 2 == 0)


def test_files_are_json_without_keys_and_output_has_no_escape_codes(student, capsys):
    os.environ["OPENAI_API_KEY"] = "made-up-0123456789"
    with Run(grpo.Config(**SMALL | {"env": Leaky, "eval_tasks": 2}, student=student, out="run"), __file__) as run:
        _, player = run.load()
        for update in run.updates(measures={"odd": lambda episodes: math.nan}):
            run.picture("Odd", "", table=[["value"], [math.inf]])
            run.log(player.play(run.tasks(update), 1, update)[0], odd=-math.inf)
        run.finish(odd=[math.nan])
    assert "\x1b[31m" not in "".join(capsys.readouterr())
    assert lines("run/episodes.jsonl")[0]["opening"] == "OPENAI_API_KEY=[secret]"
    for file in Path("run").rglob("*.json*"):
        for text in file.read_text().splitlines() if file.suffix == ".jsonl" else [file.read_text()]:
            json.loads(text, parse_constant=pytest.fail)


def test_a_secret_is_not_printed_with_the_settings(capsys):
    with pytest.raises(SystemExit):
        read(grpo, "--env_args.password=83920174", "--print_config")
    assert "83920174" not in capsys.readouterr().out


@pytest.mark.parametrize("value", [{1: "a"}, Counter(), {"a"}, [math.inf], Path(), {"deep": [object()]}])
def test_what_cannot_be_remembered_is_refused_at_once(student, value):
    with Run(grpo.Config(**SMALL, student=student, out="run"), __file__) as run:
        with pytest.raises(UsageError, match=r"cannot save SimpleNamespace\.value"):
            run.remember(SimpleNamespace(value=value))
        run.remember(SimpleNamespace(value={"a": [1, 2.0, None, "b"]}))
        with pytest.raises(UsageError, match="two of SimpleNamespace"):
            run.remember(SimpleNamespace())


def test_an_epoch_is_shuffled_once_and_as_in_the_releases(monkeypatch):
    import random

    items = list(range(100, 150))
    wanted = random.Random("once/0").sample(items, 50) + random.Random("once/1").sample(items, 50)
    calls, sample = [], random.Random.sample
    monkeypatch.setattr(random.Random, "sample", lambda *given: calls.append(1) or sample(*given))
    assert [item for step in range(25) for item in in_epochs(items, step, 4, "once")] == wanted and len(calls) == 2


def test_a_printed_rate_says_how_many_episodes_were_left_out(student, capsys):
    class Broken(Leaky):
        def reset(self, task):
            return task if task != "c" else 1 / 0

    grpo.train(grpo.Config(**SMALL | {"env": Broken, "eval_tasks": 2, "eval_samples": 3}, student=student, out="run"))
    printed = capsys.readouterr()
    assert "(3 episodes, and 3 left out for environment errors)" in printed.out and "(3 left out)" in printed.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("os.chdir(os.environ['RANK'])", "Not all nodes see the same"),
        ("Parity.splits = lambda _: {'train': [os.environ['RANK']]}", "different splits"),
        ("Parity.reset = lambda *_: os.environ['RANK']", "differs between ranks"),
    ],
)
def test_ranks_that_see_different_things_are_refused_at_the_start(student, tmp_path, before, message):
    for rank in "01":
        Path(rank).mkdir()
    prelude = f"import os, envs; os.chdir({str(tmp_path)!r}); Parity = envs._find({PARITY!r})\n"
    prelude += "from common.run import folder; folder._PATIENCE = 1\n"
    output = Job("baselines.grpo", SMALL | {"student": student, "out": "run"}, 2, prelude + before).wait(2)
    assert message in output and not list(tmp_path.rglob("metrics.jsonl"))
