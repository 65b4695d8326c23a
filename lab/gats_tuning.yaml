# Chooses the learning rates of gats.yaml. Every arm gets the same four, on world 0, which no result is reported on.
title: Learning rates for the GATS table, on world 0
every_run: >
  --env_args '{"world": 0}' --seed $n --eval_every 0 --save_every 0

arms:
  teacher:
    run: baselines.grpo --student tiny-teacher --updates 28 --tasks_per_update 24 --lr 4e-4
    label: the teacher
    repeats: 2
  grpo: &tuned
    run: baselines.grpo --updates 100
    label: GRPO
    repeats: 2
    sweep: {lr: [2e-4, 4e-4, 8e-4, 16e-4]}
  gats: {<<: *tuned, label: GATS, run: gats --updates 100 --teacher $teacher}
  fixed: {<<: *tuned, label: fixed weight, run: gats --updates 100 --teacher $teacher --schedule fixed}
  linear: {<<: *tuned, label: linear, run: gats --updates 100 --teacher $teacher --schedule linear}
  cosine: {<<: *tuned, label: cosine, run: gats --updates 100 --teacher $teacher --schedule cosine}
  step: {<<: *tuned, label: step, run: gats --updates 100 --teacher $teacher --schedule step}
  sod: {<<: *tuned, label: SOD, run: gats --updates 100 --teacher $teacher --schedule sod}
  atod: {<<: *tuned, label: ATOD, run: gats --updates 100 --teacher $teacher --schedule atod}
