# python -m lab.reproduce premises. What each paper assumes, as conditions that are measured before any method is trained.
# It uses only training and tuning games, and the worlds of chores that are for tuning. docs/arena.md has the reasons.
title: The papers' premises
every_run: --seed $n --save_every 0

settings:
  early:  # the first three are the starts of arena.yaml
    label: under-trained
    flags: --env $here/arena/games.py --env_args.test tuning --student tiny-alfworld-early --max_turns 30
  habits:
    label: bad habits
    flags: --env $here/arena/games.py --env_args.test tuning --student tiny-alfworld --max_turns 30
  cold:
    label: cold
    flags: >
      --env $here/arena/games.py --student tiny-alfworld --max_turns 10
      --env_args '{"test": "tuning", "types": ["clean", "heat", "cool", "pick_two"]}'
  sparse:
    label: sparse
    flags: >
      --env $here/arena/games.py --student tiny-alfworld-reader --max_turns 12
      --env_args '{"test": "tuning", "types": ["clean", "heat", "cool"]}'
  three_tiers:  # as in opd_evolver.yaml
    label: three tiers
    flags: >
      --student tiny-evolver --eval_samples 2 --eval_wave 12 --env mix
      --env_args '{"train": {"env": "chores", "env_args": {"world": 0, "mistakes": 6}},
      "test": {"env": "chores", "env_args": {"world": 100, "mistakes": 6}, "splits": ["train", "test"]}}'
  four_tiers:
    label: four tiers
    flags: >
      --student tiny-evolver-tiers --eval_samples 2 --eval_wave 12 --env mix
      --env_args '{"train": {"env": "chores", "env_args": {"world": 0, "mistakes": 6}},
      "test": {"env": "chores", "env_args": {"world": 100, "mistakes": 6}, "splits": ["train", "test"]}}'

arms:
  teacher:
    run: baselines.grpo --updates 80 --lr 3e-4 --minibatch_turns 150 --eval_tasks 0 --seed 0
    once: true
    settings: {sparse: ""}
  small_teacher:
    run: baselines.grpo --updates 80 --lr 3e-4 --minibatch_turns 150 --eval_tasks 0 --seed 0 --student tiny-alfworld-small
    once: true
    settings: {sparse: ""}
  start:  # --tasks_per_update is the number of groups. In the sparse setting that is two of each game
    run: lab.arena.premises --updates 0 --eval_tasks 0
    settings:
      early: --tasks_per_update 64
      habits: --tasks_per_update 64
      cold: --tasks_per_update 64
      sparse: --tasks_per_update 176 --teacher $teacher --small_teacher $small_teacher --judge lab.arena.judge:judge

  # The untrained agent goes through the 96 chores of a world twice, each time from an empty memory.
  every_note: {run: opd_evolver --updates 0 --select_all true, settings: &chores {three_tiers: "", four_tiers: ""}}
  oracle: {run: lab.oracle, settings: *chores}
  no_failures: {run: lab.oracle --selector no_failures, settings: {four_tiers: ""}}
  stream: {run: opd_evolver --without slow_loop --stream_tasks 192 --eval_tasks 0, settings: *chores}
  notes: {run: lab.notes --trained $stream --eval_tasks 0, settings: *chores}

premises:
  GATS:
    - {text: The student's success, figure: start.success, at_least: 5, at_most: 15}
    - {text: The teacher's lead on training games, figure: start.teacher/lead, at_least: 30}
    - {text: Its lead on tuning games, figure: start.teacher/tuning_lead, at_least: 30}
    - {text: What it has from GRPO on this task, figure: start.teacher/from_grpo, at_least: 30}
    - {text: A second teacher's size beside the student's, figure: start.small/size, at_most: 50}
    - {text: Its lead on training games, figure: start.small/lead, at_least: 30}
    - {text: Its lead on tuning games, figure: start.small/tuning_lead, at_least: 30}
    - {text: What it has from GRPO on this task, figure: start.small/from_grpo, at_least: 30}
  OVCSD:  # at the paper's 4 attempts and depth of 10
    - {text: Groups that fail throughout, figure: start.all_fail, at_least: 30}
    - {text: Attempts with skills that rescue, figure: start.rescued, at_least: 50}
  Hints:  # each is a trajectory with its observations
    - {text: The utility of the teacher's success, figure: start.utility/strong, at_least: 30}
    - {text: "That, less the utility of another task's", figure: start.utility/strong, minus: start.utility/mismatched, at_least: 10}
    - {text: The strong source's lead over the weak one (the student), figure: start.teacher/lead, at_least: 30}
    - {text: The utility of the student's own success, figure: start.utility/weak, at_least: 30}
    - {text: "That, less the utility of its own failure", figure: start.utility/weak, minus: start.utility/failed, at_least: 10}
    - {text: Failures with an error step, figure: start.blamed, at_least: 80}
    - {text: Success that correcting the first error step adds, figure: start.correction, at_least: 10}
  OPD-Evolver:
    - {text: The oracle's lead over taking every note, figure: oracle.final/test, minus: every_note.final/test, at_least: 10}
    - {text: That of a rule that only reads the notes, figure: no_failures.final/test, minus: every_note.final/test, at_least: 5}
    - {text: Success that the executor's hindsight adds, figure: notes.hindsight_lead, at_least: 30}
    - {text: The rarest tier's share of the records with a value, figure: notes.rarest_tier, at_least: 5}
