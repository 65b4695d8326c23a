# python -m lab.reproduce opd_evolver. Each `run` follows `python -m`. Training is in world $n. The test is a stream of
# all 96 chores of world 10$n, which training never saw, and `home` is the 24 held-out chores of the training world.
# The learning rate is the best in opd_evolver_tuning.yaml, with an earlier tiny-evolver. To save time, every memory is
# evaluated in batches of 12 tasks, where the scripts' default is 1. Evaluation starts with an empty memory, so a run's
# result before training is the ablation without the slow loop.
title: OPD-Evolver in the lab
every_run: >
  --student tiny-evolver --seed $n --eval_samples 2 --eval_temperature 0.7 --env mix
  --env_args '{"train": {"env": "chores", "env_args": {"world": $n, "mistakes": 6}},
  "home": {"env": "chores", "env_args": {"world": $n, "mistakes": 6}},
  "test": {"env": "chores", "env_args": {"world": 10$n, "mistakes": 6}, "splits": ["train", "test"]}}'
along_stream: true

arms:
  evolver:  # with the paper's teacher, and a short slow loop. arena.yaml has the laptop's defaults
    label: OPD-Evolver
    repeats: 5
    plot: true
    run: opd_evolver --updates 20 --tasks_per_update 8 --stream_tasks 1440 --teacher current --lr 4e-4 --eval_wave 12
  every_note:
    label: untrained taking every candidate
    repeats: 5
    plot: true
    run: opd_evolver --updates 0 --select_all true --eval_wave 12
  notes: {repeats: 5, run: lab.notes --trained $evolver --eval_tasks 1}
  reasoning_bank: {label: ReasoningBank, repeats: 5, plot: true, run: baselines.reasoning_bank --wave 12}

columns:
  before/test: before training
  final_no_memory/test: no memory
  before_no_memory/home: training world, no memory, before training
  final_no_memory/home: the same, after training

claims:
  - {text: The fast loop beats no memory, arm: evolver, measure: before/test, above: every_note, against: final_no_memory/test, by: 15}
  - {text: The slow loop adds to it, arm: evolver, above: evolver, against: before/test, by: 5}
  - {text: It beats the untrained model that takes every candidate, arm: evolver, above: every_note, by: 0}
  - text: Success with no memory rises in the training world
    arm: evolver
    measure: final_no_memory/home
    above: evolver
    against: before_no_memory/home
    by: 0
  - {text: What memory adds to the trained model, arm: evolver, above: evolver, against: final_no_memory/test}
  - {text: Against ReasoningBank, arm: evolver, above: reasoning_bank}

figures:
  notes.auc: AUC of V for true notes against false ones, where V is not 0
  notes.auc_all: The same, over all notes
  notes.valued: Notes whose V is not 0
  notes.true: Notes that are true
