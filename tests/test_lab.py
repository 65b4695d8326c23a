"""The shipped models, the script that makes them, and the machinery behind the lab's tables."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytest import approx
from support import ROOT, launch, lines

import gats
from baselines import grpo
from common import model_names, models
from common.episodes import flatten, success_rate
from common.privileged.memory import Record
from common.run import Run, parse, resolve
from common.run.metrics import summarize
from envs import UsageError
from lab import gains, oracle, pretrain, report, runner
from lab.experiment import Experiment, Job
from lab.reproduce import reproduce
from tools.summary import interval

EXPERIMENTS = sorted(path.stem for path in ROOT.glob("lab/*.yaml"))
PAIR = ("tiny", "tiny-teacher")
PLAN = """\
title: A test
every_run: --env_args '{"world":$n}' --seed $n --updates 2 --eval_tasks 2 --eval_samples 1
arms:
  teacher: {run: baselines.grpo --student tiny-teacher, repeats: 1, label: Teacher}
  gats: {run: gats --teacher $teacher --teacher_score 0.5 --lr 1e-4, repeats: 1, label: GATS, plot: true}
claims:
  - {text: It helps, arm: gats, above: teacher, by: 5}
"""


def laptop(script, *arguments):
    return parse(script.Config, script.LAPTOP, list(map(str, arguments)))


def experiment_of(arms, **more):
    """Each of `arms` has its name as its label."""
    return Experiment(title="T", every_run="", arms={name: {"run": "", "label": name} for name in arms}, **more)


def claim(text, arm, above, **more):
    return {"text": text, "arm": arm, "above": above, **more}


def record(arm, n, final, before=0.0):
    costs = {"rollouts": 64, "seconds": 1.0, "events": {}, "curve": [0, 50]}
    return {"arm": arm, "n": n, "before": before, "final": final, "models": {}, **costs}


def test_the_shipped_teacher_fits_its_student_and_any_text_is_encoded():
    student, teacher = (resolve(name) for name in PAIR)
    assert models.shared_vocabulary(teacher, student)
    assert models.load_model(teacher).num_parameters() < models.load_model(student).num_parameters() / 2
    tokenizer, text = models.load_tokenizer(student), "Take the  cupboard ,é漢🙂\r\n\t\x00 from the box ."
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", PAIR)
def test_a_shipped_model_speaks_commands_and_follows_a_hint_but_knows_no_world(name, tmp_path):
    cfg = laptop(grpo, "--student", name, "--env_args", '{"world": 5}', "--out", tmp_path)
    with Run(cfg, __file__) as run:
        _, player = run.load()
        without_hint, with_hint = (
            flatten(player.play(run.splits["train"], 3, 0, hint=hint)) for hint in (None, run.env.skills)
        )
    assert summarize(without_hint)["valid_actions"] > 0.9
    assert success_rate(without_hint) < 0.03 and success_rate(with_hint) > 0.9


def test_pretraining_keeps_out_of_the_labs_worlds_and_makes_a_usable_model(tmp_path, monkeypatch):
    worlds, chores = [], pretrain.Chores
    monkeypatch.setattr(pretrain, "Chores", lambda world, **more: worlds.append(world) or chores(world, **more))
    pretrain.pretrain("tiny-teacher", 3, tmp_path)
    assert min(worlds) >= 1000 and len(set(worlds)) > 2000
    made = str(tmp_path / "tiny-teacher")
    assert models.shared_vocabulary(made, resolve("tiny"))  # or the world's words have changed since they were shipped
    assert models.load_model(made).num_parameters() == models.load_model(resolve("tiny-teacher")).num_parameters()


def test_a_slip_is_context_and_is_not_trained_on():
    chat, slips = pretrain.Chat(models.load_tokenizer(resolve("tiny"))), 0
    for seed in range(50):
        *_, exchanges = pretrain._act(random.Random(seed), chat.encode)
        turns = pretrain._episode(chat, random.Random(seed)).turns
        assert [turn.text for turn in turns] == [command for command, _, slip in exchanges if not slip]
        slips += len(exchanges) - len(turns)
    assert slips > 10


def test_a_run_resumes_from_its_own_copy_when_the_shipped_model_changes(tmp_path, monkeypatch, student):
    monkeypatch.setattr(
        "common.model_names._SHIPPED", Path(shutil.copytree(ROOT / "lab" / "models", tmp_path / "shipped"))
    )
    short = ["--eval_tasks", 1, "--lora_rank", 2, "--invalid_penalty", 1]  # with LoRA, the checkpoint needs its base
    for name, updates in (("whole", 3), ("parts", 1)):
        grpo.train(laptop(grpo, *short, "--updates", updates, "--out", tmp_path / name))
    assert "student: tiny\n" in (tmp_path / "parts" / "config.yaml").read_text()
    shutil.rmtree(tmp_path / "shipped" / "tiny")
    shutil.copytree(student, tmp_path / "shipped" / "tiny")
    grpo.train(laptop(grpo, *short, "--updates", 3, "--out", tmp_path / "parts"))
    whole, parts, start = (
        model_names.fingerprint(tmp_path / name) for name in ("whole/model", "parts/model", "parts/start")
    )
    assert whole == parts != start


@pytest.mark.slow
def test_gats_learns_lets_go_and_passes_its_teacher(tmp_path):
    """The regression test of learning: the laptop's settings, with the course's weak teacher."""
    teacher, run = tmp_path / "teacher", tmp_path / "run"
    cfg = laptop(gats, "--teacher", teacher, "--eval_every", 0, "--out", run)
    flags = ["--updates", 28, "--lr", cfg.teacher_lr, "--eval_tasks", 0]
    flags += ["--tasks_per_update", cfg.teacher_tasks_per_update]
    grpo.train(laptop(grpo, "--student", "tiny-teacher", *flags, "--out", teacher))
    gats.train(cfg)
    result, metrics = json.loads((run / "result.json").read_text()), lines(run / "metrics.jsonl")
    assert result["before"]["test"] < 0.05 and result["teacher_score"] > 0.04
    assert result["withdrawn_at"] < 0.6 * cfg.updates
    # Rewards alone can reach so weak a teacher as early, but they draw the student no closer to it.
    distance = [line["teacher_kl"] for line in metrics[: result["withdrawn_at"] - 1]]
    assert sum(distance[-5:]) < 0.7 * sum(distance[:5])
    assert result["final"]["test"] > result["teacher_score"] + 0.1
    assert [line["update"] for line in metrics if line["event"]] == [result["withdrawn_at"]]


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (3, 4.303), (5, 2.776), (10, 2.262), (31, 2.042)])
def test_intervals_match_the_published_table_of_students_t(count, quantile):
    values = [3.0] * (count - 1) + [3.0 + count]  # mean 4, standard error 1
    assert interval(values) == approx((4, 4 - quantile, 4 + quantile), abs=1e-3)


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([11, 12, 13], "holds"),
        ([1, 2, 3], "does not hold"),
        ([8, 9, 10], "unclear"),  # above 0 for sure, but the target may or may not be met
        ([-20, 12, 50], "unclear"),  # meets the target, but so might chance
        ([50], "unclear"),
    ],
)
def test_verdicts(differences, expected):
    assert report.verdict(differences, by=10) == f"**{expected}**"


def test_a_table_pairs_by_world_finds_the_gap_tests_slope_and_flags_an_older_model():
    gap_test = {"text": "Falls", "teacher": "b", "pairs": [["with1", "alone1"], ["with2", "alone2"]]}
    arms = ["a", "b", "with1", "alone1", "with2", "alone2"]
    plan = experiment_of(arms, claims=[claim("Better", "a", "b", by=10)], gap_test=gap_test)
    records = [record("a", 9, 0.0)]  # it has no partner
    for n, level in enumerate([0.5, 0.8, 0.6]):
        records += [record("a", n, level + 0.11 + n / 100), record("b", n, level)]
        records += [record("with1", n, 0.5, level - 0.4), record("alone1", n, 0.3)]  # a lead of 40 gains 20
        records += [record("with2", n, 0.5, level + 0.1), record("alone2", n, 0.55)]  # a lead of -10 loses 5
    random.Random(0).shuffle(records)
    records[0]["models"] = {"tiny": model_names.fingerprint(resolve("tiny"))}
    table = report.table(plan, records)
    assert "| Better | 3 | +12.0 (+9.5 to +14.5) | 10 | **holds** |" in table and "older" not in table
    assert "| Falls (the slope of gain against lead) | 3 | +0.50 (+0.50 to +0.50) | 0 | **holds** |" in table
    records[1]["models"] = {"tiny-teacher": "0123"}
    assert "Made with an older `tiny-teacher`" in report.table(plan, records)


def test_a_budget_compares_arms_at_equal_steps():
    claims = [claim(measure, "a", "b", measure=measure) for measure in ("final", "average", "steps_saved")]
    claims.append(claim("never", "b", "a", measure="steps_saved"))
    plan = experiment_of("ab", claims=claims, budget=1000, figures={"a.share": "A share"})
    # a touches b's 0.3 early, falls back, and passes it for good at step 400. Both go on beyond the budget.
    ours = [[0, 0], [100, 0.4], [300, 0.2], [500, 0.4], [1500, 0.9]]
    records = [record("a", 1, 0.9) | {"evaluations": ours, "figures": {"share": 0.031}}]
    records += [record("b", 1, 0.6) | {"evaluations": [[0, 0], [2000, 0.6]]}]
    table = report.table(plan, records)
    for row in ["a | 1 | 65.0 | 40.2", "b | 1 | 30.0 | 15.0", "final | 1 | +35.0", "average | 1 | +25.2"]:
        assert f"| {row} |" in table
    for row in ["steps_saved | 1 | +60.0", "never | 1 | +0.0", "A share | 1 | 3.1"]:
        assert f"| {row} |" in table
    plan.budget = 1501
    with pytest.raises(UsageError, match="a-1 took 1500 steps of 1501"):
        report.table(plan, records)


def test_columns_claims_of_no_gain_and_rank_correlations(tmp_path):
    assert report.rank_correlation([1, 2, 3, 4, 5], [2, 1, 4, 3, 50]) == approx(1 - 6 * 4 / (5 * 24))
    assert report.rank_correlation([1, 1, 2], [1, 2, 3]) == approx(3**0.5 / 2)  # the ranks 1.5, 1.5 and 3
    assert report.rank_correlation([1, 1, 1], [1, 2, 3]) == 0
    claims = [claim("no gain", "a", "b", at_most=1), claim("gain", "b", "a", at_most=1)]
    claims.append(claim("score", "a", "b", by=0, measure="u"))
    ranked = {"scores": ["u"], "over": {"all": list("abc")}}
    plan = experiment_of("abc", claims=claims, columns={"u": "U", "absent": "X"}, correlation=ranked)
    points = {"a": (0.1, 0.9), "b": (0.5, 0.2), "c": (0.9, 0.4)}
    records = [record(a, n, y) | {"figures": {"u": x}} for a, (y, x) in points.items() for n in (1, 2)]
    table = report.table(plan, records)
    assert "| a | 2 | 10.0 (10.0 to 10.0) | 90.0 | | 64 |" in table and "| all | 2 | -0.50 (-0.50 to -0.50) |" in table
    assert "-40.0) | at most 1 | **holds**" in table and "+40.0) | at most 1 | **does not hold**" in table
    assert "| score | 2 | +70.0 (+70.0 to +70.0) | 0 | **holds** |" in table
    report.draw(plan, records, tmp_path / "figure.png")


def test_a_premise_holds_only_where_all_its_conditions_were_measured_and_met():
    near = {"text": "near", "figure": "a.x", "at_least": 5, "at_most": 15}
    lead = {"text": "lead", "figure": "b.x", "minus": "a.x", "at_least": 30}
    levels = {"met": (0.1, 0.5), "high": (0.2, 0.9), "close": (0.1, 0.3), "partly": (0.1,), "elsewhere": ()}
    settings = {name: {"label": name, "flags": ""} for name in levels}
    arms = {"a": {"run": ""}, "b": {"run": ""}}
    plan = Experiment(title="T", every_run="", arms=arms, settings=settings, premises={"P": [near, lead]})
    records = []
    for setting, values in levels.items():
        for arm, value in zip("ab", values, strict=False):
            records.append(record(arm, 1, 0) | {"setting": setting, "figures": {"x": value}})
    assert report.table(plan, records).splitlines()[-3:] == [
        "| near | at least 5, at most 15 | 10.0: yes | 20.0: **no** | 10.0: yes | 10.0: yes |",
        "| lead | at least 30 | 40.0: yes | 70.0: yes | 20.0: **no** | |",
        "| **the premise** | | **holds** | **fails** | **fails** | **fails** |",
    ]


def test_gains_are_paired_with_the_baseline_of_each_setting_and_beside_its_premises(tmp_path):
    methods = {"M": {"arm": "a", "with_costs": "long", "premise": "GATS"}, "N": {"arm": "b"}}
    settings = {name: {"label": name, "flags": ""} for name in ("sparse", "early")}
    summary = {"baseline": "base", "premises": "premises", "methods": methods}
    plan = experiment_of(["base", "long", "a", "b"], settings=settings, gains=summary)
    records = []
    for n, level in enumerate([0.5, 0.8, 0.2]):
        sparse = {"base": level, "long": level + 0.12, "a": level + 0.11 + n / 100}
        early = {"base": level, "a": level - 0.2, "b": level + 0.03}
        for setting, finals in {"sparse": sparse, "early": early}.items():
            records += [record(arm, n, final, before=0.1) | {"setting": setting} for arm, final in finals.items()]
    random.Random(0).shuffle(records)
    assert gains.table(plan, records).splitlines()[4:8] == [
        "| sparse | GATS, OVCSD, Hints | 10% to 50% | **+12.0 (+9.5 to +14.5)** | |",
        "| the same, costs counted | GATS, OVCSD, Hints | | +0.0 (-2.5 to +2.5) | |",
        "| early | none | 10% to 50% | **-20.0 (-20.0 to -20.0)** | **+3.0 (+3.0 to +3.0)** |",
        "| *the mean of its settings, costs not counted* | | | **-4.0 (-5.2 to -2.8)** | **+3.0 (+3.0 to +3.0)** |",
    ]
    plan.arms["b"].plot = True
    gains.draw(plan, records, tmp_path / "figure.png")
    gains.draw_curves(plan, records, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"figure.png", "b.png"}


def test_the_oracle_takes_only_what_is_all_true_and_the_readable_rule_all_but_failures():
    needed = ["take the cup from the box", "put the cup in the bag"]
    bodies = [needed[0], "take the cup from the bag", f"solved by {needed[0]}; {needed[1]}"]
    bodies += [f"solved by take the cup from the bag; {needed[0]}; {needed[1]}", "failed by take the cup from the bag"]
    for selector, expected in {"oracle": [1, 0, 1, 0, 0], "no_failures": [1, 1, 1, 1, 0]}.items():
        assert [oracle.is_taken(selector, Record("tip", "cup", body), needed) for body in bodies] == expected


def test_the_best_trial_is_by_tuning_alone_over_its_seeds_and_a_family_shares_it():
    # By arm and trial, success on the two tuning seeds.
    levels = {"a": [(0.9, 0), (0.5, 0.5), (0.5, 0.5)], "b": [(0.9, 0.9), (0, 0), (0.6, 0.6)]}
    levels["c"] = [(0, 0), (0.7, 0.7), (0.6, 0.6)]
    arms = {name: {"run": "", "trials": ["", "", ""], "family": None if name == "a" else "f"} for name in levels}
    records = [record("a", 1, 1.0) | {"trial": 2}]  # a reported run has no say
    for arm, trials in levels.items():
        for trial, finals in enumerate(trials):
            records += [record(arm, n, final) | {"tuning": True, "trial": trial} for n, final in enumerate(finals)]
    plan = Experiment(title="T", every_run="", arms=arms)
    assert report.best_trials(plan, records) == {("", "a"): 1, ("", "b"): 2, ("", "c"): 2}


# It stands in for a training script. Its success is --level, less --slip on the tuning tasks.
SCRIPT = """\
import json, pathlib, sys, time
flags = {"--level": 0, "--slip": 0, "--on": "test"} | dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "--wait_for" in flags:
    for _ in range(600):
        if pathlib.Path(flags["--wait_for"]).exists():
            break
        time.sleep(0.1)
    else:
        sys.exit(1)
success = float(flags["--level"]) - (float(flags["--slip"]) if flags["--on"] == "tuning" else 0)
out = pathlib.Path(flags["--out"])
out.mkdir()
(out / "config.yaml").write_text("{student: s, tasks_per_update: 1, group_size: 1}")
(out / "evaluations.jsonl").write_text(json.dumps({"update": 0, "splits": {"test": {"success": success}}}))
result = {"updates": 0, "before": {"test": 0.0}, "final": {"test": success}, "far": 0.25, "flags": flags}
(out / "result.json").write_text(json.dumps(result))
"""
TUNED = """\
title: T
every_run: --seed $n
settings: {easy: {label: Easy, flags: --world 1}, hard: {label: Hard, flags: --world 2, tuning: --on tuning --world 3}}
tuning: {flags: --on tuning, seeds: [0, 100]}
columns: {far: far}
arms:
  teacher: {run: script --seed 0, once: true}
  a: {run: script --teacher $teacher, label: A, repeats: 2, trials: [--level 0.9 --slip 0.8, --level 0.5]}
  b: {run: script, label: B, repeats: 2, settings: {hard: --level 0.2}}
  after_a: {run: script --student $a, settings: {easy: ""}}
claims:
  - {text: A leads, arm: a, above: b}
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


@pytest.mark.slow
def test_arms_are_tuned_in_each_setting_and_published_runs_are_taken_while_they_fit(script, tmp_path, monkeypatch):
    plan, out = tmp_path / "plan.yaml", tmp_path / "out"
    plan.write_text(TUNED)
    table = (reproduce(str(plan), out) / "table.md").read_text()
    assert "| A | 50.0 (50.0 to 50.0) | 50.0 (50.0 to 50.0) |" in table and "| B | | 20.0 (20.0 to 20.0) | |" in table
    assert "| 25.0 |  | 10, **50** |" in table and table.count("| A leads | 2 | +30.0 (") == 1

    def flags_of(run, *names):
        return [json.loads((out / run / "result.json").read_text())["flags"][f"--{name}"] for name in names]

    assert flags_of("hard-a-trial1-2", "seed", "world", "teacher") == ["2", "2", str(out / "hard-teacher-1")]
    tuned = flags_of("tuning-hard-a-trial0-100", "seed", "world", "teacher")
    assert tuned == ["100", "3", str(out / "tuning-hard-teacher-1")]
    assert flags_of("easy-after_a-1", "student") == [str(out / "easy-a-trial1-1")]  # the trial that was kept

    (tmp_path / "results" / "plan").mkdir(parents=True)
    shutil.copy(out / "runs.jsonl", tmp_path / "results" / "plan")
    monkeypatch.setattr("lab.reproduce._LAB", tmp_path)

    def run_again(folder, **choice):
        reproduce(str(plan), tmp_path / folder, **choice)
        return {path.parent.name for path in (tmp_path / folder).glob("*/result.json")}

    assert run_again("b", arms=["b"]) == {"hard-b-1", "hard-b-2"} and (tmp_path / "b/table.md").read_text() == table
    quick = {"easy-teacher-1", "easy-a-trial1-1", "hard-teacher-1", "hard-a-trial1-1", "hard-b-1"}
    assert run_again("quick", repeats=1) == quick | {"easy-after_a-1"}
    plan.write_text(TUNED.replace("--seed 0", "--seed 7"))  # a's own command is as it was, but not its teacher's
    with pytest.raises(UsageError, match="No published runs fit the arms teacher, a"):
        run_again("b", arms=["b"])


def test_a_run_of_other_code_is_taken_only_on_request(script, tmp_path, capsys):
    plan, data, out = tmp_path / "plan.yaml", tmp_path / "data.txt", tmp_path / "out"
    plan.write_text("title: T\nevery_run: --data $here/data.txt\narms: {a: {run: script}}")
    data.write_text("1")
    reproduce(str(plan), out)
    script.write_text(SCRIPT + "# a comment\n")
    reproduce(str(plan), out)
    script.write_text(SCRIPT.replace("0.25", "0.5"))
    with pytest.raises(UsageError, match="script changed after 1 runs"):
        reproduce(str(plan), out)
    reproduce(str(plan), out, stale_ok=True)
    assert "Warning: script changed" in capsys.readouterr().out
    script.write_text(SCRIPT)
    data.write_text("2")
    with pytest.raises(UsageError, match=r"data\.txt changed"):
        reproduce(str(plan), out)


@pytest.mark.slow
def test_an_experiment_runs_its_commands_resumes_and_refuses_stale_runs(tmp_path, capsys):
    plan, out = tmp_path / "plan.yaml", tmp_path / "a folder"
    plan.write_text(PLAN.replace("1e-4", "-1"))
    with pytest.raises(UsageError, match=r"gats-1 ended with status 2. See .*gats-1.log. error: --lr must"):
        reproduce(str(plan), out)
    finished = (out / "teacher-1" / "result.json").stat().st_mtime_ns

    plan.write_text("\ufeff" + PLAN.replace("\n", "\r\n\r\n"), encoding="utf-8")
    reproduce(str(plan), out)
    assert (out / "teacher-1" / "result.json").stat().st_mtime_ns == finished
    _, run = lines(out / "runs.jsonl")
    assert run["models"] == {name: model_names.fingerprint(resolve(name)) for name in PAIR}
    assert [steps for steps, _ in run["evaluations"]] == [0, run["env_steps"]] and run["figures"] == {
        "before/test": run["before"],
        "final/test": run["final"],
        "teacher_score": 0.5,
    }
    assert run["rollouts"] == 64 and "world: 1" in (out / "gats-1" / "config.yaml").read_text()
    assert "| It helps | 1 |" in (out / "table.md").read_text() and (out / "figure.png").stat().st_size > 5000

    *printed, _ = shlex.split(capsys.readouterr().out.splitlines()[-1])
    launch([*printed[1:], tmp_path / "typed"])
    assert model_names.fingerprint(tmp_path / "typed" / "model") == model_names.fingerprint(out / "gats-1" / "model")

    plan.write_text(PLAN.replace("1e-4", "2e-4"))
    with pytest.raises(UsageError, match="gats-1 was made by another command"):
        reproduce(str(plan), out)
    plan.write_text(
        PLAN.replace("tiny-teacher", "tiny-teacher --invalid_penalty 1")
    )  # another teacher, in the same folder
    shutil.rmtree(out / "teacher-1")
    with pytest.raises(UsageError, match="gats-1 was made by another command or from other runs"):
        reproduce(str(plan), out)


def test_a_run_that_waits_for_another_keeps_no_core_idle(script, tmp_path):
    slow = f"script --wait_for {tmp_path / 'last-1'}"
    arms = {"slow": slow, "its_test": "script --student $slow", "other": "script", "last": "script"}
    plan = Experiment(title="", every_run="", arms={name: {"run": run} for name, run in arms.items()})
    records = runner.run_all(plan, plan.final_jobs({}), tmp_path, tmp_path, cores=2, stale_ok=False)
    assert set(records) == {Job(name, 1) for name in arms}  # `slow` fails unless `last` starts before it ends


@pytest.mark.slow
def test_ctrl_c_ends_every_run_and_the_same_command_resumes(tmp_path):
    (tmp_path / "plan.yaml").write_text(PLAN.replace("--updates 2", "--updates 12 --save_every 1"))
    command = [sys.executable, "-m", "lab.reproduce", str(tmp_path / "plan.yaml"), "--out", str(tmp_path / "out")]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job passes on "ignore"
    started = subprocess.Popen(command, cwd=ROOT, start_new_session=True, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, before)
    while not (tmp_path / "out" / "teacher-1" / "checkpoint" / "state.json").exists() and started.poll() is None:
        time.sleep(0.01)
    os.killpg(started.pid, signal.SIGINT)
    _, errors = started.communicate(timeout=60)  # all its processes hold the pipe
    assert errors == "Stopped. The same command resumes.\n"
    reproduce(str(tmp_path / "plan.yaml"), tmp_path / "out")
    assert [len(run["curve"]) for run in lines(tmp_path / "out" / "runs.jsonl")] == [12, 12]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("$teacher", "$taecher", "needs an earlier arm taecher"),
        ("repeats: 1, label: GATS", "repeats: 2", "repeated as often"),
        ("repeats: 1, label: T", "repeats: many, label: T", "arms.teacher.repeats: .* integer"),
        ("above: teacher", "above: grpo", "does not have"),
        ("label: GATS", "lable: GATS", "lable"),
        ("by: 5", "by: five", "claims.0.by: .* number"),
        ("plot: true", "sweep: {lr: 1e-3}", "sweep.lr: .* list"),
        ("claims:", "gap_test: {text: a, teacher: teacher, pairs: []}\nclaims:", "pairs: .* at least 2"),
        ("by: 5", "measure: steps_saved", "with a `budget`"),
        ("claims:", "budget: 7e3\nclaims:", "budget: .* integer"),
        ("claims:", "figures: {grpo.share: A share}\nclaims:", "does not have"),
        ("claims:", "correlation: {scores: [u], over: {all: [gats]}}\nclaims:", "over.all: .* at least 3"),
        ("  gats:", "  teacher:", "repeats the key 'teacher'"),
        ("  gats:", "  a-1: {run: x}\n  a: {run: y, sweep: {lr: [1]}}\n  gats:", "two arms named a-1"),
        ("plot: true", "settings: {cold: ''}", "not in `settings`"),
        ("label: ", "trials: [--lr 1], label: ", "cannot have trials"),
        ("claims:", "premises: {P: [{text: a, figure: gats.share}]}\nclaims:", "`at_least` or `at_most`"),
        ("claims:", "premises: {P: [{text: a, figure: gats.x, minus: ppo.x, at_most: 1}]}\nclaims:", "have: ppo"),
        ("claims:", "gains: {baseline: teacher, premises: x, methods: {G: {arm: gats}}}\nclaims:", "lab/, not x"),
        ("claims:", "gains: {baseline: ppo, premises: premises, methods: {G: {arm: gats}}}\nclaims:", "have: ppo"),
        ("arms:", "arms: [", "is not an experiment"),
    ],
)
def test_a_malformed_experiment_is_refused_before_any_run(tmp_path, old, new, message):
    (tmp_path / "plan.yaml").write_text(PLAN.replace(old, new))
    with pytest.raises(UsageError, match=message):
        reproduce(str(tmp_path / "plan.yaml"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_published_table_is_what_its_published_runs_give(name, tmp_path):
    reproduce(name, tmp_path, redraw=True)
    assert (tmp_path / "table.md").read_text() == (ROOT / "lab" / "results" / name / "table.md").read_text()
