"""The model's operations, three times over: a torch reference, Triton kernels and CPU kernels."""
