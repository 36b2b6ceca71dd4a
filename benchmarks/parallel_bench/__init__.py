"""The speed, memory and failure targets of tensor and pipeline parallelism, on a CPU."""
