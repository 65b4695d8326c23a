"""The lab: the tiny models, the script that makes them, and the experiments behind every table."""
