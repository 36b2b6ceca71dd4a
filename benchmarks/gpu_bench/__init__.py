"""Measures the GPU path against its targets, on random weights in real shapes. See `docs/gpu-benchmark.md`."""
