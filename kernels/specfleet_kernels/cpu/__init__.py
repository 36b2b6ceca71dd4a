"""Vectorised, threaded CPU kernels, compiled by numba for the processor that runs them."""
