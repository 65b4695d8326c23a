# python -m lab.reproduce arena. arena/games.txt names the games, and docs/arena.md gives the reasons.
title: The arena
budget: 10000  # environment steps of a run. The teacher's attempts, replayed steps and SFT's expert steps are in it
every_run: >
  --env $here/arena/games.py --seed $n --max_env_steps 10000 --updates 1000 --history all --max_new_tokens 6
  --tasks_per_update 4 --eval_tasks 274 --eval_samples 1 --eval_temperature 0.4 --save_every 0
  --gradient_checkpointing false --parallel_episodes 256

settings:  # the three starts. --eval_every gives about three evaluations after the first
  early: {label: under-trained, flags: --student tiny-alfworld-early --max_turns 30 --eval_every 6}
  habits: {label: bad habits, flags: --student tiny-alfworld --max_turns 30 --eval_every 6}
  cold:
    label: cold
    flags: >
      --student tiny-alfworld --max_turns 10 --eval_every 12
      --env_args '{"types": ["clean", "heat", "cool", "pick_two"]}'

tuning: {flags: --env_args.test tuning --eval_samples 2, seeds: [0]}  # on the games that are set aside

# Every arm's four trials have the same learning rates and minibatches, and two values of a flag of its own.
# A minibatch of 150 turns gives 2 to 5 optimiser steps an update.
arms:
  grpo:
    label: GRPO
    run: baselines.grpo --group_size 8
    repeats: 5
    plot: true
    trials: &penalties
      - --lr 2e-4 --minibatch_turns 100000 --invalid_penalty 0
      - --lr 6e-4 --minibatch_turns 100000 --invalid_penalty 0.02
      - --lr 1e-4 --minibatch_turns 150 --invalid_penalty 0.02
      - --lr 3e-4 --minibatch_turns 150 --invalid_penalty 0
  sft:
    label: SFT on the expert
    run: baselines.sft --tasks_per_update 40 --lr_schedule constant --score_tasks 1
    repeats: 5
    trials:
      - --lr 2e-4 --minibatch_turns 100000
      - --lr 6e-4 --minibatch_turns 100000
      - --lr 1e-4 --minibatch_turns 150
      - --lr 3e-4 --minibatch_turns 150
  opd:
    label: plain distillation
    run: baselines.opd --group_size 8 --teacher tiny-alfworld-teacher
    repeats: 5
    plot: true
    trials:
      - --lr 2e-4 --minibatch_turns 100000 --kl reverse
      - --lr 6e-4 --minibatch_turns 100000 --kl forward
      - --lr 1e-4 --minibatch_turns 150 --kl forward
      - --lr 3e-4 --minibatch_turns 150 --kl reverse
  gats:
    label: GATS
    run: gats --group_size 8 --teacher tiny-alfworld-teacher
    repeats: 5
    plot: true
    settings:  # as the arm teacher_score measures it
      early: --teacher_score 0.8368
      habits: --teacher_score 0.8368
      cold: --teacher_score 0.3281
    trials: *penalties
  fixed:
    label: fixed weight
    run: gats --group_size 8 --teacher tiny-alfworld-teacher --teacher_updates 0 --schedule fixed
    repeats: 5
    trials: *penalties
  linear:
    label: linear schedule
    run: gats --group_size 8 --teacher tiny-alfworld-teacher --teacher_updates 0 --schedule linear
    repeats: 5
    trials:
      - --lr 2e-4 --minibatch_turns 100000 --schedule_updates 16
      - --lr 6e-4 --minibatch_turns 100000 --schedule_updates 8
      - --lr 1e-4 --minibatch_turns 150 --schedule_updates 8
      - --lr 3e-4 --minibatch_turns 150 --schedule_updates 16
  sdar:
    label: SDAR
    run: baselines.sdar --group_size 8 --skill_check_tasks 0
    repeats: 5
    plot: true
    trials:
      - --lr 2e-4 --minibatch_turns 100000 --distill_weight 0.1
      - --lr 6e-4 --minibatch_turns 100000 --distill_weight 1
      - --lr 1e-4 --minibatch_turns 150 --distill_weight 1
      - --lr 3e-4 --minibatch_turns 150 --distill_weight 0.1
  ovcsd:
    label: OVCSD
    run: ovcsd --group_size 8 --skill_check_tasks 0
    repeats: 5
    plot: true
    trials:
      - --lr 2e-4 --minibatch_turns 100000 --suffix_weight 0.05
      - --lr 6e-4 --minibatch_turns 100000 --suffix_weight 0.5
      - --lr 1e-4 --minibatch_turns 150 --suffix_weight 0.5
      - --lr 3e-4 --minibatch_turns 150 --suffix_weight 0.05
  pure:
    label: hint alone
    run: pi_selection --group_size 8 --pi action --score_tasks 0
    repeats: 5
    trials:
      - --lr 2e-4 --minibatch_turns 100000 --live_teacher false
      - --lr 6e-4 --minibatch_turns 100000 --live_teacher true
      - --lr 1e-4 --minibatch_turns 150 --live_teacher true
      - --lr 3e-4 --minibatch_turns 150 --live_teacher false
  mixed:
    label: hint and rewards
    run: pi_selection --group_size 8 --pi action --score_tasks 0
    repeats: 5
    plot: true
    trials:
      - --lr 2e-4 --minibatch_turns 100000 --grpo_weight 0.9
      - --lr 6e-4 --minibatch_turns 100000 --grpo_weight 0.99
      - --lr 1e-4 --minibatch_turns 150 --grpo_weight 0.99
      - --lr 3e-4 --minibatch_turns 150 --grpo_weight 0.9

  # Three ways to select among the same candidates, which `scores` makes and scores: up to 3 successes of a task
  # and as many failures, by the teacher and the start.
  scores:
    run: >
      pi_selection --group_size 8 --pi action --pool mixed --pool_rollouts 3 --pool_size 3 --score_rollouts 4
      --utility_rollouts 0 --select_top 1 --select contrast --updates 0 --eval_tasks 1 --seed 0
    once: true
    settings: &pool_models
      early: --pool_models tiny-alfworld-teacher,tiny-alfworld-early
      habits: --pool_models tiny-alfworld-teacher,tiny-alfworld
      cold: --pool_models tiny-alfworld-teacher,tiny-alfworld
  contrast: &selected
    label: hint by contrast
    run: >
      pi_selection --group_size 8 --pi action --pool mixed --pool_rollouts 3 --pool_size 3 --score_rollouts 4
      --utility_rollouts 0 --select_top 1 --reuse $scores --select contrast
    repeats: 5
    settings: *pool_models
    family: selection
    trials:
      - --lr 2e-4 --minibatch_turns 100000 --grpo_weight 0
      - --lr 6e-4 --minibatch_turns 100000 --grpo_weight 0.9
      - --lr 1e-4 --minibatch_turns 150 --grpo_weight 0.9
      - --lr 3e-4 --minibatch_turns 150 --grpo_weight 0
  shift:
    <<: *selected
    label: hint by shift
    run: >
      pi_selection --group_size 8 --pi action --pool mixed --pool_rollouts 3 --pool_size 3 --score_rollouts 4
      --utility_rollouts 0 --select_top 1 --reuse $scores --select shift
  random:
    <<: *selected
    label: hint at random
    run: >
      pi_selection --group_size 8 --pi action --pool mixed --pool_rollouts 3 --pool_size 3 --score_rollouts 4
      --utility_rollouts 0 --reuse $scores --select random

  # These only measure: the teacher on the held-out games, and the teacher and the start on the training games.
  teacher:
    label: the teacher
    run: baselines.sft --student tiny-alfworld-teacher --updates 0 --score_tasks 1
    repeats: 5
    plot: true
  teacher_score:
    run: >
      baselines.sft --student tiny-alfworld-teacher --updates 0 --score_tasks 190
      --env_args.test tuning --eval_samples 2 --eval_tasks 1 --seed 0
  premise:
    run: >
      ovcsd --group_size 8 --updates 1 --tasks_per_update 64 --attempts 0 --root_attempts 0 --skill_check_tasks 190
      --env_args.test tuning --eval_samples 2 --eval_tasks 1 --seed 0

columns:  # of the last evaluation
  valid/final: valid actions, %
  tasks/valid_unseen: success in unseen rooms, %

claims:
  - {text: Plain distillation beats GRPO, arm: opd, above: grpo, by: 0}
  - {text: Plain distillation beats SFT, arm: opd, above: sft, by: 0}
  - {text: GATS beats GRPO, arm: gats, above: grpo, by: 0}
  - {text: GATS beats a fixed weight, arm: gats, above: fixed, by: 0}
  - {text: GATS beats a linear schedule, arm: gats, above: linear, by: 0}
  - {text: GATS ends above its teacher, arm: gats, above: teacher, by: 0}
  - {text: OVCSD beats GRPO, arm: ovcsd, above: grpo, by: 0}
  - {text: OVCSD beats SDAR, arm: ovcsd, above: sdar, by: 0}
  - {text: A hint with rewards beats GRPO, arm: mixed, above: grpo, by: 0}
  - {text: A hint with rewards beats the hint alone, arm: mixed, above: pure, by: 0}
  - {text: Contrast selects better than chance, arm: contrast, above: random, by: 0}
  - {text: Contrast selects better than shift, arm: contrast, above: shift, by: 0}

figures:
  premise.success_without_skills: The start's success on training games, at temperature 1
  premise.success_with_skills: The same, with skills
  teacher_score.train_success: The teacher's success there
  premise.all_fail_share: The start's groups that fail throughout
  grpo.valid/before: The start's valid actions on held-out games
