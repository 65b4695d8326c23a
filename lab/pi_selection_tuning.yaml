# Chooses the learning rates of pi_selection.yaml, and its best mix. Every arm gets the same four rates, on world 0,
# which no result is reported on. The best has the most final success; ties go to the lower rate or weight.
title: Learning rates for the table of hints, on world 0
every_run: >
  --student tiny-reader --env_args '{"world": 0}' --seed $n --updates 40 --eval_every 0 --eval_samples 4 --save_every 0

arms:
  own: &tuned
    run: pi_selection --score_tasks 0
    label: own trajectory
    repeats: 2
    sweep: {lr: [4e-4, 8e-4, 16e-4, 32e-4]}
  mismatched: {<<: *tuned, label: mismatched, run: pi_selection --score_tasks 0 --pi mismatched}
  mix:
    <<: *tuned
    label: mix
    sweep: {grpo_weight: [0.5, 0.9, 0.99, 0.999, 1], lr: [4e-4, 8e-4, 16e-4, 32e-4]}
  grpo: {<<: *tuned, label: baselines/grpo.py, run: baselines.grpo --max_new_tokens 12 --eval_temperature 0.7}

  # A world that forgives more mistakes, so that the untrained student has successes to choose from.
  pool:
    repeats: 2
    run: >
      pi_selection --env_args '{"world": 0, "mistakes": 6}' --pool mixed --pool_rollouts 96 --pool_size 4
      --utility_rollouts 0 --select contrast --updates 1
  mixed:
    repeats: 2
    label: mixed pool
    run: >
      pi_selection --env_args '{"world": 0, "mistakes": 6}' --pool mixed --pool_rollouts 96 --pool_size 4
      --utility_rollouts 0 --reuse $pool
    sweep: {select: [random, shift, contrast], lr: [4e-4, 8e-4, 16e-4, 32e-4]}
  judged_pool:
    repeats: 2
    run: >
      pi_selection --env_args '{"world": 0, "mistakes": 6}' --pool mixed --pool_rollouts 96 --pool_size 4
      --utility_rollouts 0 --select contrast --judge lab.scripted:judge --reuse $pool --updates 1
  judged:
    repeats: 2
    label: mixed pool, contrast with a judge
    run: >
      pi_selection --env_args '{"world": 0, "mistakes": 6}' --pool mixed --pool_rollouts 96 --pool_size 4
      --utility_rollouts 0 --select contrast --judge lab.scripted:judge --reuse $judged_pool
    sweep: {lr: [4e-4, 8e-4, 16e-4, 32e-4]}
