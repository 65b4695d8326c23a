# For baselines.grpo on one core: sums and differences of two numbers. An answer among other text gets partial credit.
student: SmolLM2-360M
env: reasoning_gym
env_args: {name: chain_sum, reasoning: false, config: {max_terms: 2, max_digits: 2}}
updates: 8
tasks_per_update: 6
max_new_tokens: 16
lr: 1.0e-5
gradient_checkpointing: false
eval_every: 0
eval_tasks: 96
eval_samples: 1
eval_temperature: 0
save_every: 0
