"""Stand-ins, in plain torch, for the CPU kernels that vLLM's official wheel leaves out.

With this folder on PYTHONPATH, Python loads them at start-up. The scheduler, the prefix cache, the model code, the
weight loaders and the logit processing stay vLLM's own.
"""

import itertools
import os
import sys

sys.modules["triton"] = None  # where it is installed, vLLM takes its GPU kernels even on a CPU
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # or vLLM spends most of a minute compiling one small function

import torch  # noqa: E402


def map_slots(query_starts, positions, block_table, slots, block_size):
    for request, (start, end) in enumerate(itertools.pairwise(query_starts.tolist())):
        own = positions[start:end]
        slots[start:end] = block_table[request, own // block_size] * block_size + own % block_size


def store(key, value, key_cache, value_cache, slots, *_):
    block_size = key_cache.shape[2]  # a cache is (blocks, heads, block size, head width)
    for cache, states in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = states[: len(slots)]


def attend(query, key_cache, value_cache, output, query_starts, lengths, scale, causal, alibi, window, table, cap, *_):
    assert causal and alibi is None and window == -1 and not cap, "only full causal attention has a stand-in"
    block_size, repeats = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, (start, end) in enumerate(itertools.pairwise(query_starts.tolist())):
        seen = torch.arange(int(lengths[request]))
        where = table[request, seen // block_size], slice(None), seen % block_size
        key, value = (cache[where].repeat_interleave(repeats, 1) for cache in (key_cache, value_cache))
        scores = torch.einsum("qhd,khd->hqk", query[start:end], key) * scale
        scores = scores.masked_fill(seen > seen[start - end :, None], -torch.inf)
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def mix_experts(output, states, gate_up, down, gate_up_bias, down_bias, shares, chosen, unweighted, activation, *_):
    assert activation == "silu" and gate_up_bias is None and not unweighted, "only plain SwiGLU experts have a stand-in"
    gate, up = torch.einsum("td,tkid->tki", states, gate_up[chosen]).chunk(2, -1)
    output[:] = torch.einsum("tki,tkdi->td", shares[..., None] * torch.nn.functional.silu(gate) * up, down[chosen])


def draw(logits, seeds):
    waits = [
        torch.empty(logits.shape[1]).exponential_(generator=torch.Generator().manual_seed(s)) for s in seeds.tolist()
    ]
    return (logits - torch.stack(waits).log()).argmax(-1)


for name, kernel in {
    "compute_slot_mapping_kernel_impl": map_slots,
    "cpu_attn_reshape_and_cache": store,
    "cpu_attention_with_kv_cache": attend,
    "cpu_fused_moe": mix_experts,
    "prepack_moe_weight": lambda weight, packed, _: packed.copy_(weight),
    "fused_gumbel_argmax": draw,
    "greedy_argmax": lambda logits: logits.argmax(-1),
    "get_scheduler_metadata": lambda *_: None,
    "init_cpu_memory_env": lambda *_: None,
}.items():
    setattr(torch.ops._C, name, kernel)
