# The arena's protocol: python -m lab.reproduce arena. games.txt has the games, and docs/arena.md the reasons.
budget: 10000  # environment steps of a run. The teacher's attempts, replayed steps and SFT's expert steps are in it
seeds: [1, 2, 3, 4, 5]  # on the held-out games
tuning_seed: 0  # on the games that are set aside
teacher: tiny-alfworld-teacher

every_run: >
  --history all --max_new_tokens 6 --tasks_per_update 4 --group_size 8 --updates 1000 --eval_tasks 274
  --eval_temperature 0.4 --save_every 0 --gradient_checkpointing false --parallel_episodes 256

starts:  # `eval_every` gives about three evaluations after the first
  early: {label: under-trained, student: tiny-alfworld-early, max_turns: 30, eval_every: 6}
  habits: {label: bad habits, student: tiny-alfworld, max_turns: 30, eval_every: 6}
  cold: {label: cold, student: tiny-alfworld, max_turns: 10, eval_every: 12, types: [clean, heat, cool, pick_two]}

# Every arm gets these trials from every start, and keeps the one with the best mean success over its curve.
# A minibatch of 150 turns gives 2 to 5 optimiser steps an update. `own` picks one of the arm's own two settings.
trials:
  - {flags: --lr 2e-4 --minibatch_turns 100000, own: 0}
  - {flags: --lr 6e-4 --minibatch_turns 100000, own: 1}
  - {flags: --lr 1e-4 --minibatch_turns 150, own: 1}
  - {flags: --lr 3e-4 --minibatch_turns 150, own: 0}

# Candidates for the three ways to select: up to 3 successes of a task and as many failures, by the teacher and the start.
scoring: >
  --pi action --pool mixed --pool_models $teacher,$student --pool_rollouts 3 --pool_size 3 --score_rollouts 4
  --utility_rollouts 0 --select_top 1

arms:  # those of one `family` keep the same trial, their best together, so that they differ in nothing else
  grpo: {label: GRPO, run: baselines.grpo, own: &penalty [--invalid_penalty 0, --invalid_penalty 0.02]}
  sft: {label: SFT on the expert, run: baselines.sft --tasks_per_update 40 --lr_schedule constant --score_tasks 1}
  opd: {label: plain distillation, run: baselines.opd --teacher $teacher, own: [--kl reverse, --kl forward]}
  gats: {label: GATS, run: gats --teacher $teacher --teacher_score $teacher_score, own: *penalty}
  fixed: {label: fixed weight, run: gats --teacher $teacher --teacher_updates 0 --schedule fixed, own: *penalty}
  linear:
    label: linear schedule
    run: gats --teacher $teacher --teacher_updates 0 --schedule linear
    own: [--schedule_updates 16, --schedule_updates 8]
  sdar: {label: SDAR, run: baselines.sdar --skill_check_tasks 0, own: [--distill_weight 0.1, --distill_weight 1]}
  ovcsd: {label: OVCSD, run: ovcsd --skill_check_tasks 0, own: [--suffix_weight 0.05, --suffix_weight 0.5]}
  pure:
    label: hint alone
    run: pi_selection --pi action --score_tasks 0
    own: [--live_teacher false, --live_teacher true]
  mixed:
    label: hint and rewards
    run: pi_selection --pi action --score_tasks 0
    own: &mix [--grpo_weight 0.9, --grpo_weight 0.99]
  contrast: &selected
    label: hint by contrast
    run: pi_selection $scoring --reuse $scores --select contrast
    own: [--grpo_weight 0, --grpo_weight 0.9]
    family: selection
  shift: {<<: *selected, label: hint by shift, run: pi_selection $scoring --reuse $scores --select shift}
  random: {<<: *selected, label: hint at random, run: pi_selection $scoring --reuse $scores --select random}
  # A method of our own, designed on the tuning games with other seeds, and the same with no hint
  two_hints: {label: two hints, run: lab.two_hints --skill_updates 4, own: [--success_weight 0.5, --success_weight 0]}
  discounted:
    label: GRPO with a discount
    run: lab.two_hints --skill_updates 0 --success_weight 0
    own: [--discount 0.95, --discount 0.9]

# [text, arm, the arm that it should end above]. Each is judged from each start, on final success paired by seed.
claims:
  - [Plain distillation beats GRPO, opd, grpo]
  - [Plain distillation beats SFT, opd, sft]
  - [GATS beats GRPO, gats, grpo]
  - [GATS beats a fixed weight, gats, fixed]
  - [GATS beats a linear schedule, gats, linear]
  - [GATS ends above its teacher, gats, teacher]
  - [OVCSD beats GRPO, ovcsd, grpo]
  - [OVCSD beats SDAR, ovcsd, sdar]
  - [A hint with rewards beats GRPO, mixed, grpo]
  - [A hint with rewards beats the hint alone, mixed, pure]
  - [Contrast selects better than chance, contrast, random]
  - [Contrast selects better than shift, contrast, shift]
  - [Two hints beat GRPO, two_hints, grpo]
  - [Two hints beat SDAR, two_hints, sdar]
  - [Two hints beat the discount alone, two_hints, discounted]
