# Chooses the learning rates of sums.yaml, on another seed and other held-out sums. Both arms get the same four.
title: Learning rates for the sums
every_run: >
  --env lab/sums.py --env_args.tuning true --student SmolLM2-135M --seed 0 --updates 16 --max_new_tokens 16
  --eval_every 0 --eval_tasks 48 --eval_samples 1 --eval_temperature 0 --save_every 0 --gradient_checkpointing false

arms:
  opd: &tuned
    run: baselines.opd --teacher SmolLM2-360M --tasks_per_update 16
    label: distillation
    sweep: {lr: [7e-6, 2e-5, 6e-5, 2e-4]}
  grpo: {<<: *tuned, label: GRPO, run: baselines.grpo --tasks_per_update 2 --group_size 8}
