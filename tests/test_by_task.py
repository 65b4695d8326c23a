"""An experiment that is paired by task, and the SFT model that the one on ALFWorld starts from."""

import json
import shutil

import pytest
from support import lines, result

from common.episodes import Episode, Turn
from common.run import parse
from envs import UsageError, make
from lab import by_task, clone, experiment, reproduce

PLAN = """\
title: A test
by_task: true
every_run: --env chores --max_new_tokens 6 --eval_tasks 0 --eval_samples 1
arms:
  start: {run: lab.clone --student tiny --updates 2 --held_back 4}
  start_test: {label: Start, run: baselines.grpo --student $start --updates 0 --eval_tasks 5}
  grpo: {run: baselines.grpo --student $start --tasks_per_update 1 --max_env_steps 1}
  grpo_test: {label: GRPO, run: baselines.grpo --student $grpo --updates 0 --eval_tasks 5}
claims:
  - {text: It helps, arm: grpo_test, above: start_test, by: 10}
"""


def record(arm, seen="", unseen="", **more):
    """A digit a task. They are listed backwards in one arm, so only their names can pair them."""
    order = reversed if arm == "b" else list
    digits = {"seen": seen, "unseen": unseen}
    successes = {s: dict(order([(f"{s}{i}", int(digit)) for i, digit in enumerate(d)])) for s, d in digits.items() if d}
    costs = {"updates": 0, "env_steps": 0, "seconds": 0}
    return {"arm": arm, "n": 1, "wins": successes, "model": "1", "needs": {}} | costs | more


def test_a_worked_table(tmp_path):
    arms = {"t": experiment.Arm(""), "a": experiment.Arm("x $t", label="A")}
    arms |= {name: experiment.Arm("", label=name.upper()) for name in "bc"}
    claims = [experiment.Claim("Better", "a", "b", 10), experiment.Claim("Absent", "c", "b", 10)]
    plan, alone = experiment.Experiment("T", "", arms, claims, by_task=True), record("a", "000", "01")["wins"]
    records = [record("t", updates=7, env_steps=3010, seconds=1800), record("b", "100", "00")]
    records.append(record("a", "110", "00", wins_no_memory=alone, needs={"t": "1"}))
    table = by_task.table(plan, records)
    # The differences are 0, 100, 0, 0, 0: a standard error of 20, and Student's t for five values is 2.776.
    assert "| Better | 5 | +20.0 (-35.5 to +75.5) | 10 | **unclear** |" in table
    assert "| A | 40.0 (-28.0 to 108.0) | 66.7 | 0.0 | 7 | 3,010 | 30 |" in table
    assert "| A, with no memory | 20.0 (-35.5 to 75.5) | 0.0 | 50.0 | 7 |" in table
    # With its memory A solves two more seen tasks, and fails at an unseen one: a standard error of 37.4.
    assert "| A gains from its memory | 5 | +20.0 (-83.9 to +123.9) | | as measured |" in table
    assert "B gains" not in table
    assert "Not run: C." in table and "Absent" not in table and "other weights" not in table
    records[0]["model"] = "2"
    assert "`a` began from other weights of `t`" in by_task.table(plan, records)
    by_task.draw(plan, records, tmp_path / "figure.png")


def test_runs_are_compared_only_with_those_from_the_same_weights(tmp_path):
    arms = {"t": experiment.Arm("")} | {name: experiment.Arm("x $t", label=name.upper()) for name in "abc"}
    claims = [experiment.Claim(f"{name} leads", name, "b") for name in "ac"]
    plan = experiment.Experiment("T", "", arms, claims, by_task=True)

    def trained(weights, **successes):
        return [
            record("t", model=weights),
            *(record(arm, digits, needs={"t": weights}) for arm, digits in successes.items()),
        ]

    records = by_task.join(plan, trained("amd", a="1100", b="1000"), trained("intel", c="0000"))
    assert "c leads" not in by_task.table(plan, records)  # the published b is no baseline for it
    records = by_task.join(plan, records, trained("intel", b="1110"))
    records = by_task.join(plan, records, trained("amd", a="1110"))
    assert [f"{run['arm']}{run['n']}" for run in records] == ["t1", "a1", "b1", "t2", "b2", "c2"]
    assert by_task.join(plan, records, []) == records
    first, second = by_task.table(plan, records).split("## Start 2")
    assert "| a leads | 4 | +50.0" in first and "c leads" not in first
    assert "| c leads | 4 | -75.0" in second and "a leads" not in second and "Not run" not in second
    by_task.draw(plan, records, tmp_path / "figure.png")


@pytest.mark.slow
def test_arms_run_apart_join_the_published_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(reproduce, "_LAB", tmp_path)
    (plan := tmp_path / "plan.yaml").write_text(PLAN)
    out = reproduce.reproduce(str(plan), tmp_path / "out", arms=["start_test"])
    assert "Not run: GRPO." in (out / "table.md").read_text()
    (tmp_path / "results" / "plan").mkdir(parents=True)
    shutil.copy(out / "runs.jsonl", tmp_path / "results" / "plan")
    shutil.rmtree(out / "start_test-1")

    reproduce.reproduce(str(plan), out, arms=["grpo_test"])
    assert "| It helps | 5 |" in (out / "table.md").read_text() and not (out / "start_test-1").exists()
    _, _, trained, tested = lines(out / "runs.jsonl")
    assert trained["updates"] == 1 and tested["needs"] == {"grpo": trained["model"]}
    assert sum(tested["wins"]["test"].values()) / 5 == result(out / "grpo_test-1")["final"]["test"]

    (tmp_path / "results" / "plan" / "runs.jsonl").write_text(
        "".join(json.dumps(run | {"model": "another CPU's"}) + "\n" for run in lines(out / "runs.jsonl")[:1])
    )
    reproduce.reproduce(str(plan), out, arms=["grpo_test"])
    shutil.copy(out / "runs.jsonl", tmp_path / "results" / "plan")
    reproduce.reproduce(str(plan), out, redraw=True)
    assert [f"{run['arm']} {run['n']}" for run in lines(out / "runs.jsonl")] == [
        "start 1",
        "start 2",
        "grpo 2",
        "grpo_test 2",
    ]

    plan.write_text(PLAN.replace("--held_back 4", "--held_back 5"))  # all that builds on the start is now stale
    assert reproduce._published(experiment.read(plan), "plan") == {}
    with pytest.raises(UsageError, match="has no arm gats"):
        reproduce.reproduce(str(plan), out, arms=["gats"])


def test_the_sft_hints_are_in_the_methods_formats():
    env = make("chores")
    own, other = (
        Episode(task, env.reset(task), [Turn([], [], [], action, "Done.") for action in actions])
        for task, actions in zip(env.splits()["train"], ["ab", "cd"], strict=False)
    )
    assert clone._hint("actions", env, own, other) == "An earlier attempt at this task:\nAction: a\nAction: b"
    assert "solved by c" in clone._hint("memory", env, own, other)
    assert clone._hint("skills", env, own, other) == env.skills(own.task) and not clone._hint("none", env, own, other)


def test_sft_never_meets_a_task_that_is_held_back(tmp_path, monkeypatch):
    met, hint = set(), clone._hint
    monkeypatch.setattr(clone, "_hint", lambda *given: met.update(e.task for e in given[2:]) or hint(*given))
    calls = []
    real_load = clone.Run.load

    def load(run):
        student, player = real_load(run)
        real = player.play
        player.play = lambda tasks, *more, **named: calls.append((set(tasks), set(met))) or real(tasks, *more, **named)
        return student, player

    monkeypatch.setattr(clone.Run, "load", load)
    flags = "--student tiny --env chores --max_new_tokens 6 --eval_tasks 0 --updates 2 --held_back 64 --out"
    clone.train(parse(clone.Config, {}, [*flags.split(), str(tmp_path)]))
    held, trained_on = calls[0]
    assert (len(held), len(trained_on)) == (64, 8) and not held & trained_on
