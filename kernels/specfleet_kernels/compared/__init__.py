"""Compares a back end with the FP32 reference while it runs a real model, one operation at a time.

The reference is given the same inputs that the back end had. So rounding errors do not grow from layer to layer, and a
near tie between two experts cannot send the two down different paths. That keeps the tolerances tight for any model.

Layers of one kind run the same kernels, so only the first few are compared, and only on a sample of each weight's
output features. The time and memory that this takes do not depend on the model's depth. The reference runs on the host.
"""

from specfleet_kernels.compared.backend import ComparedKernels

__all__ = ["ComparedKernels"]
