# python -m lab.reproduce alfworld. Each `run` follows `python -m`.
# Training never evaluates. The arms named *_test then roll out each of the 274 held-out games once.
title: SmolLM2-135M on ALFWorld
by_task: true
every_run: >
  --env alfworld --env_args '{"reasoning": false, "admissible": false, "train_splits": ["train", "valid_train"]}'
  --history all --max_turns 15 --max_new_tokens 12 --max_context 4096 --precision fp32 --micro_batch_tokens 2048
  --gradient_checkpointing false --parallel_episodes 32 --env_workers 1
  --eval_tasks 0 --eval_samples 1 --eval_temperature 0

arms:
  start: {run: lab.clone}
  start_test: {label: the start, run: baselines.grpo --student $start --updates 0 --eval_tasks 140}

  # All have 3,000 environment steps, and one learning rate that was tuned for none of them.
  grpo:
    run: baselines.grpo --student $start --max_env_steps 3000 --lr 2e-5 --tasks_per_update 2 --group_size 4
  grpo_test: {label: GRPO, run: baselines.grpo --student $grpo --updates 0 --eval_tasks 140}

  teacher:  # the start, after more SFT. Its steps are not in GATS's 3,000
    run: baselines.sft --student $start --updates 20 --tasks_per_update 8 --minibatch_turns 10 --lr 1e-4 --score_tasks 32
  teacher_test: {label: GATS's teacher, run: baselines.grpo --student $teacher --updates 0 --eval_tasks 140}
  gats:
    run: gats --student $start --max_env_steps 3000 --lr 2e-5 --tasks_per_update 2 --group_size 4 --teacher $teacher
  gats_test: {label: GATS, run: baselines.grpo --student $gats --updates 0 --eval_tasks 140}

  ovcsd:
    run: >
      ovcsd --student $start --max_env_steps 3000 --lr 2e-5 --tasks_per_update 2 --group_size 4
      --skill_check_tasks 0 --max_anchor_depth 4 --attempts 2
  ovcsd_test: {label: OVCSD, run: baselines.grpo --student $ovcsd --updates 0 --eval_tasks 140}

  hinted:  # each hint is the expert's actions, whose steps are not in the 3,000
    run: >
      pi_selection --student $start --max_env_steps 3000 --lr 2e-5 --tasks_per_update 2 --group_size 4
      --pi action --hint_role user --score_tasks 0
  hinted_test: {label: distilling from a hint, run: baselines.grpo --student $hinted --updates 0 --eval_tasks 140}

  evolver:  # the stream takes about half of the steps. The maintainer's long dialogue is cut down, to save time
    run: >
      opd_evolver --student $start --max_env_steps 3000 --lr 2e-5 --tasks_per_update 8
      --stream_tasks 120 --updates 16
      --lora_rank 0 --embedder words --retrieved 1 --listed_records 6 --maintenance_turns 2
  evolver_test:
    label: OPD-Evolver
    run: >
      opd_evolver --student $evolver --updates 0 --eval_tasks 140
      --lora_rank 0 --embedder words --retrieved 1 --listed_records 6 --maintenance_turns 2

claims:
  - {text: GRPO ends above the start, arm: grpo_test, above: start_test, by: 10}
  - {text: GATS ends above the start, arm: gats_test, above: start_test, by: 10}
  - {text: GATS ends above GRPO, arm: gats_test, above: grpo_test, by: 0}
  - {text: GATS ends above its teacher, arm: gats_test, above: teacher_test}
  - {text: OVCSD ends above the start, arm: ovcsd_test, above: start_test, by: 10}
  - {text: OVCSD ends above GRPO, arm: ovcsd_test, above: grpo_test, by: 0}
  - {text: Distilling from a hint ends above the start, arm: hinted_test, above: start_test, by: 10}
  - {text: Distilling from a hint ends above GRPO, arm: hinted_test, above: grpo_test, by: 0}
  - {text: OPD-Evolver ends above the start, arm: evolver_test, above: start_test, by: 10}
  - {text: OPD-Evolver ends above GRPO, arm: evolver_test, above: grpo_test, by: 0}
