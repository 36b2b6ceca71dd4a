"""The speculative-decoding runtime: server > engine > runner > drafters > models."""
