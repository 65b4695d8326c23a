"""An experiment that is paired by task, and the clone that the one on ALFWorld starts from."""

import shutil

import pytest
from support import lines, result

from common.episodes import Episode, Turn
from common.settings import parse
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
    wins = {s: dict(order([(f"{s}{i}", int(won)) for i, won in enumerate(d)])) for s, d in digits.items() if d}
    return {"arm": arm, "wins": wins, "model": "1", "needs": {}, "updates": 0, "env_steps": 0, "seconds": 0} | more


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
    assert "| C | not run |" in table and "Absent" not in table and "other weights" not in table
    records[0]["model"] = "2"
    assert "`a` began from other weights of `t`" in by_task.table(plan, records)
    by_task.draw(plan, records, tmp_path / "figure.png")


def test_arms_run_apart_join_the_published_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(reproduce, "_LAB", tmp_path)
    (plan := tmp_path / "plan.yaml").write_text(PLAN)
    out = reproduce.reproduce(str(plan), tmp_path / "out", arms=["start_test"])
    assert "| GRPO | not run |" in (out / "table.md").read_text()
    (tmp_path / "results" / "plan").mkdir(parents=True)
    shutil.copy(out / "runs.jsonl", tmp_path / "results" / "plan")
    shutil.rmtree(out / "start_test-1")

    reproduce.reproduce(str(plan), out, arms=["grpo_test"])
    assert "| It helps | 5 |" in (out / "table.md").read_text() and not (out / "start_test-1").exists()
    _, _, trained, tested = lines(out / "runs.jsonl")
    assert trained["updates"] == 1 and tested["needs"] == {"grpo": trained["model"]}
    assert sum(tested["wins"]["test"].values()) / 5 == result(out / "grpo_test-1")["final"]["test"]

    plan.write_text(PLAN.replace("--held_back 4", "--held_back 5"))  # all that builds on the start is now stale
    assert reproduce._published(experiment.read(plan), "plan") == {}
    with pytest.raises(UsageError, match="has no arm gats"):
        reproduce.reproduce(str(plan), out, arms=["gats"])


def test_the_clones_hints_are_in_the_methods_formats():
    env = make("chores")
    own, other = (
        Episode(task, env.reset(task), [Turn([], [], [], action, "Done.") for action in actions])
        for task, actions in zip(env.splits()["train"], ["ab", "cd"], strict=False)
    )
    assert clone._hint("actions", env, own, other) == "An earlier attempt at this task:\nAction: a\nAction: b"
    assert "solved by c" in clone._hint("memory", env, own, other)
    assert clone._hint("skills", env, own, other) == env.skills(own.task) and not clone._hint("none", env, own, other)


def test_the_clone_never_meets_a_task_that_is_held_back(tmp_path, monkeypatch):
    met, hint = set(), clone._hint
    monkeypatch.setattr(clone, "_hint", lambda *given: met.update(e.task for e in given[2:]) or hint(*given))
    played = []
    play = clone.Run.load

    def load(run):
        student, player = play(run)
        real = player.play
        player.play = lambda tasks, *more, **named: played.append((set(tasks), set(met))) or real(tasks, *more, **named)
        return student, player

    monkeypatch.setattr(clone.Run, "load", load)
    flags = "--student tiny --env chores --max_new_tokens 6 --eval_tasks 0 --updates 2 --held_back 64 --out"
    clone.train(parse(clone.Config, {}, [*flags.split(), str(tmp_path)]))
    held, cloned = played[0]
    assert (len(held), len(cloned)) == (64, 8) and not held & cloned
