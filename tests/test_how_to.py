"""Each how-to is followed from its own text: every edit is made, and every command is run."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from pages import blocks, python_m

from envs import make
from envs.check import check

ROOT = Path(__file__).parent.parent


def follow(page, folder):
    """A `diff` block edits the one file that the page has copied into mine/. Returns all that was printed."""
    for name in ("baselines", "docs"):
        (folder / name).symlink_to(ROOT / name)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = {"cwd": folder, "env": os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}, "text": True}
    printed = ""
    for language, text in blocks(ROOT / "docs" / "how-to" / page):
        if language == "diff":
            (file,) = folder.glob("mine/*.py")
            old, new = ("".join(line[1:] for line in text.splitlines(True) if line[0] != sign) for sign in "+-")
            assert file.read_text().count(old) == 1, f"{page} is stale: {file.name} does not have\n{old}"
            file.write_text(file.read_text().replace(old, new))
            continue
        for line in text.splitlines() if language == "bash" else []:
            if line.startswith("python -m ") and "envs.check" not in line:  # those that import torch
                printed += python_m(*shlex.split(line)[2:], cwd=folder)
            else:
                printed += subprocess.check_output(["bash", "-c", line], **shell)
    return printed


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_new_method(tmp_path):
    printed, run = follow("new-method.md", tmp_path), tmp_path / "runs" / "skilled"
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
    printed = follow("own-environment.md", tmp_path)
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
