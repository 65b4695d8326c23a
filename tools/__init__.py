"""What a person looks at: the report of a run, a comparison of runs, and playing an environment."""
