# On top of alfworld_cpu.yaml: one budget for GATS and GRPO. Short episodes buy more optimiser steps in half an hour.
updates: 36
tasks_per_update: 1
group_size: 8
max_turns: 5
max_new_tokens: 12
minibatch_turns: 20
lr: 5.0e-5
