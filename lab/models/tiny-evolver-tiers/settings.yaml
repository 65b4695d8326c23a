# What this model brings as a --student, in place of a script's LAPTOP values.
keep_trajectories: true
max_context: 4096
