# python -m lab.reproduce arena: the comparison in the settings that premises.yaml measures. docs/arena.md explains it.
#
# Sparse runs stop at 20 updates, since the teacher's own GRPO run nears its ceiling by update 30.
# The tuning games are few (29 in sparse), so close trials are chosen by chance.
# baselines.gated had more tuning than the others: its rule was chosen among 8, in 22 runs on the tuning games.
title: When does each method help?
every_run: --seed 70$n --save_every 0 --eval_every 0  # seeds 701 to 708; tuning has 700 and 709

settings:
  sparse:  # meets the premises of GATS, OVCSD and the hints. 20 updates of 5 to 8 optimiser steps
    label: "sparse start, GRPO-trained teacher"
    flags: >
      --env $here/arena/games.py --student tiny-alfworld-reader --max_turns 12
      --env_args '{"types": ["clean", "heat", "cool"]}' --updates 20 --tasks_per_update 4 --group_size 8
      --minibatch_turns 48 --eval_tasks 274 --eval_samples 2 --eval_temperature 0.4 --parallel_episodes 256
    tuning: --env_args.test tuning --eval_samples 6
  early:  # meets none of the three. 17 updates of 6 to 8 optimiser steps
    label: "under-trained start, imitating teacher"
    flags: >
      --env $here/arena/games.py --student tiny-alfworld-early --max_turns 30 --updates 17 --tasks_per_update 4
      --group_size 8 --minibatch_turns 96 --eval_tasks 274 --eval_samples 1 --eval_temperature 0.4 --parallel_episodes 256
    tuning: --env_args.test tuning --eval_samples 2
  habits:  # meets none either, but this student can follow the teacher. 17 updates of 6 to 9 optimiser steps
    label: "start with bad habits, imitating teacher"
    flags: >
      --env $here/arena/games.py --student tiny-alfworld --max_turns 30 --updates 17 --tasks_per_update 4
      --group_size 8 --minibatch_turns 64 --eval_tasks 274 --eval_samples 1 --eval_temperature 0.4 --parallel_episodes 256
    tuning: --env_args.test tuning --eval_samples 2
  cold:  # the same two models in 10 turns, where the teacher is hardly ahead. 20 updates of 6 or 7 optimiser steps
    label: "cold start, imitating teacher"
    flags: >
      --env $here/arena/games.py --student tiny-alfworld --max_turns 10
      --env_args '{"types": ["clean", "heat", "cool", "pick_two"]}' --updates 20 --tasks_per_update 4 --group_size 8
      --minibatch_turns 48 --eval_tasks 274 --eval_samples 2 --eval_temperature 0.4 --parallel_episodes 256
    tuning: --env_args.test tuning --eval_samples 4
  four_tiers:  # trains in world 70$n, and is tested on a stream of all 96 chores of world 80$n
    label: "chores, with misleading notes"
    flags: >
      --student tiny-evolver-tiers --tasks_per_update 4 --eval_samples 1 --eval_temperature 0.7 --env mix
      --env_args '{"train": {"env": "chores", "env_args": {"world": 70$n, "mistakes": 6}},
      "test": {"env": "chores", "env_args": {"world": 80$n, "mistakes": 6}, "splits": ["train", "test"]}}'
    tuning: ""  # worlds 700 and 709
  three_tiers:
    label: "chores, with harmless notes"
    flags: >
      --student tiny-evolver --tasks_per_update 4 --eval_samples 1 --eval_temperature 0.7 --env mix
      --env_args '{"train": {"env": "chores", "env_args": {"world": 70$n, "mistakes": 6}},
      "test": {"env": "chores", "env_args": {"world": 80$n, "mistakes": 6}, "splits": ["train", "test"]}}'
    tuning: ""

tuning: {seeds: [0, 9]}

# Every arm that trains has three trials. The first has its paper's own values for all but the learning rate and the batch.
arms:
  # The teachers, as in premises.yaml. They evaluate nothing.
  teacher:
    run: baselines.grpo --updates 80 --lr 3e-4 --minibatch_turns 150 --eval_tasks 0 --seed 0
    once: true
    settings: &sparse {sparse: ""}
  small_teacher:
    run: baselines.grpo --updates 80 --lr 3e-4 --minibatch_turns 150 --eval_tasks 0 --seed 0 --student tiny-alfworld-small
    once: true
    settings: *sparse

  teacher_score:  # M_T of the imitating teacher, on the training games
    run: >
      baselines.sft --student tiny-alfworld-teacher --updates 0 --score_tasks 190 --group_size 1 --eval_tasks 0
      --eval_samples 2 --seed 0
    settings: {early: "", cold: ""}
  teacher_test:
    label: the teacher
    run: baselines.grpo --updates 0 --student tiny-alfworld-teacher
    settings: {sparse: --student $teacher, early: "", habits: "", cold: ""}
  small_teacher_test: {label: the smaller teacher, run: baselines.grpo --updates 0 --student $small_teacher, settings: *sparse}

  grpo: &grpo  # equal rollouts of the student: a teacher's, a search's and the hints' steps are free
    label: GRPO
    run: baselines.grpo
    repeats: 8
    plot: true
    settings:
      sparse: ""
      early: ""
      habits: ""
      cold: ""
      four_tiers: &as_evolver --updates 31 --group_size 8 --minibatch_turns 48  # as many rollouts as OPD-Evolver
      three_tiers: *as_evolver
    trials: &rates [--lr 2e-4, --lr 1e-4, --lr 4e-4]
  grpo_long:  # with them counted: it also gets the teacher's 80 updates
    <<: *grpo
    label: GRPO with the teacher's rollouts too
    run: baselines.grpo --updates 100
    plot: false
    settings: *sparse
  grpo_search:  # in tuning, OVCSD took as many environment steps as 23 or 24 updates of GRPO
    <<: *grpo
    label: "GRPO with the search's steps too, tuned anew"
    run: baselines.grpo --updates 24
    plot: false
    settings: *sparse
  grpo_continued:  # tuning gave grpo_search a rate that leaves it below plain GRPO, so OVCSD must beat this one too
    label: "GRPO with the search's steps too, at GRPO's rate"
    run: baselines.grpo --updates 24 --lr 2e-4
    repeats: 8
    settings: *sparse

  # GATS. The imitating teacher's score is as the arm teacher_score measures it.
  gats: &gats
    <<: *grpo
    label: GATS
    run: gats
    settings:
      sparse: --teacher $teacher
      early: --teacher tiny-alfworld-teacher --teacher_score 0.8368
      habits: --teacher tiny-alfworld-teacher --teacher_score 0.8368
      cold: --teacher tiny-alfworld-teacher --teacher_score 0.3281
  gated: {<<: *gats, label: gated, run: baselines.gated}
  gats_small: &taught
    <<: *grpo
    label: GATS, with the smaller teacher
    run: gats --teacher $small_teacher
    plot: false
    settings: *sparse
  sod: {<<: *taught, label: SOD, run: gats --teacher $teacher --schedule sod}
  atod:  # its paper's 80 of 150 updates are 11 of 20
    <<: *taught
    label: ATOD
    run: gats --teacher $teacher --schedule atod --schedule_updates 11

  # OVCSD
  ovcsd:
    <<: *grpo
    label: OVCSD
    run: ovcsd --skill_check_tasks 0 --tree_every 0
    settings: {sparse: "", cold: ""}
    trials:
      - --lr 2e-4 --attempts 4 --max_anchor_depth 10
      - --lr 2e-4 --attempts 1 --max_anchor_depth 10
      - --lr 2e-4 --attempts 4 --max_anchor_depth 2

  # Hints: trajectories with observations, at four weights, each crossed with the three rates.
  weight_0: &hinted
    <<: *grpo
    label: hint alone
    run: pi_selection --pi action_obs --score_tasks 0 --grpo_weight 0
    plot: false
    settings: {sparse: &strong --pool wins --pool_models $teacher --pool_rollouts 4 --pool_size 1}
  weight_90: {<<: *hinted, label: hint at 0.9, run: pi_selection --pi action_obs --score_tasks 0 --grpo_weight 0.9}
  weight_99:
    <<: *hinted
    label: hint at 0.99
    run: pi_selection --pi action_obs --score_tasks 0 --grpo_weight 0.99
    plot: true
    settings: {sparse: *strong, cold: --pi action}  # the cold start reads no other kind
  weight_100: {<<: *taught, label: "no hint, at weight 1", run: pi_selection --grpo_weight 1}

  # The student's own rollouts, which `scores` collects and scores once, are the weak source and the pool to select from.
  scores:
    run: >
      pi_selection --pi action_obs --pool mixed --pool_rollouts 32 --pool_size 4 --score_rollouts 16 --score_tasks 88
      --utility_rollouts 0 --judge lab.arena.judge:judge --select contrast --updates 0 --eval_tasks 0 --seed 0
    once: true
    settings: *sparse
  weak:
    <<: *taught
    label: hint alone, from the student's own successes
    run: pi_selection --pi action_obs --pool wins --pool_rollouts 32 --pool_size 1 --score_tasks 0 --reuse $scores
  contrast: &selected  # pure distillation, from the top 3
    <<: *taught
    label: hint by contrast
    run: pi_selection --select contrast
    family: selection
    settings:
      sparse: >
        --pi action_obs --pool mixed --pool_rollouts 32 --pool_size 4 --score_rollouts 16 --score_tasks 88
        --utility_rollouts 0 --judge lab.arena.judge:judge --reuse $scores
  random: {<<: *selected, label: hint at random, run: pi_selection --select random}

  # OPD-Evolver: its own selector, every note and the oracle, each trained and untrained.
  evolver:
    label: trained, its own selector
    run: opd_evolver --updates 100 --stream_tasks 576
    plot: true
    repeats: 8
    settings: &chores {four_tiers: --eval_wave 12, three_tiers: --eval_wave 12}
    trials:
      - --lr 1e-4 --teacher current
      - --lr 1e-4 --teacher frozen
      - --lr 4e-4 --teacher frozen
  trained_all: &evaluated
    label: trained, every note
    run: opd_evolver --updates 0 --select_all true --student $evolver
    repeats: 8
    settings: *chores
  trained_oracle: {<<: *evaluated, label: "trained, the oracle", run: lab.oracle --student $evolver}
  untrained: {<<: *evaluated, label: "untrained, its own selector", run: opd_evolver --updates 0}
  untrained_all: {<<: *evaluated, label: "untrained, every note", run: opd_evolver --updates 0 --select_all true}
  untrained_oracle: {<<: *evaluated, label: "untrained, the oracle", run: lab.oracle}

gains:
  baseline: grpo
  premises: premises
  methods:
    GATS: {arm: gats, with_costs: grpo_long, premise: GATS}
    gated teacher: {arm: gated, with_costs: grpo_long, premise: GATS}
    OVCSD: {arm: ovcsd, with_costs: grpo_continued, premise: OVCSD}
    hints with rewards: {arm: weight_99, with_costs: grpo_long, premise: Hints}
    OPD-Evolver: {arm: evolver, premise: OPD-Evolver}
    untrained memory: {arm: untrained_all}

claims:
  - {text: GATS beats GRPO, arm: gats, above: grpo, by: 0}
  - {text: "The same, with the teacher's cost counted", arm: gats, above: grpo_long, by: 0}
  - {text: GATS with a smaller teacher beats GRPO, arm: gats_small, above: grpo, by: 0}
  - {text: "The same, with that teacher's cost counted", arm: gats_small, above: grpo_long, by: 0}
  - {text: GATS beats SOD, arm: gats, above: sod, by: 0}
  - {text: GATS beats ATOD, arm: gats, above: atod, by: 0}
  - {text: SOD against GRPO, arm: sod, above: grpo}
  - {text: ATOD against GRPO, arm: atod, above: grpo}
  - {text: The gated teacher beats GRPO, arm: gated, above: grpo, by: 5}
  - {text: "The same, with the teacher's cost counted", arm: gated, above: grpo_long, by: 0}
  - {text: The gated teacher against GATS, arm: gated, above: gats}
  - {text: OVCSD beats GRPO, arm: ovcsd, above: grpo, by: 0}
  - {text: "The same, with the search's cost counted", arm: ovcsd, above: grpo_continued, by: 0}
  - {text: "The same, against the longer GRPO that was tuned anew", arm: ovcsd, above: grpo_search}
  - {text: A hint at 0.99 beats GRPO, arm: weight_99, above: grpo, by: 0}
  - {text: "The same, with its source's cost counted", arm: weight_99, above: grpo_long, by: 0}
  - {text: A hint at 0.99 beats the same loss without it, arm: weight_99, above: weight_100, by: 0}
  - {text: A hint at 0.9 against GRPO, arm: weight_90, above: grpo}
  - {text: The hint alone against GRPO, arm: weight_0, above: grpo}
  - {text: The strong source beats the weak one, arm: weight_0, above: weak, by: 0}
  - {text: Contrast selects better than chance, arm: contrast, above: random, by: 0}
  - {text: "Contrast against GRPO, with the scores' cost counted", arm: contrast, above: grpo_long}
  - {text: OPD-Evolver beats GRPO, arm: evolver, above: grpo, by: 0}
  - {text: The slow loop helps, arm: evolver, above: untrained, by: 5}
  - {text: The trained agent beats the untrained one with every note, arm: evolver, above: untrained_all, by: 0}
  - {text: The trained selector beats taking every note, arm: evolver, above: trained_all, by: 0}
  - {text: What the oracle would add to it, arm: trained_oracle, above: evolver}
  - {text: What training adds apart from the selector, arm: trained_oracle, above: untrained_oracle}
  - {text: The premise holds on these worlds, arm: untrained_oracle, above: untrained_all, by: 10}
