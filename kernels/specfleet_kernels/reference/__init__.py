"""The operations in plain torch, one row at a time: the definition that the other back ends are tested against."""

from specfleet_kernels.reference.attention import apply_bias_and_norm, apply_rope, hadamard, widen_cos_sin
from specfleet_kernels.reference.backend import ReferenceKernels
from specfleet_kernels.reference.kv_cache import allocate_cache, read_cache
from specfleet_kernels.reference.matmul import dequantize_weight

__all__ = [
    "ReferenceKernels",
    "allocate_cache",
    "apply_bias_and_norm",
    "apply_rope",
    "dequantize_weight",
    "hadamard",
    "read_cache",
    "widen_cos_sin",
]
