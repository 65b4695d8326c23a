"""`python -m bench.memory_budget`: what gats.py needs on each of 8 x 80 GB GPUs, computed and not measured.

Parameters are counted on the real architectures, built without storage. Everything else follows the defaults.
"""

import torch
from transformers import AutoModelForCausalLM

from bench import synthetic
from common.logits import CHUNK_LOGITS
from gats import Config

_GIB = 2**30
_GPUS, _GPU_BYTES = 8, 79 * _GIB  # what an 80 GB card offers
_RUNTIME = 5 * _GIB  # assumed: the CUDA context, NCCL's buffers, vLLM's graphs and fragmentation
_VLLM_WORKSPACE = 3 * _GIB  # assumed: the engine's activations, inside its share


def _model(size: str) -> AutoModelForCausalLM:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(synthetic.qwen_config(size))


def _budget(size: str, cfg: Config) -> tuple[dict[str, float], float]:
    """Bytes on one GPU by item, and the tokens that vLLM can cache."""
    model = _model(size)
    width, inner, layers, heads, kv_heads = synthetic.SHAPES[size]
    total, head = model.num_parameters(), model.lm_head.weight.numel()
    layer = sum(weight.numel() for weight in model.model.layers[0].parameters())
    tokens, kv_width = max(cfg.micro_batch_tokens, cfg.max_context), 2 * kv_heads * width // heads

    always = {
        "fp32 weights and AdamW moments, sharded": 12 * total / _GPUS,
        "1.5B teacher, bf16, replicated": 2 * _model("1.5B").num_parameters(),
        "runtime (assumed)": _RUNTIME,
    }
    training = {
        "fp32 gradients, sharded": 4 * total / _GPUS,
        # Each has a bf16 copy, a bf16 gradient, a passing second one of either, and an fp32 buffer for the reduction.
        "embedding, head and two layers, gathered": (2 + 2 + 2 + 4) * (2 * head + 2 * layer),
        "checkpointed layer inputs": 2 * tokens * width * layers,
        # With gradients. A tree gathers each token's keys once for every row that sees it: allow 16.
        "one layer's activations": 2 * 2 * tokens * (12 * width + 4 * inner + 16 * kv_width),
        "one chunk of logits, with temporaries": 6 * 4 * CHUNK_LOGITS["cuda"],
    }
    rollouts = {"vLLM's share": cfg.vllm_memory * _GPU_BYTES, "the largest tensor in transit, twice": 2 * 2 * head}
    items = always | training | {"**peak while training**": sum((always | training).values())}
    items |= rollouts | {"**peak while rolling out**": sum((always | rollouts).values())}
    return items, (rollouts["vLLM's share"] - 2 * total - _VLLM_WORKSPACE) / (2 * kv_width * layers)


def _table() -> str:
    (small, small_cache), (large, large_cache) = (_budget(size, Config()) for size in ("7B", "14B"))
    rows = [f"| {item} | {small[item] / _GIB:.1f} | {large[item] / _GIB:.1f} |" for item in small]
    cache = f"| thousands of tokens in vLLM's cache | {small_cache / 1000:.0f} | {large_cache / 1000:.0f} |"
    return "\n".join([f"| GiB on each GPU, of {_GPU_BYTES // _GIB} | 7B | 14B |", "|---|--:|--:|", *rows, cache])


if __name__ == "__main__":
    print(_table())
