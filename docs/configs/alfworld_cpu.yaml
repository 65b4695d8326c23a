# Real ALFWorld games on a CPU: a growing chat of bare commands, with no reasoning and no list of commands.
student: SmolLM2-135M
env: alfworld
env_args: {reasoning: false, admissible: false, train_splits: [train, valid_train]}
history: all
max_turns: 25
max_new_tokens: 16
precision: bf16  # on a CPU without bf16 instructions, fp32 is faster
micro_batch_tokens: 2048
gradient_checkpointing: false
parallel_episodes: 32
eval_tasks: 0
eval_samples: 1
