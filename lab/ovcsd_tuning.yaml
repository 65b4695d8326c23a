# Chooses the learning rates of ovcsd.yaml. Every arm gets the same four, on world 0, which no result is reported on.
# SDAR gets them at each of four weights, and so four times the trials of OVCSD, whose weights stay its paper's.
# The best is that with the most success at the budget. Among those within a point of it, the best average wins.
title: Learning rates for the OVCSD table, on world 0
every_run: >
  --env_args '{"world": 0}' --seed $n --eval_every 10 --eval_samples 4 --save_every 0
budget: 6000

arms:
  grpo: &tuned
    run: baselines.grpo --updates 90
    label: GRPO
    repeats: 2
    sweep: {lr: [2e-4, 4e-4, 8e-4, 16e-4]}
  sdar: {<<: *tuned, label: SDAR, run: baselines.sdar --updates 90}
  sdar_weight:
    <<: *tuned
    label: SDAR
    run: baselines.sdar --updates 90 --max_env_steps 6000
    sweep: {distill_weight: [0.1, 1, 10], lr: [2e-4, 4e-4, 8e-4, 16e-4]}
  ovcsd: {<<: *tuned, label: OVCSD, run: ovcsd --updates 70}
  no_divergence: {<<: *tuned, label: without divergence, run: ovcsd --updates 70 --without divergence}
  no_suffix: {<<: *tuned, label: without suffix, run: ovcsd --updates 70 --without suffix}
  no_verification: {<<: *tuned, label: without verification, run: ovcsd --updates 80 --without verification}
  random: {<<: *tuned, label: random anchors, run: ovcsd --updates 70 --anchors random}
