# For assignment 6: a short run on the arena's training games, tested on the 64 games that it sets aside for tuning.
env: lab/arena/games.py
env_args: {test: tuning}
max_turns: 30
teacher: tiny-alfworld-teacher
lr: 2.0e-4
updates: 8
tasks_per_update: 4
group_size: 8
minibatch_turns: 100000
parallel_episodes: 256
eval_every: 0
eval_samples: 2
