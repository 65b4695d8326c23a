"""The GPU's path, without a GPU: see fake_gpu.py. The cases are in fake_gpu_job.py, and one process runs them all."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.vllm  # its environment has a CUDA build of torch

# By case: metrics that show that its method's own terms have run.
METHODS = {
    "gats": ["teacher_weight"],
    "ovcsd": ["sites"],
    "pi_selection": [],
    "opd_evolver with LoRA": [],
    "opd with several teachers": [],
    "opsd": ["with_context"],
    "grpo with experts": [],
    "sft in rows": ["expert_success"],
    "gated": ["kept_share"],
}


@pytest.fixture(scope="module")
def cases():
    """`support.launch` would import torch into this process too."""
    job = Path(__file__).with_name("fake_gpu_job.py")
    variables = os.environ | {"PYTHONPATH": str(job.parent.parent)}
    output = subprocess.check_output([sys.executable, job], env=variables, text=True, timeout=900)
    lines = [json.loads(line) for line in output.splitlines() if line.startswith('{"case"')]
    return {line["case"]: line for line in lines}


def result_of(case):
    assert "error" not in case, case["error"]
    return case["result"]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_takes_a_step_on_cuda(cases, name):
    line = result_of(cases[name])
    for metric in ["optimizer_steps", "perf/trained_tokens_per_second", *METHODS[name]]:
        assert line[metric] > 0, metric


def test_transformers_samples_on_cuda(cases):
    assert result_of(cases["sampled with transformers"])["reply_length"] == 2


@pytest.mark.parametrize(("name", "device"), [("error in forward", "cuda:0"), ("error in backward", "gpu:0")])
def test_a_tensor_that_is_left_on_the_host_is_caught(cases, name, device):
    assert f"two devices, {device} and cpu" in cases[name]["error"]


def test_a_rehearsal_shows_the_drivers_memory_beside_the_plans(cases):
    report = result_of(cases["rehearsal"])
    found = json.loads(report.splitlines()[-1])
    assert (found["train_gib"], found["rollout_gib"]) == (79 - 70, 79 - 30)  # the fake driver's, asleep and awake
    assert f"9.0  on a GPU while training (planned: {found['planned_train_gib']:.1f})" in report


@pytest.mark.parametrize("name", ["7B", "long", "LoRA", "experts"])
def test_the_plan_counts_the_tensors_of_a_run(cases, name):
    found = result_of(cases[name])
    assert found["planned_peak"] == pytest.approx(found["peak"], rel=0.15)
    assert found["planned_held"] == pytest.approx(found["held"], rel=0.02)
