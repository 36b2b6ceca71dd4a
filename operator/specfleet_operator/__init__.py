"""The operator. Each resource is reconciled as observe, decide, act; `worker.py` is where the three meet."""
