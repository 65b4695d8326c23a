"""The cases of test_fake_gpu.py, in a process of their own. It prints each one's result as a line of JSON.

Given names of `PEAKS`, as in `7B 14B long --layers 0`, it runs only those. With 0, the models have all their layers.
"""

import argparse
import gc
import json
import os
import tempfile
import traceback
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import fake_gpu
import shapes
import torch
from roles import EVOLVES, meaningful_replies
from support import CHATML, HINTS, PARITY, RESCUES, SMALL, make_model, make_tokenizer
from transformers import AutoModelForCausalLM

from common import logits, models, placement, ranks
from common.packing import Batch
from common.policy import Student
from common.run import Run, _logs, _machine, budget, export, files
from tools import rehearse

SHORT = {"updates": 1, "minibatch_turns": 1000, "precision": "auto", "engine": "auto"}
AS_ON_CUDA = {"precision": "bf16", "engine": "vllm"}  # what `auto` means there
TAUGHT = {"teacher": "dense", "teacher_score": 1.0}
METHODS = {  # by case: the script, and its settings
    "gats": ("gats", SMALL | TAUGHT),
    "ovcsd": ("ovcsd", RESCUES),
    "pi_selection": ("pi_selection", HINTS | {"train_tasks": 2, "score_tasks": 1, "grpo_weight": 0.5}),
    "opd_evolver with LoRA": ("opd_evolver", EVOLVES | {"lora_rank": 4, "stream_tasks": 12, "tasks_per_update": 1}),
    "opd with several teachers": ("baselines.opd", SMALL | {"teacher": "dense", "teachers": {"odd": "other"}}),
    "opsd": ("baselines.opsd", SMALL | {"teacher_weights": "ema", "kl": "jsd", "top_k": 4}),
    "grpo with experts": ("baselines.grpo", SMALL | {"student": "experts"}),
    "sft in rows": ("baselines.sft", SMALL | {"packing": "rows", "score_tasks": 1}),
    "gated": ("baselines.gated", SMALL | TAUGHT),
}

# One rank's part of a minibatch: two full micro-batches, since the second meets the first one's gradients.
FOUR_ROWS = {"group_size": 4, "micro_batch_tokens": 8192}
LONG_REPLIES = {"group_size": 2, "micro_batch_tokens": 8192, "max_new_tokens": 16384, "max_context": 16584}
PEAKS = {  # by case: the script, the student, any teacher, and its settings
    "7B": ("gats", "Qwen2.5-7B-Instruct", "Qwen2.5-1.5B-Instruct", FOUR_ROWS),
    "14B": ("gats", "Qwen2.5-14B-Instruct", "Qwen2.5-1.5B-Instruct", FOUR_ROWS),
    "long": ("baselines.opd", "Qwen2.5-7B-Instruct", "Qwen2.5-32B-Instruct", LONG_REPLIES),
    "LoRA": ("baselines.grpo", "Qwen3-8B", None, FOUR_ROWS | {"lora_rank": 32}),
    "experts": ("baselines.grpo", "Qwen3-30B-A3B-Instruct-2507", None, FOUR_ROWS | {"tensor_parallel": 4}),
    "gated 7B": ("baselines.gated", "Qwen2.5-7B-Instruct", "Qwen2.5-1.5B-Instruct", FOUR_ROWS),
}


def moved_far(student, episodes, direction, distance, score=Student.score_moved):
    """All scores read as 0, so baselines/gated.py would try ever longer moves."""
    return {turn: logprobs + 1e7 * distance for turn, logprobs in score(student, episodes, direction, distance).items()}


def trained(case, kind="cuda", **changes):
    """The line of metrics of one update."""
    name, settings = METHODS[case]
    script = import_module(name)
    settings = {"student": "dense"} | settings | SHORT | changes | {"out": tempfile.mkdtemp(dir=".")}
    with fake_gpu.device(kind), meaningful_replies():
        script.train(script.Config(**settings))
    return files.read_lines(Path(settings["out"], "metrics.jsonl"))[0]


def sampled_with_transformers():
    without_vllm = SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: None))
    with patch.object(_machine, "importlib", without_vllm):
        return trained("grpo with experts", student="dense", max_turns=2, max_new_tokens=2)


def rehearsed():
    script = import_module("baselines.grpo")
    with fake_gpu.device("cuda"):
        found = rehearse.rehearse(script.train, script.Config(**SMALL | SHORT, student="dense", max_turns=1))
    return rehearse.report(found, 989)


def with_error_in_forward():
    with patch.object(Batch, "per_token", lambda batch, values: torch.zeros(len(batch.targets))):
        return trained("grpo with experts")


def with_error_in_backward():
    with patch.object(logits, "_add_product", lambda total, left, right: total.add_(torch.zeros(total.shape))):
        return trained("sft in rows", "gpu", **AS_ON_CUDA)


def without_weights(name):
    """A model on the host whose weights take no memory."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(models.load_config(name), dtype=torch.bfloat16)
    model._apply(lambda tensor: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)).tie_weights()
    return model.eval().requires_grad_(False)


def peak(case, layers):
    """Bytes of tensors, measured and planned: at the peak of training, and held between updates."""
    name, student, teacher, settings = PEAKS[case]
    for model in filter(None, [student, teacher]):
        shapes.config(f"Qwen/{model}", **{"num_hidden_layers": layers} if layers else {}).save_pretrained(model)
        make_tokenizer().save_pretrained(model)
    script = import_module(name)
    settings = settings | SHORT | {"env": PARITY, "max_turns": 1, "tasks_per_update": 1, "history": 0}
    settings |= {"student": os.path.abspath(student)} | AS_ON_CUDA
    cfg = script.Config(**settings | ({"teacher": os.path.abspath(teacher)} if teacher else {}))
    found = {}

    def sleep(sampler):
        found.update(peak=device.peak, held=device.held())  # the last is after the update
        device.peak = 0

    def submit(sampler, slot, prompt, temperature, seed, submit=fake_gpu.Sampler.submit):
        prompt[0] = seed % 256  # rows that share nothing
        return submit(sampler, slot, prompt, temperature, seed)

    with (
        fake_gpu.device("gpu") as device,
        patch.multiple(fake_gpu.Sampler, sleep=sleep, submit=submit),
        patch.multiple(models, load_model=without_weights, vocabulary_size=lambda *_: 151665),  # Qwen's
        patch.object(export, "save_model", lambda student, cfg, path: path.mkdir()),
        patch.object(export, "save_adapter", lambda student, base, path: path.mkdir()),
        patch.object(_machine, "check_disk"),
        patch.object(placement, "check_logprobs"),  # it only takes time here
        patch.object(placement, "REPLICATE_UP_TO", 2e9),  # so that a 32B teacher is sharded with few layers too
    ):
        rehearse.rehearse(script.train, cfg)
        plan = budget.estimate(cfg, budget.Machine(ranks.SIZE, 79 * budget.GIB))
    return found | {"planned_peak": plan.training_tensors, "planned_held": plan.held_tensors}


def show(case, work, *arguments):
    try:
        with redirect_stdout(StringIO()):
            result = {"result": work(*arguments)}
    except Exception:
        result = {"error": traceback.format_exc()}
    print(json.dumps({"case": case} | result), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peaks", nargs="*")
    parser.add_argument("--layers", type=int, default=2)
    given = parser.parse_args()
    gc.freeze()  # or every collection would go through all that is imported
    _logs.Logs.draw = Run.show = lambda *_, **__: None  # these take much of a short run's time
    Student.score_moved = moved_far
    if not given.peaks:
        make_model("dense", num_hidden_layers=1)
        make_model("other", num_hidden_layers=1, tokenizer=make_tokenizer("Read on.\n" + CHATML))
        experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        make_model("experts", "qwen3_moe", num_hidden_layers=1, **experts)
        for case in METHODS:
            show(case, trained, case)
        show("sampled with transformers", sampled_with_transformers)
        show("rehearsal", rehearsed)
        show("error in forward", with_error_in_forward)
        show("error in backward", with_error_in_backward)
    for case in given.peaks or ["7B", "long", "LoRA", "experts"]:  # with few layers, the others are much as 7B
        show(case, peak, case, given.layers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
