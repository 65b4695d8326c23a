"""The shapes of the published models that the docs' full-scale commands name, so that tests need no download."""

from transformers import AutoConfig

_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
_NAMES += " tie_word_embeddings max_position_embeddings"
_OF_KIND = {
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "qwen3_5_text": {"head_dim": 256},  # three layers of linear attention for each of full attention
}
# By hub id: the kind, the values of `_NAMES`, and the billions of parameters that its authors state.
PUBLISHED = {
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2, 151936, True, 32768), "1.54"),
    "Qwen/Qwen2.5-3B-Instruct": ("qwen2", (2048, 11008, 36, 16, 2, 151936, True, 32768), "3.09"),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", (3584, 18944, 28, 28, 4, 152064, False, 32768), "7.61"),
    "Qwen/Qwen2.5-14B-Instruct": ("qwen2", (5120, 13824, 48, 40, 8, 152064, False, 32768), "14.7"),
    "Qwen/Qwen2.5-32B-Instruct": ("qwen2", (5120, 27648, 64, 40, 8, 152064, False, 32768), "32.5"),
    "Qwen/Qwen2.5-72B-Instruct": ("qwen2", (8192, 29568, 80, 64, 8, 152064, False, 32768), "72.7"),
    "Qwen/Qwen3-Embedding-0.6B": ("qwen3", (1024, 3072, 28, 16, 8, 151669, True, 32768), "0.6"),
    "Qwen/Qwen3-1.7B": ("qwen3", (2048, 6144, 28, 16, 8, 151936, True, 40960), "1.72"),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", (2560, 9728, 36, 32, 8, 151936, True, 262144), "4.0"),
    "Qwen/Qwen3-4B-Thinking-2507": ("qwen3", (2560, 9728, 36, 32, 8, 151936, True, 262144), "4.0"),
    "Qwen/Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8, 151936, False, 40960), "8.2"),
    "Qwen/Qwen3-32B": ("qwen3", (5120, 25600, 64, 64, 8, 151936, False, 40960), "32.8"),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": ("qwen3_moe", (2048, 6144, 48, 32, 4, 151936, False, 262144), "30.5"),
    "Qwen/Qwen3.5-9B": ("qwen3_5_text", (4096, 12288, 32, 16, 4, 248320, False, 262144), "9"),  # its text model
}


def config(hub_id, **changes):
    kind, values, _ = PUBLISHED[hub_id]
    return AutoConfig.for_model(kind, **dict(zip(_NAMES.split(), values, strict=True)) | _OF_KIND[kind] | changes)
