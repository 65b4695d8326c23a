"""The real vLLM engine. `-m vllm` runs it on the CPU with stand-in kernels, and `-m gpu` runs the same on GPUs."""

import importlib.util
import json
import os
import shutil
from functools import cache
from pathlib import Path

import pytest
from support import ROOT, VOCABULARY, flags, launch, lines, make_model

ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/vllm_cpu")])}
ON_GPU = {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"]}


@cache
def gpu_count():
    if not shutil.which("nvidia-smi"):
        return 0
    return int(launch(["-c", "import torch; print(torch.cuda.device_count())"], env=ON_GPU).split()[0])


def check_a_run(settings, tmp_path, ranks, env, tolerance):
    """Steps are large and all prompts share a long beginning, so stale weights or prefixes would open a wide gap."""
    if settings["engine"] == "vllm" and not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM: see docs/testing.md")
    student = Path(make_model(tmp_path / "student", tie_word_embeddings=ranks == 2))
    (student / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "top_k": 1, "repetition_penalty": 2.0})
    )
    settings |= {"student": student, "updates": 3, "lr": 5e-3, "temperature": 0.6, "eval_every": 1, "eval_tasks": 3}
    output = launch([ROOT / "tests/vllm_job.py", *flags(**settings)], ranks, env=env)
    assert "Traceback" not in output and "CUDA Error" not in output

    metrics = lines(Path(settings["out"], "metrics.jsonl"))
    assert len(metrics) == 3 and all(
        line["gradient_norm"] > 0 and 0 < line["logprob_gap"] < tolerance for line in metrics
    )
    first, again, other = json.loads(Path(settings["out"], "samples.json").read_text())
    assert len({str(episode) for episode in first}) == 8 and first != other
    assert first == again or settings["precision"] == "bf16"
    assert max(token for episode in first + other for reply in episode for token in reply) < VOCABULARY


@pytest.mark.vllm
@pytest.mark.parametrize(("ranks", "lora_rank"), [(0, 0), (1, 4), (2, 0), (2, 4)])
def test_vllm_on_the_cpu_plays_the_trainers_policy(settings, tmp_path, ranks, lora_rank):
    check_a_run(settings | {"engine": "vllm", "lora_rank": lora_rank}, tmp_path, ranks, ON_CPU, 1e-3)


@pytest.mark.vllm
def test_vllm_loads_the_shipped_model(tmp_path):
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM: see docs/testing.md")
    short = {
        "engine": "vllm",
        "updates": 2,
        "tasks_per_update": 1,
        "eval_tasks": 0,
        "max_context": 256,
        "out": tmp_path,
    }
    launch(["-m", "baselines.grpo", *flags(**short)], env=ON_CPU)
    assert all(line["logprob_gap"] < 1e-3 and line["valid_actions"] > 0.5 for line in lines(tmp_path / "metrics.jsonl"))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["vllm", "transformers"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
@pytest.mark.parametrize(("ranks", "lora_rank"), [(0, 0), (1, 4), (2, 0), (2, 4)])
def test_a_gpu_plays_the_trainers_policy(settings, tmp_path, ranks, lora_rank, precision, tolerance, engine):
    if gpu_count() < max(ranks, 1):
        pytest.skip(f"needs {max(ranks, 1)} CUDA devices")
    changes = {"engine": engine, "lora_rank": lora_rank, "precision": precision, "vllm_memory": 0.2}
    check_a_run(settings | changes, tmp_path, ranks, ON_GPU, tolerance)
