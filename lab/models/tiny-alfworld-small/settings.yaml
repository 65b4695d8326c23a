# What this model brings as a --student, in place of a script's LAPTOP values, which are for chores.
env: alfworld
env_args: {engine: python, reasoning: false, admissible: false, train_splits: [train, valid_train]}
max_turns: 30
max_new_tokens: 6
history: all
updates: 40
lr: 2.0e-4
eval_tasks: 140
eval_samples: 1
teacher: tiny-alfworld-teacher
teacher_updates: 0
pi: action
