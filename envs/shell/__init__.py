"""The benchmarks that run commands or code written by a model, and their sandbox."""
