# python -m lab.reproduce gats. Each `run` follows `python -m`. $n is the world, and $teacher that world's teacher.
# Learning rates are each arm's best in gats_tuning.yaml. All else is the script's LAPTOP table.
title: GATS in the lab
every_run: >
  --env_args '{"world": $n}' --seed $n --eval_every 0 --save_every 0

arms:
  teacher:
    label: the teacher
    run: baselines.grpo --student tiny-teacher --updates 28 --tasks_per_update 24 --lr 4e-4
    repeats: 10
  grpo:
    label: GRPO
    run: baselines.grpo --updates 100 --lr 4e-4
    repeats: 10
    plot: true
  gats:
    label: GATS
    run: gats --teacher $teacher --updates 100 --lr 8e-4
    repeats: 10
    plot: true
  fixed:
    label: fixed weight
    run: gats --teacher $teacher --updates 100 --lr 8e-4 --schedule fixed
    repeats: 10
    plot: true

  linear: {label: linear, repeats: 5, run: gats --teacher $teacher --updates 100 --lr 8e-4 --schedule linear}
  cosine: {label: cosine, repeats: 5, run: gats --teacher $teacher --updates 100 --lr 16e-4 --schedule cosine}
  step: {label: step, repeats: 5, run: gats --teacher $teacher --updates 100 --lr 8e-4 --schedule step}
  sod: {label: SOD, repeats: 5, run: gats --teacher $teacher --updates 100 --lr 16e-4 --schedule sod}
  atod: {label: ATOD, repeats: 5, run: gats --teacher $teacher --updates 100 --lr 8e-4 --schedule atod}

  # As many rollouts as GATS and its teacher together.
  grpo268: {label: longer GRPO, repeats: 5, run: baselines.grpo --updates 268 --lr 4e-4}

  # The gap test: from the GRPO run after 1, 20, 50 and 100 updates, go on with the teacher and without it.
  grpo1: {repeats: 10, run: baselines.grpo --updates 1 --lr 4e-4}
  grpo20: {repeats: 10, run: baselines.grpo --updates 20 --lr 4e-4}
  grpo50: {repeats: 10, run: baselines.grpo --updates 50 --lr 4e-4}
  taught1:
    run: gats --student $grpo1 --config $grpo1/config.yaml --updates 30 --lr 8e-4 --teacher $teacher --schedule fixed
    repeats: 10
  alone1:
    run: baselines.grpo --student $grpo1 --config $grpo1/config.yaml --updates 30 --lr 4e-4
    repeats: 10
  taught20:
    run: gats --student $grpo20 --config $grpo20/config.yaml --updates 30 --lr 8e-4 --teacher $teacher --schedule fixed
    repeats: 10
  alone20:
    run: baselines.grpo --student $grpo20 --config $grpo20/config.yaml --updates 30 --lr 4e-4
    repeats: 10
  taught50:
    run: gats --student $grpo50 --config $grpo50/config.yaml --updates 30 --lr 8e-4 --teacher $teacher --schedule fixed
    repeats: 10
  alone50:
    run: baselines.grpo --student $grpo50 --config $grpo50/config.yaml --updates 30 --lr 4e-4
    repeats: 10
  taught100:
    run: gats --student $grpo --config $grpo/config.yaml --updates 30 --lr 8e-4 --teacher $teacher --schedule fixed
    repeats: 10
  alone100:
    run: baselines.grpo --student $grpo --config $grpo/config.yaml --updates 30 --lr 4e-4
    repeats: 10

claims:
  - {text: GATS beats GRPO from a cold start, arm: gats, above: grpo, by: 10}
  - {text: Letting go beats a fixed weight, arm: gats, above: fixed, by: 5}
  - {text: GATS ends above its teacher, arm: gats, above: teacher, by: 5}
  - {text: GATS against linear, arm: gats, above: linear}
  - {text: GATS against cosine, arm: gats, above: cosine}
  - {text: GATS against step, arm: gats, above: step}
  - {text: GATS against SOD, arm: gats, above: sod}
  - {text: GATS against ATOD, arm: gats, above: atod}
  - {text: GATS against GRPO that gets the teacher's rollouts too, arm: gats, above: grpo268}

gap_test:
  text: Distillation is worth less as the gap closes
  teacher: teacher
  pairs: [[taught1, alone1], [taught20, alone20], [taught50, alone50], [taught100, alone100]]
