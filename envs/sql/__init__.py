"""The benchmarks that run on a MySQL server."""
