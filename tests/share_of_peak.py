"""An estimate of the share of an H100's peak at which gats.py trains Qwen2.5-7B on 8 GPUs. It is no test.

One rank's part of one optimiser step, on real ALFWorld prompts, runs on fake tensors. Its FLOPs, bytes and kernels are
counted, and divided by assumed speeds. It needs what fake_gpu.py and bench/packing.py need.
"""

import tempfile
from collections import Counter
from unittest.mock import patch

import fake_gpu
import shapes
import torch
from fake_gpu_job import without_weights
from support import make_tokenizer
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gats
from bench import packing
from common import models, ranks
from common.episodes import Episode, turns_of
from common.packing import split_minibatches
from common.policy import Student
from common.run import budget
from tools.plan import PEAK_FLOPS
from tools.rehearse import needed_flops

# Assumed, for each second. Collectives count only where they cannot overlap: those of the embedding and the head.
SPEEDS = {"matmul FLOPs": 650e12, "attention FLOPs": 300e12, "other bytes": 2.6e12, "kernels": 2e5, "sent bytes": 350e9}


class Counts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.__name__
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]
        is_free = func.is_view or func.namespace in ("prim", "c10d") or "empty" in name or "view" in name
        if is_free or not tensors:
            return result
        self.counts["kernels"] += 1
        if name.split(".")[0] in ("mm", "addmm", "addmm_"):
            left, right = [tensor for tensor in args if isinstance(tensor, torch.Tensor)][-2:]
            self.counts["matmul FLOPs"] += 2 * left.numel() * right.shape[1]
        elif "attention" in name:  # causal, with the queries last. The backward pass has five products for two
            query, key = args[1:3] if "backward" in name else args[:2]  # (1, heads, tokens, head width)
            keys = key.shape[2] - query.shape[2] / 2 if "flash" in name else key.shape[2]
            self.counts["attention FLOPs"] += (10 if "backward" in name else 4) * query.numel() * keys
        else:  # all that it reads and writes
            if "all_gather_copy_in" in name:  # it fills only this rank's part of its buffer
                tensors = [*args[0], *args[0]]
            local = [tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in tensors]
            self.counts["other bytes"] += sum(min(part.nbytes, part.untyped_storage().nbytes()) for part in local)
        return result


def main(folder):
    turns = turns_of(split_minibatches(packing.one_update(2, seed=0), 256)[0])
    own = Episode("", turns=turns[: len(turns) // ranks.SIZE])
    shapes.config("Qwen/Qwen2.5-7B-Instruct").save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    cfg = gats.Config(folder, precision="bf16", micro_batch_tokens=32768)  # as the plan chooses
    with fake_gpu.device("gpu"), patch.multiple(models, load_model=without_weights, vocabulary_size=lambda *_: 151665):
        student = Student(cfg)
        with Counts() as counted:
            for minibatch in student.minibatches([own]):
                for batch in minibatch:
                    student.backward(batch.episode_mean(student.new_and_old_logprobs(batch)[0]))
                    print(f"A micro-batch of {batch.inputs['input_ids'].numel()} tokens.")
                student.step()
    counts = counted.counts + Counter({"sent bytes": (2 + 4) * budget.shape_of(folder).root})
    seconds = {name: counts[name] / speed for name, speed in SPEEDS.items()}
    for name in SPEEDS:
        print(f"{counts[name]:10.3g} {name}: {seconds[name]:.2f} s")
    needed = needed_flops(cfg, own.turns)
    print(f"{needed:10.3g} FLOPs are needed: {needed / sum(seconds.values()) / PEAK_FLOPS:.1%} of the peak.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
