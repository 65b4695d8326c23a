# On top of alfworld_cpu.yaml, for OVCSD and its SFT start. Short episodes keep both within half an hour.
max_turns: 12
max_new_tokens: 12
