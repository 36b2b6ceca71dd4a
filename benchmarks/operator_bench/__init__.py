"""The operator's benchmarks. Each exits with status 1 if it misses its target, and prints its figure last."""
