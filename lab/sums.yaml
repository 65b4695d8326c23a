# python -m lab.reproduce sums. Both methods get 16 updates of 16 rollouts, at their best rate in sums_tuning.yaml.
title: SmolLM2-135M on sums of two digits
every_run: >
  --env lab/sums.py --student SmolLM2-135M --seed $n --updates 16 --max_new_tokens 16
  --eval_every 0 --eval_tasks 128 --eval_samples 1 --eval_temperature 0 --save_every 0 --gradient_checkpointing false

arms:
  student: {label: the student, run: baselines.grpo --updates 0}
  teacher: {label: "the teacher, SmolLM2-360M", run: baselines.grpo --updates 0 --student SmolLM2-360M}
  opd:
    label: distillation
    run: baselines.opd --teacher SmolLM2-360M --tasks_per_update 16 --lr 2e-5
    repeats: 3
    plot: true
  grpo:
    label: GRPO
    run: baselines.grpo --tasks_per_update 2 --group_size 8 --lr 7e-6
    repeats: 3
    plot: true

claims:
  - {text: Distillation ends above GRPO, arm: opd, above: grpo}
