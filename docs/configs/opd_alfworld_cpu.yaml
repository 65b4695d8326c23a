# On top of alfworld_cpu.yaml, for baselines.opd. Few and short episodes, since a core scores about 20 tokens a second at 1.7B.
teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct
precision: fp32
updates: 26
tasks_per_update: 3
max_turns: 3
lr: 5.0e-5
eval_every: 0
eval_tasks: 8
eval_temperature: 1.0
