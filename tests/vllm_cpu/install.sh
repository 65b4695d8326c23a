#!/usr/bin/env bash
# Builds .venv/vllm, which holds vLLM's official wheel and the torch that it pins, as `pip install ".[vllm]"` would.
# Then: .venv/vllm/bin/python -m pytest -m vllm tests/test_vllm.py
set -euo pipefail
cd "$(dirname "$0")/../.."
PATH=$PWD/.venv/bin:$PATH
command -v uv > /dev/null || pip install --quiet uv

# Left out, since only GPUs, sound and video use them. Torch's own CUDA libraries stay: it loads them at import.
unused=(triton flashinfer-python tilelang nvidia-cudnn-frontend nvidia-cutlass-dsl quack-kernels tokenspeed-mla)
unused+=(humming-kernels fastsafetensors instanttensor nvtx pynvvideocodec torchcodec torchaudio)

uv venv --quiet --allow-existing --python python3 .venv/vllm
uv pip install --quiet --python .venv/vllm --excludes <(printf '%s\n' "${unused[@]}") \
    --requirements pyproject.toml --extra vllm --extra lora pytest
