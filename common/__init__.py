"""The core: what has to be right once, and no paper cares how. docs/common.md has its API.

To follow one update, read these two:

    rollouts.py      `Player` rolls out the student in an environment, and returns episodes
    policy.py        `Policy` (a teacher) and `Student` score those replies, and the student takes optimiser steps

teachers.py lets a teacher read in its own template and tokens, on a server, or as one of several, and ema.py makes one
from the student's moving average.

The first two are built from these, in the order in which an update meets them:

    settings.py      the flags that every script has
    models.py        loading models and tokenizers; model_names.py says which weights a name stands for
    chat.py          prompts as token ids
    sampling.py      the sampler's interface, and the one on transformers; vllm_sampler.py has the other
    episodes.py      `Turn` and `Episode`: what a rollout returns
    packing.py       turns as micro-batches; balancing.py evens those out, and attention.py lets them share prefixes
    placement.py     moving and sharding a model, and the checks at start-up; lora.py has the trainer's adapters
    logits.py        log-probabilities and token-level KL, without a tokens x vocabulary tensor
    ranks.py         the processes under torchrun
    costs.py         an update's seconds by phase, and its memory

The rest can be skipped, and the core imports none of it: run/ is the bookkeeping around a loop, and privileged/ is
what a teacher may be told.
"""
