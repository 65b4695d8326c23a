# For assignment 5: train in world 1, and test on a stream of all 96 chores of world 101.
env: mix
env_args:
  train: {env: chores, env_args: {world: 1, mistakes: 6}}
  test: {env: chores, env_args: {world: 101, mistakes: 6}, splits: [train, test]}
eval_samples: 2
