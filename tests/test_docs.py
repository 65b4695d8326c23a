"""What the docs say stays true."""

import re
import shlex

import pytest
from support import ROOT

import gats
import opd_evolver
import ovcsd
import pi_selection
from baselines import grpo, mem_evolve, reasoning_bank, sdar, sft, skill0
from bench import memory_budget
from common.settings import parse

SCRIPTS = {"gats.py": gats, "-m gats": gats, "-m baselines.grpo": grpo, "-m baselines.sft": sft}
SCRIPTS |= {"ovcsd.py": ovcsd, "-m baselines.sdar": sdar, "pi_selection.py": pi_selection}
SCRIPTS |= {"opd_evolver.py": opd_evolver, "-m baselines.skill0": skill0}
SCRIPTS |= {"-m baselines.reasoning_bank": reasoning_bank, "-m baselines.mem_evolve": mem_evolve}


@pytest.mark.parametrize(("size", "billions"), [("1.5B", 1.54), ("7B", 7.61), ("14B", 14.77)])
def test_the_budget_uses_qwens_real_sizes(size, billions):
    assert memory_budget._model(size).num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize("size", ["7B", "14B"])
def test_the_defaults_fit_eight_80_gb_cards(size):
    items, cached_tokens = memory_budget._budget(size, cfg := gats.Config())
    assert max(items.values()) < memory_budget._GPU_BYTES
    assert cached_tokens > cfg.max_context * cfg.tasks_per_update * cfg.group_size / 8  # a rank's episodes, all at once


def test_the_docs_show_the_present_budget():
    assert memory_budget._table() in (ROOT / "docs" / "gpus.md").read_text()


def test_every_training_command_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    pages = [ROOT / "README.md", *ROOT.glob("*.py"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("baselines/*.py")]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", "")
    commands = re.findall(rf"^ *(?:python|torchrun --nproc_per_node \d) ({'|'.join(SCRIPTS)})(.*)$", text, re.MULTILINE)
    assert len(commands) > 10
    for script, arguments in commands:
        parse(SCRIPTS[script].Config, SCRIPTS[script].LAPTOP, shlex.split(arguments, comments=True))
