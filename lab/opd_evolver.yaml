# python -m lab.reproduce opd_evolver. Each `run` follows `python -m`. Training is in world $n. The test is a stream of
# all 96 chores of world 10$n, which training never saw, and `home` is the 24 held-out chores of the training world.
# Learning rates are each method's best in opd_evolver_tuning.yaml. The ablations share OPD-Evolver's.
title: OPD-Evolver in the lab
every_run: >
  --student tiny-evolver --seed $n --eval_every 0 --eval_samples 2 --eval_temperature 0.7 --save_every 0 --env mix
  --env_args '{"train": {"env": "chores", "env_args": {"world": $n, "mistakes": 6}},
  "home": {"env": "chores", "env_args": {"world": $n, "mistakes": 6}},
  "test": {"env": "chores", "env_args": {"world": 10$n, "mistakes": 6}, "splits": ["train", "test"]}}'
along_stream: true

arms:
  evolver: {label: OPD-Evolver, repeats: 5, plot: true, run: opd_evolver --lr 4e-4}
  # Evaluation starts with an empty memory, so this is `--without slow_loop`, less its idle training stream.
  fast: {label: without slow loop, repeats: 5, plot: true, run: opd_evolver --updates 0}
  every_note:
    {label: untrained taking every candidate, repeats: 5, plot: true, run: opd_evolver --updates 0 --select_all true}
  untrained: {label: untrained with no memory, repeats: 5, plot: true, run: baselines.grpo --updates 0}
  reasoning_bank: {label: ReasoningBank, repeats: 5, plot: true, run: baselines.reasoning_bank}
  mem_evolve: {label: MemEvolve (one fixed design), repeats: 5, plot: true, run: baselines.mem_evolve}
  grpo: {label: GRPO, repeats: 5, run: baselines.grpo --updates 50 --lr 8e-4}
  skill0: {label: Skill0, repeats: 5, run: baselines.skill0 --updates 50 --lr 8e-4}
  sft:
    {label: SFT on the expert, repeats: 5, run: baselines.sft --updates 50 --tasks_per_update 32 --group_size 1 --lr 2e-4}
  notes: {repeats: 5, run: lab.notes --trained $evolver --eval_tasks 1}
  no_attribution: {label: without attribution, repeats: 3, run: opd_evolver --lr 4e-4 --without attribution}
  no_selection: {label: without selection, repeats: 3, run: opd_evolver --lr 4e-4 --without selection}
  no_writing: {label: without writing, repeats: 3, run: opd_evolver --lr 4e-4 --without writing}
  no_maintenance: {label: without maintenance, repeats: 3, run: opd_evolver --lr 4e-4 --without maintenance}
  # Three further worlds, to see how much the first five flatter it.
  further:
    label: OPD-Evolver, in worlds 21 to 23
    repeats: 3
    run: >
      opd_evolver --lr 4e-4 --seed 2$n
      --env_args '{"train": {"env": "chores", "env_args": {"world": 2$n, "mistakes": 6}},
      "home": {"env": "chores", "env_args": {"world": 2$n, "mistakes": 6}},
      "test": {"env": "chores", "env_args": {"world": 12$n, "mistakes": 6}, "splits": ["train", "test"]}}'
  # Four times the stream, which is nearer the paper's 7,000 tasks, for V alone. Larger batches keep it quick.
  long:
    repeats: 4
    run: opd_evolver --without slow_loop --stream_tasks 5760 --wave 192 --maintain_every 192 --eval_tasks 1
  long_notes: {repeats: 4, run: lab.notes --trained $long --eval_tasks 1}

columns:
  final_no_memory/test: the same, no memory
  final/home: training world
  final_no_memory/home: training world, no memory

claims:
  - {text: The fast loop beats no memory, arm: fast, above: untrained, by: 15}
  - {text: The slow loop adds to it, arm: evolver, above: fast, by: 5}
  - {text: It beats the untrained model that takes every candidate, arm: evolver, above: every_note, by: 0}
  - {text: Success with no memory rises in the training world, arm: evolver, above: fast, by: 0, measure: final_no_memory/home}
  - {text: What memory adds to the trained model, arm: evolver, above: evolver, against: final_no_memory/test}
  - {text: What attribution adds, arm: evolver, above: no_attribution}
  - {text: What selection adds, arm: evolver, above: no_selection}
  - {text: What the writer's loss adds, arm: evolver, above: no_writing}
  - {text: What maintenance adds, arm: evolver, above: no_maintenance}
  - {text: Against ReasoningBank, arm: evolver, above: reasoning_bank}
  - {text: Against MemEvolve's fixed design, arm: evolver, above: mem_evolve}
  - {text: Against GRPO, arm: evolver, above: grpo}
  - {text: Against Skill0, arm: evolver, above: skill0}
  - {text: Against SFT, arm: evolver, above: sft}

figures:
  notes.auc: AUC of V for true notes against false ones, where V is not 0 (the target is 80)
  notes.auc_all: The same, over all notes
  notes.valued: Notes whose V is not 0
  notes.true: Notes that are true
  long_notes.auc: AUC where V is not 0, after 5,760 tasks instead of 1,440
  long_notes.auc_all: The same, over all notes
