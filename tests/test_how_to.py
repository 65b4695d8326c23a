"""Each how-to is followed from its own text: every edit is made, and every command is run."""

import json
from pathlib import Path

import pytest
from pages import blocks, follow

from envs import make
from envs.check import check

ROOT = Path(__file__).parent.parent
HOW_TO = ROOT / "docs" / "how-to"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_new_method(tmp_path):
    printed, run = follow(HOW_TO / "new-method.md", tmp_path), tmp_path / "runs" / "skilled"
    skilled, plain = lines(run / "metrics.jsonl"), lines(tmp_path / "runs" / "plain" / "metrics.jsonl")
    # Where every group fails, GRPO stands still and the new method does not.
    assert {line["gradient_norm"] for line in plain if line["all_fail"] == 1} == {0}
    assert min(line["gradient_norm"] for line in skilled if line["all_fail"] == 1) > 0
    assert skilled[0]["teacher_kl"] == plain[0]["teacher_kl"] > 0.1  # the teacher does see the skills
    shown = [episode for episode in lines(run / "episodes.jsonl") if episode.get("privileged")]
    assert shown and all(any(episode["turns"][0]["pull"]) for episode in shown)
    assert "the groups that failed" in (run / "report.html").read_text()
    assert "| teacher_weight | runs |" in printed


def test_ones_own_environment(tmp_path):
    printed = follow(HOW_TO / "own-environment.md", tmp_path)
    assert all(
        text in printed for text in ("Higher.", "not a number from 1 to 7.", "Right!", "7 of 7 tasks have skills")
    )
    first = lines(tmp_path / "runs" / "guess-grpo" / "metrics.jsonl")[0]
    assert first["valid_actions"] > 0.8 and first["gradient_norm"] > 0  # SFT gives GRPO something to learn from


@pytest.mark.benchmark
def test_the_gymnasium_wrapper(tmp_path):
    game = pytest.importorskip("gymnasium").make("FrozenLake-v1")
    (source,) = (text for kind, text in blocks(ROOT / "docs" / "how-to" / "own-environment.md") if kind == "python")
    (file := tmp_path / "lake.py").write_text(source)
    assert check(str(file), {}, 2)
    env = make(str(file))
    env.reset(5)
    game.reset(seed=5)
    assert [env.step("down").observation for _ in range(3)] == [f"You are at {game.step(1)[0]}." for _ in range(3)]
