"""The real vLLM engine. `-m vllm` runs it on the CPU with stand-in kernels, and `-m gpu` runs the same on GPUs."""

import importlib.util
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import requires, version
from pathlib import Path
from unittest.mock import Mock
from urllib.request import urlopen

import pytest
import torch
from forks import free_port, wait_until
from support import ROOT, SMALL, VOCABULARY, flags, launch, lines, make_model, plain_model
from transformers import Qwen3MoeConfig, ViTConfig

import gats
from baselines import grpo, opd
from common.settings import Settings
from common.vllm_sampler import _CPU_OPTIONS, VllmSampler, _worth_showing, check_tensor_parallel, tensor_parallel_sizes
from envs import UsageError

ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/vllm_cpu")])}
ON_CPU["VLLM_LOGGING_LEVEL"] = "WARNING"  # the job imports vLLM before the sampler does
ON_GPU = {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"]}
EXPERTS = {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@cache
def gpu_count():
    if not shutil.which("nvidia-smi"):
        return 0
    return int(launch(["-c", "import torch; print(torch.cuda.device_count())"], env=ON_GPU).split()[0])


def need_vllm():
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM: see CONTRIBUTING.md")


def a_run(folder, teacher, model=None, **changes):
    """Steps are large and all prompts share a long beginning, so stale weights or prefixes would open a wide gap."""
    student = make_model(folder / "student", **model or {})
    sampling = {"do_sample": True, "top_k": 1, "repetition_penalty": 2.0}
    Path(student, "generation_config.json").write_text(json.dumps(sampling))
    settings = SMALL | {"student": student, "teacher": teacher, "teacher_score": 1.0, "out": folder / "run"}
    return settings | {"engine": "vllm", "updates": 3, "lr": 5e-3, "eval_every": 1, "eval_tasks": 3} | changes


def launch_runs(runs, ranks, env, *more, status=0):
    if runs[0]["engine"] == "vllm":
        need_vllm()
    arguments = json.dumps([flags(**settings) for settings in runs])
    return launch([ROOT / "tests/vllm_job.py", arguments, *more], ranks, env=env, status=status)


def check_run(settings, output, tolerance=1e-3):
    assert "Traceback" not in output and "CUDA Error" not in output
    metrics = lines(settings["out"] / "metrics.jsonl")
    assert len(metrics) >= 3
    assert all(line["gradient_norm"] > 0 and 0 < line["logprob_gap"] < tolerance for line in metrics)
    first, again, other, _ = json.loads((settings["out"] / "samples.json").read_text())
    assert len({str(episode) for episode in first}) == 8 and first != other
    assert first == again or settings["precision"] == "bf16"
    assert max(token for episode in first + other for reply in episode for token in reply) < VOCABULARY


@pytest.fixture(scope="module")
def folder(teacher, tmp_path_factory):
    """What one process without torchrun leaves, after a checked run and an engine for each other model."""
    folder = tmp_path_factory.mktemp("vllm")
    settings = a_run(folder, teacher)
    output = launch_runs([settings], 0, ON_CPU | {"VLLM_LOGGING_LEVEL": "ERROR"}, folder)
    check_run(settings, output)
    return folder


@pytest.fixture(scope="module")
def two_ranks(teacher, tmp_path_factory):
    """The settings of three runs by name, and what the ranks printed. A signal to one rank stops the last run."""
    experts = {"model": EXPERTS, "env": ROOT / "tests/jittery.py", "parallel_episodes": 3}
    changes = {
        "an engine each": experts,
        "one engine": experts | {"tensor_parallel": 2},
        "stopped": {"model": {"tie_word_embeddings": True}, "tensor_parallel": 2, "lora_rank": 3, "updates": 5},
    }
    runs = {name: a_run(tmp_path_factory.mktemp("two"), teacher, **changes[name]) for name in changes}
    output = launch_runs(list(runs.values()), 2, ON_CPU, status=1)
    return runs, output.partition("Stopped.")[0]  # torchrun then reports the status with a traceback


@pytest.mark.vllm
def test_torch_is_the_one_that_vllm_pins():
    need_vllm()
    for package in ("torch", "torchvision"):
        assert f"{package}=={version(package).partition('+')[0]}" in requires("vllm"), "see tests/vllm_cpu/install.sh"


@pytest.mark.vllm
def test_one_rank_under_torchrun_plays_the_trainers_policy(teacher, tmp_path):
    settings = a_run(tmp_path, teacher, lora_rank=3)
    check_run(settings, launch_runs([settings], 1, ON_CPU))


@pytest.mark.vllm
@pytest.mark.parametrize("name", ["an engine each", "one engine", "stopped"])
def test_two_ranks_play_the_trainers_policy(two_ranks, name):
    runs, output = two_ranks
    check_run(runs[name], output)


@pytest.mark.vllm
@pytest.mark.parametrize("file", ["samples.json", "episodes.jsonl", "evaluations.jsonl"])
def test_sharing_an_engine_changes_no_sample_whatever_the_environments_pace(two_ranks, file):
    runs, _ = two_ranks
    apart, shared = ((runs[name]["out"] / file).read_text() for name in ("an engine each", "one engine"))
    assert apart == shared != ""


@pytest.mark.vllm
def test_a_signal_to_one_rank_of_an_engine_stops_both_with_a_checkpoint(two_ranks):
    runs, _ = two_ranks
    assert json.loads((runs["stopped"]["out"] / "checkpoint/state.json").read_text())["update"] == 4


@pytest.mark.parametrize(
    ("changes", "ranks_a_node", "sizes"),
    [
        ({}, 8, [1, 2, 4, 8]),  # Qwen3-30B-A3B, whose 4 key heads are repeated on 8 ranks
        ({}, 6, [1, 2]),
        ({"num_attention_heads": 28}, 8, [1, 2, 4]),
        ({"num_attention_heads": 24, "num_key_value_heads": 6}, 24, [1, 2]),
        ({"moe_intermediate_size": 770}, 8, [1, 2]),
    ],
)
def test_an_engine_is_shared_only_as_its_model_divides(changes, ranks_a_node, sizes):
    config = Qwen3MoeConfig(**{"num_attention_heads": 32, "num_key_value_heads": 4} | changes)
    assert tensor_parallel_sizes(config, ranks_a_node) == sizes
    check_tensor_parallel(Settings(engine="vllm", tensor_parallel=sizes[-1]), config, ranks_a_node)
    with pytest.raises(UsageError, match=f"--tensor_parallel {2 * sizes[-1]} .* Use 1 or 2"):
        check_tensor_parallel(Settings(engine="vllm", tensor_parallel=2 * sizes[-1]), config, ranks_a_node)
    with pytest.raises(UsageError, match="--tensor_parallel 2 needs vLLM"):
        check_tensor_parallel(Settings(engine="transformers", tensor_parallel=2), config, ranks_a_node)


def test_a_bad_size_is_refused_before_a_teacher_trains_and_a_good_one_is_not_passed_on(settings, tmp_path, monkeypatch):
    start = Mock(side_effect=InterruptedError)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("common.run.stage.subprocess.Popen", start)
    monkeypatch.setattr("common.run._machine.require_packages", Mock())
    cfg = gats.Config(**settings | {"teacher_score": None, "engine": "vllm", "tensor_parallel": 2})
    with pytest.raises(UsageError, match=r"--tensor_parallel 2 .* ranks of a node \(1\)"):
        gats.train(cfg)
    monkeypatch.setattr("common.ranks.LOCAL_SIZE", 2)
    with pytest.raises(InterruptedError):
        gats.train(cfg)
    assert json.loads(start.call_args.args[0][-1])["tensor_parallel"] == 1


@pytest.mark.vllm
def test_vllm_holds_all_of_a_young_adapter_in_bf16(folder):
    assert json.loads((folder / "young.json").read_text()) == pytest.approx(1, abs=0.05)


@pytest.mark.vllm
def test_vllm_loads_the_shipped_model(folder):
    metrics = lines(folder / "shipped/metrics.jsonl")
    assert len(metrics) == 2 and all(line["logprob_gap"] < 1e-3 and line["valid_actions"] > 0.5 for line in metrics)


@pytest.mark.vllm
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_moe", "mixtral", "quantised"])
def test_every_weight_reaches_vllm_or_the_student_is_refused_at_any_log_level(folder, kind):
    seen = json.loads((folder / f"{kind}.json").read_text())
    assert seen["gap"] < 1e-4
    assert "layers.1.input_layernorm.weight" in seen["refusal"] and "--engine transformers" in seen["refusal"]


@pytest.mark.vllm
def test_only_harmless_warnings_are_hidden(two_ranks):
    _, output = two_ranks
    assert "Failed to load" not in output  # of rotary tables, and of a tied head
    for layer, shown in [("Llama3RotaryEmbedding", False), ("VocabParallelEmbedding", True)]:
        assert _worth_showing(logging.makeLogRecord({"msg": "%s: Failed to load weights", "args": (layer,)})) == shown


def test_a_model_of_another_kind_is_refused_by_name(tmp_path):
    ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="is not a causal language model"):
        VllmSampler(Settings(student=str(tmp_path)), VOCABULARY, [])


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["vllm", "transformers"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
@pytest.mark.parametrize(("ranks", "lora_rank"), [(0, 0), (1, 4), (2, 0), (2, 4)])
def test_a_gpu_plays_the_trainers_policy(teacher, tmp_path, ranks, lora_rank, precision, tolerance, engine):
    if gpu_count() < max(ranks, 1):
        pytest.skip(f"needs {max(ranks, 1)} CUDA devices")
    changes = {"engine": engine, "lora_rank": lora_rank, "precision": precision, "vllm_memory": 0.2}
    settings = a_run(tmp_path, teacher, {"tie_word_embeddings": ranks == 2}, **changes)
    check_run(settings, launch_runs([settings], ranks, ON_GPU), tolerance)


@pytest.mark.gpu
def test_two_gpus_share_an_engine_with_experts(teacher, tmp_path):
    if gpu_count() < 2:
        pytest.skip("needs 2 CUDA devices")
    changes = {"env": ROOT / "tests/jittery.py", "tensor_parallel": 2, "precision": "bf16", "vllm_memory": 0.2}
    settings = a_run(tmp_path, teacher, EXPERTS, **changes)
    check_run(settings, launch_runs([settings], 2, ON_GPU), 0.1)


SERVE = """
import sys
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from common.vllm_sampler import _CPU_OPTIONS

llm = LLM(sys.argv[1], enable_lora=True, dtype="bfloat16", max_model_len=64, max_num_seqs=1, **_CPU_OPTIONS)
greedy = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
(output,) = llm.generate({"prompt_token_ids": [*range(20)]}, greedy, lora_request=LoRARequest("a", 1, sys.argv[2]))
print("LOGPROBS", [output.prompt_logprobs[i][i].logprob for i in range(1, 20)])
"""


@pytest.mark.vllm
def test_vllm_serves_a_runs_adapter(student, tmp_path):
    need_vllm()
    grpo.train(grpo.Config(**SMALL | {"lr": 3e-2}, student=student, lora_rank=8, out=str(tmp_path)))
    printed = launch(["-c", SERVE, student, tmp_path / "adapter"], env=ON_CPU | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    served = torch.tensor(json.loads(printed.partition("LOGPROBS")[2].splitlines()[0]))
    ids = torch.arange(20)
    base, tuned = (
        plain_model(name)(ids[None]).logits[0].log_softmax(1)[ids[:-1], ids[1:]]
        for name in (student, tmp_path / "model")
    )
    assert (served - tuned).abs().mean() < 0.1 * (base - tuned).abs().mean()


API_SERVER = """
from vllm import envs
from vllm.entrypoints.launchers.api_server.entry import main

envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"  # a spawned engine would import everything again
main()
"""


@contextmanager
def vllm_server(model, log):
    port = free_port()
    command = [sys.executable, "-c", API_SERVER, "--host=127.0.0.1", f"--port={port}"]
    command += [f"--model={model}", "--dtype=float32", "--max-model-len=600", "--distributed-executor-backend=uni"]
    command += ["--enforce-eager", *flags(**{k: v for k, v in _CPU_OPTIONS.items() if k != "enforce_eager"})]
    environment = os.environ | ON_CPU | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)

    def is_up():
        assert server.poll() is None, log.read_text()[-6000:]
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True

    try:
        wait_until(is_up)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # its engine too
        server.wait()


@pytest.mark.vllm
def test_a_teacher_on_a_vllm_server_gives_the_loss_of_a_loaded_one(student, tmp_path):
    """All prompts share several blocks, so scores from the prefix cache would show."""
    need_vllm()
    teacher = make_model(tmp_path / "teacher", seed=1, vocab_size=VOCABULARY)
    settings = SMALL | {"student": student, "teacher": teacher, "temperature": 1.0, "group_size": 2}
    with vllm_server(teacher, tmp_path / "log") as url:
        for kl, top_k in [("sampled", None), ("reverse", 20), ("forward", 5)]:
            for name, given in [("served", url), ("loaded", None)]:
                opd.train(opd.Config(**settings, kl=kl, top_k=top_k, teacher_url=given, out=f"{tmp_path}/{kl}-{name}"))
            served, loaded = (lines(tmp_path / f"{kl}-{name}" / "metrics.jsonl") for name in ("served", "loaded"))
            for name in ("loss", "gradient_norm"):
                assert [line[name] for line in served] == pytest.approx([line[name] for line in loaded], rel=1e-3)
        with pytest.raises(UsageError, match="--top_k may not exceed its --max-logprobs"):
            opd.train(opd.Config(**settings, top_k=21, teacher_url=url, out=f"{tmp_path}/refused"))
