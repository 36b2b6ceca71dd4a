"""The operations in Triton, for NVIDIA GPUs from Ampere on. `docs/gpu.md` explains how they keep their bits."""
