#!/usr/bin/env bash
# Adds vLLM's official wheel to .venv without the gigabytes that only a GPU uses, and keeps the torch that is there.
set -euo pipefail
cd "$(dirname "$0")/../.."
source .venv/bin/activate

pip install --quiet uv
uv pip install --quiet --no-deps "$(grep -o 'vllm==[0-9.]*' pyproject.toml)"
python -c 'from importlib.metadata import requires; print(*requires("vllm"), sep="\n")' |
    grep -viE 'extra ==|^(torch|nvidia-|nvtx|pynvvideocodec|flashinfer|tilelang|fastsafetensors|instanttensor|quack|tokenspeed|humming)' |
    uv pip install --quiet --requirements - "torch==$(python -c 'from importlib.metadata import version; print(version("torch"))')"
