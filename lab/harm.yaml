# python -m lab.reproduce harm, from the root of a checkout. It explains one of the arena's results, on its tuning games.
# The rate is that at which GRPO gains from the same start. Arms with --updates 0 only measure a model.
title: Why a far better teacher harms the under-trained start
every_run: >
  --student tiny-alfworld-early --env lab/arena/games.py --env_args.test tuning --max_turns 30 --seed $n --lr 2e-4
  --tasks_per_update 4 --group_size 8 --minibatch_turns 100000 --updates 8 --parallel_episodes 256
  --eval_every 0 --eval_samples 3 --save_every 0

arms:
  start: {label: the start, repeats: 3, run: lab.arena.harm --updates 0}
  teacher: {label: the teacher, repeats: 3, run: lab.arena.harm --updates 0 --student tiny-alfworld-teacher}
  reverse: {label: reverse KL, repeats: 3, run: lab.arena.harm}
  sampled: {label: sampled KL, repeats: 3, run: lab.arena.harm --kl sampled}
  forward: {label: forward KL, repeats: 3, run: lab.arena.harm --kl forward}
  gentle: {label: "reverse KL, a quarter of the rate", repeats: 3, run: lab.arena.harm --lr 5e-5}
  verb: {label: "reverse KL, verbs only", repeats: 3, run: lab.arena.harm --tokens verb}
  others: {label: "reverse KL, all but verbs", repeats: 3, run: lab.arena.harm --tokens others}
  long:
    label: forward KL, 7 times the rollouts in smaller groups and steps
    repeats: 3
    run: lab.arena.harm --kl forward --lr 6e-4 --updates 56 --tasks_per_update 32 --group_size 1 --minibatch_turns 150
  trained: {repeats: 3, run: baselines.grpo --eval_tasks 1}
  grpo: {label: GRPO, repeats: 3, run: lab.arena.harm --updates 0 --student $trained --teacher tiny-alfworld-teacher --max_new_tokens 6}
  habits: {label: "the start with bad habits", repeats: 3, run: lab.arena.harm --updates 0 --student tiny-alfworld}
  habits_reverse: {label: "the same, after reverse KL", repeats: 3, run: lab.arena.harm --student tiny-alfworld}

columns:
  take_in_sight: "`take` with the target in sight, %"
  take_otherwise: "`take` without, %"
  valid_actions: valid actions, %
  teacher_kl: reverse KL x 100

claims:
  - {text: Reverse KL does harm, arm: start, above: reverse, by: 10}
  - {text: Yet it brings the student closer to the teacher (KL x 100), arm: start, above: reverse, by: 0, measure: teacher_kl}
  - {text: It does harm at a quarter of the rate, arm: start, above: gentle, by: 5}
  - {text: The verbs alone do harm, arm: start, above: verb, by: 10}
  - {text: The other tokens do none, arm: start, above: others, at_most: 10}
  - {text: GRPO gains at the same rate, arm: grpo, above: start, by: 5}
  - {text: The same teacher helps a student that spots its target, arm: habits_reverse, above: habits, by: 10}
  - {text: Longer training undoes the harm, arm: long, above: start, by: 0}
