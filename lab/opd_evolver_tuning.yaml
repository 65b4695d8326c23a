# Chooses the settings of opd_evolver.yaml. Training is in world 0 and the new world is 100; no result is reported on
# either. Every arm that trains gets the same four learning rates. OPD-Evolver's best has the most success in the new world.
# The others have no memory, and so cannot learn that world: their best has the most in the training world, the lowest of equals.
# The teacher stays the paper's, and the frozen one is here only for comparison.
# The published results are of an earlier tiny-evolver, whose maintainer's prompt lacked its last paragraph.
title: Learning rates for OPD-Evolver and its baselines, on worlds 0 and 100
every_run: >
  --student tiny-evolver --seed $n --eval_every 0 --eval_samples 2 --eval_temperature 0.7 --save_every 0 --env mix
  --env_args '{"train": {"env": "chores", "env_args": {"world": 0, "mistakes": 6}},
  "home": {"env": "chores", "env_args": {"world": 0, "mistakes": 6}},
  "test": {"env": "chores", "env_args": {"world": 100, "mistakes": 6}, "splits": ["train", "test"]}}'

arms:
  evolver:
    label: OPD-Evolver
    run: opd_evolver --updates 20 --tasks_per_update 8 --stream_tasks 1440
    sweep: {teacher: [current, frozen], lr: [1e-4, 2e-4, 4e-4, 8e-4]}
  grpo: {label: GRPO, repeats: 1, run: baselines.grpo --updates 50, sweep: &rates {lr: [1e-4, 2e-4, 4e-4, 8e-4]}}
  skill0: {label: Skill0, repeats: 1, run: baselines.skill0 --updates 50, sweep: *rates}
  sft: {label: SFT on the expert, run: baselines.sft --updates 50 --tasks_per_update 32 --group_size 1, sweep: *rates}

columns:
  final/home: training world
  final_no_memory/home: the same, no memory
  final_no_memory/test: new world, no memory
