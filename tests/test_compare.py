"""Comparing run folders: the groups, the table and the plot, against values worked by hand."""

import csv
import json
import re
from pathlib import Path

import pytest
import yaml
from matplotlib.figure import Figure
from pytest import approx

from tools import compare

ROOT = Path(__file__).parent.parent


@pytest.fixture
def make(tmp_path):
    def make(success, steps=100, script="gats.py", edit="", finished=True, **settings):
        """Evaluated at every second update. An update takes `steps` steps and a tenth as many seconds."""
        (run := tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}").mkdir()
        config = {"student": "tiny", "env_args": {}, "seed": 0, "lr": 0.1, "engine": "vllm"} | settings
        (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (run / "script.py").write_text((ROOT / script).read_text() + edit)
        (run / "origin.json").write_text(json.dumps({"script": script}))
        costs = {"env_steps": steps, "seconds": steps / 10}
        metrics = [{"update": u, "success": 0.5, "loss": 1 / u, **costs} for u in range(1, 2 * len(success) - 1)]
        splits = [{"test": {"success": rate}, "unseen": {"success": rate / 2}} for rate in success]
        evaluations = [{"update": 2 * i, "splits": by_split} for i, by_split in enumerate(splits)]
        for name, lines in ("metrics", metrics), ("evaluations", evaluations):
            (run / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"upd')
        if finished:
            (run / "result.json").write_text("{}")
        return run

    return make


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    def run(*flags):
        """The first table, as rows by heading. `run.text` is all that was printed, and `run.axes` the plot."""
        compare._main([*map(str, sorted(tmp_path.glob("run-*"))), *flags])
        run.text = capsys.readouterr().out
        lines = re.search(r"^\|.*?\n\n", run.text, re.DOTALL | re.MULTILINE)[0].strip().splitlines()
        header, _, *rows = ([cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines)
        return [dict(zip(header, row, strict=True)) for row in rows]

    monkeypatch.chdir(tmp_path)
    run.save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: setattr(run, "axes", figure.axes[0]))
    return run


def test_groups_intervals_and_the_plot(make, run, tmp_path, monkeypatch):
    for seed, rate in enumerate([0.4, 0.5, 0.6]):  # a standard error of 10 / sqrt(3), and t = 4.303
        make([0.1, rate], seed=seed, eval_every=seed, engine=["vllm", "transformers"][seed % 2])
    make([0.1, 0.3], lr=0.2)
    first, second = run()
    assert first == {"lr": "0.1", "runs": "3", "first": "10.0 (10.0 to 10.0)"} | {
        "at 2 updates": "50.0 (25.2 to 74.8)",
        "last": "50.0 (25.2 to 74.8)",
        "updates": "2",
        "environment steps": "200",
        "seconds": "20",
    }
    assert (second["lr"], second["runs"], second["last"]) == ("0.2", "1", "30.0")
    assert [line.get_label() for line in run.axes.lines] == ["lr=0.1, 3 runs", "lr=0.2, 1 run"]
    assert run.axes.lines[0].get_xydata().ravel() == approx([0, 10, 2, 50])
    (band,) = run.axes.collections
    assert sorted({y for x, y in band.get_paths()[0].vertices if x == 2}) == approx([25.16, 74.84], abs=0.01)
    assert [row["runs"] for row in run("--keep", "engine")] == ["2", "1", "1"]

    make([0.1, 0.2], lr="_$\\nonsense{$ | \x1b[2J")
    monkeypatch.setattr(Figure, "savefig", run.save)
    assert run()[2]["lr"] == "_$\\nonsense{$ \\| \\x1b[2J"
    assert (tmp_path / "runs" / "compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("axis", "heading", "end", "costly"),
    [
        ("update", "4 updates", 4, "80.0"),
        ("env_steps", "400 environment steps", 1600, "20.0"),
        ("seconds", "40 seconds", 160, "20.0"),
    ],
)
def test_runs_are_read_at_the_cost_that_all_have_reached(make, run, axis, heading, end, costly):
    make([0, 0.3, 0.6], steps=100)
    make([0, 0.4, 0.8], steps=400, lr=0.2)  # 400 steps are half the way to its evaluation at update 2
    assert [(row[f"at {heading}"], row["last"]) for row in run("--by", axis)] == [("60.0", "60.0"), (costly, "80.0")]
    assert run.axes.lines[1].get_xydata()[-1] == approx([end, 80])


def test_a_groups_curve_ends_with_its_shortest_run_and_an_evaluation_alone_is_a_level(make, run):
    make([0, 0.2, 0.4], steps=100)
    make([0, 0.6], steps=150, seed=1, finished=False)
    make([0.7], updates=0, lr=0.2)
    make([0], seed=2, finished=False)  # it has only begun, and is left out
    trained, alone = run("--by", "env_steps")
    assert trained["at 300 environment steps"].startswith("45.0 ") and "run-1 is unfinished" in run.text
    assert (alone["at 300 environment steps"], alone["last"]) == ("", "70.0")
    assert run.axes.lines[0].get_xydata().ravel() == approx([0, 0, 200, 30, 300, 45])
    assert list(run.axes.lines[1].get_ydata()) == approx([70, 70])


def test_other_splits_and_metrics(make, run):
    make([0, 0.5, 0.8])
    assert run("--split", "unseen")[0]["last"] == "40.0" and run("--split", "train")[0]["last"] == "50.0"
    assert [run("--metric", "loss")[0][when] for when in ("first", "last")] == ["1", "0.25"]
    assert run.text.startswith("train loss")


def test_another_script_or_an_edited_one_is_another_group(make, run):
    make([0, 0.1], schedule="gap")
    make([0, 0.2], script="baselines/grpo.py")
    assert [row["script"] for row in run()] == ["gats", "grpo"] and "schedule" not in run.text
    make([0, 0.3], schedule="gap", edit="# changed", seed=1)
    assert [re.sub("[0-9a-f]{6}", "", row["script"]) for row in run()] == ["gats #", "grpo", "gats #"]


def test_a_run_that_stored_no_script_name_joins_the_copies_of_its_file(make, run):
    make([0, 0.1])
    (make([0, 0.3], seed=1) / "origin.json").unlink()
    (make([0, 0.2], edit="# changed") / "origin.json").unlink()
    assert [(row["script"].split("#")[0], row["runs"]) for row in run()] == [("gats", "2"), ("script ", "1")]


def test_secrets_tell_groups_apart_and_are_never_shown(make, run):
    for name in "ab":
        make([0, 0.1], env_args={"url": f"postgresql://user:canary@localhost/{name}", "token": f"canary {name}"})
    assert [(row["env_args.url"], row["env_args.token"]) for row in run()] == [("[secret]", "[secret]")] * 2
    labels = [line.get_label() for line in run.axes.lines]
    assert len(labels) == 2 and "canary" not in run.text + "".join(labels)


def test_a_splits_name_is_text_and_episodes_that_were_left_out_are_counted(make, run, tmp_path, monkeypatch):
    split = "$5_^$\x1b"
    for seed, lr, errors in (0, 0.1, 1), (1, 0.1, 2), (0, 0.2, 0):
        lines = [{"update": u, "splits": {split: {"success": 0.5, "env_faults": errors}}} for u in (0, 2)]
        (make([0, 0], seed=seed, lr=lr) / "evaluations.jsonl").write_text("\n".join(map(json.dumps, lines)))
    monkeypatch.setattr(Figure, "savefig", run.save)
    assert [row["episodes left out for environment errors"] for row in run("--out", "plot.svg")] == ["6", "0"]
    plot = (tmp_path / "plot.svg").read_text()
    assert "$5_^$\\x1b success" in plot and "environment errors: 6" in plot and "\x1b" not in plot + run.text


def test_many_differences_move_to_a_second_table(make, run):
    make([0, 0.1], a=1, b=1, c=1)
    make([0, 0.2], a=2, b=3, c=4, lr=0.2)
    assert [*run()[0]][:2] == ["lr", "runs"]
    assert (
        "| also different | lr=0.1 | lr=0.2 |\n|---|---|---|\n| a | 1 | 2 |\n| b | 1 | 3 |\n| c | 1 | 4 |" in run.text
    )


@pytest.mark.parametrize("name", ["env_args.world", "env_args"])
def test_a_setting_can_count_as_a_repeat(make, run, name):
    make([0, 0.1])
    make([0, 0.3], env_args={"world": 2})
    assert [row["env_args.world"] for row in run()] == ["default", "2"]
    assert [(row["runs"], row["last"][:4]) for row in run("--ignore", name)] == [("2", "20.0")]


def test_a_repeated_seed_does_not_narrow_the_interval(make, run, tmp_path):
    make([0, 0.1], finished=False)
    longer = make([0, 0.1, 0.2], packing="rows")
    (tmp_path / "run-log.txt").write_text("")
    assert [(row["runs"], row["last"]) for row in run(str(longer))] == [("1", "20.0")]
    assert re.search("run-0: it repeats .*run-1", run.text) and re.search("not a run folder: .*run-log.txt", run.text)


def test_labels_name_the_runs_that_follow_them(make, run):
    slow, fast, again = make([0, 0.1]), make([0, 0.2], lr=0.2), make([0, 0.3], lr=0.2)  # the last two share a seed
    other = make([0, 0.4], lr=0.3)
    rows = run("--label", "_after", str(again), "--label", "before", str(slow), str(fast))
    assert [(row["label"], row["last"]) for row in rows] == [
        ("before", "10.0"),
        ("before", "20.0"),
        ("_after", "30.0"),
        ("", "40.0"),
    ]
    legend = [text.get_text() for text in run.axes.figure.legends[0].texts]
    assert legend == ["before, lr=0.1", "before, lr=0.2", "_after", "lr=0.3, 1 run"]
    compare._main(["--label", "alone", str(other)])
    assert run.axes.lines[0].get_xydata().ravel() == approx([0, 0, 2, 40])


def test_the_csv_has_a_row_for_each_run_and_evaluation_and_no_formula(make, run, tmp_path):
    first = make([0.1, 0.5], lr=-0.5, env_args={"world": 1, "token": "canary"})
    make([0.2, 0.3, 0.9], steps=30, seed=1, lr=' @SUM(1);"é"\n', env_args={"world": 2})
    run("--label", "=1+1", str(first), "--ignore", "env_args", "--csv", "new/values.csv")
    with open(tmp_path / "new" / "values.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    columns = ["config.seed", "config.env_args.world", "update", "env_steps", "seconds", "success"]
    assert [[float(row[name]) for name in columns] for row in rows] == [
        [0, 1, 0, 0, 0, 0.1],
        [0, 1, 2, 200, 20, 0.5],
        [1, 2, 0, 0, 0, 0.2],
        [1, 2, 2, 60, 6, 0.3],
        [1, 2, 4, 120, 12, 0.9],
    ]
    texts = [rows[0][name] for name in ("group", "run", "split", "config.lr", "config.env_args.token")]
    assert texts == ["'=1+1", str(first), "test", "-0.5", "[secret]"]
    assert rows[2]["config.lr"] == """' @SUM(1);"é"\n"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["--metric", "los"], "one of env_steps, loss, reward, seconds, success"),
        (["--split", "dev"], "one of train, test, unseen"),
        (["--ignore", "learning_rate"], "No run has a setting 'learning_rate'"),
        (["--out", "plot.txt"], "must end in .png"),
        (["--out", "run-0/config.yaml/plot.png"], "Cannot write"),
        (["--csv", "run-0/metrics.jsonl"], "must end in .csv"),
        (["--csv", "run-0/config.yaml/values.csv"], "Give another --csv"),
        (["--label", "GRPO"], "a name and then its runs"),
        (["--label", "run-0", "run-0"], "a name and then its runs"),
        (["--label", "a", "run-0", "--label", "b", "run-0"], "has the labels 'a' and 'b'"),
    ],
)
def test_bad_input(make, run, capsys, flags, message):
    make([0, 0.1])
    with pytest.raises(SystemExit, match="2"):
        run(*flags)
    assert message in capsys.readouterr().err
