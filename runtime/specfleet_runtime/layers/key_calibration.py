"""Finds from a sample of a layer's queries and keys how to prepare them, so that an FP8 cache changes scores little.

None of the three steps changes what a softmax gives, so a poor sample can only cost precision. An offset shifts all of
a query's scores alike, and a layer's `AttentionSinks` are shifted with them.

- Balancing. Each rotary pair of key elements is scaled to the size of the query's pair, and the query's inversely.
  After the Hadamard transform, a score's error then follows the mean of the pairs' products, and not the largest.
- Centring. What all keys share is subtracted. In pairs that hardly turn, that is a fixed offset, which costs nothing.
  Where much would remain, as with Qwen2's biases, it is a `SharedKeyOffset`, which attention spends time adding back.
- The first token. A sequence's first token draws most of the attention, with a key that hardly depends on the token.
  The offset is nudged so that this key falls exactly on FP8 numbers.

The energy of an element is the mean of its square and that of the element that it rotates with, which no rotation
changes. Sums are numpy's, whose order does not depend on the number of threads.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specfleet_kernels import fp8
from specfleet_kernels.interface import KV_SCALE_BLOCK
from specfleet_kernels.reference import apply_rope, hadamard, widen_cos_sin
from specfleet_runtime.layers.rotary import RotaryEmbedding

FP8_RELATIVE_ERROR = 0.027  # as a root mean square
# An element that is small in the sample may not always be, so this share of its head's median energy is added to it.
ENERGY_FLOOR = 0.05
# A `SharedKeyOffset` is worth its time where a head's scores would be off by this many nats without it,
MAX_SCORE_ERROR = 0.1
# and it would divide that error by at least this.
MIN_ERROR_REDUCTION = 4.0
MAX_SHARED_OFFSET_HEAD_DIM = 256  # A GPU has no room for the factors of wider queries.


class KeyStatistics(NamedTuple):
    """Each is [num_kv_heads, head_dim]. The sample's first token is left out of them."""

    query_energy: np.ndarray  # averaged over the query heads that share a KV head
    mean_key: np.ndarray
    varying_energy: np.ndarray  # of what is left of a key without the mean
    rotating_energy: np.ndarray  # of the part of the mean that turns with the position, which no fixed offset removes


class KeyCalibration(NamedTuple):
    """Each is float32 [num_kv_heads, head_dim], on the host."""

    key_gains: Tensor  # Keys are multiplied by these, and their queries divided.
    key_offsets: Tensor  # as in `QKVTransform`
    shared_mean_key: Tensor | None  # for a `SharedKeyOffset`, if one is needed


def fit(sample_queries: Tensor, sample_keys: Tensor, rotary: RotaryEmbedding, softmax_scale: float) -> KeyCalibration:
    """The samples are [num_tokens, heads, head_dim], unrotated, from the start of a sequence."""
    queries = sample_queries.double().numpy()
    keys = sample_keys.double().numpy()
    statistics = _measure(queries[1:], keys[1:], rotary)
    needs_shared_offset = _needs_shared_offset(statistics, rotary, softmax_scale)

    cached_energy = statistics.varying_energy
    if not needs_shared_offset:
        cached_energy = cached_energy + statistics.rotating_energy
    balance = np.sqrt(np.sqrt(_with_floor(statistics.query_energy) / _with_floor(cached_energy)))
    key_gains = torch.from_numpy(balance).float()
    mean_key = torch.from_numpy(statistics.mean_key * balance).float()
    first_key = torch.from_numpy(keys[0] * balance).float()

    key_offsets = _key_offsets(mean_key, first_key, rotary, needs_shared_offset)
    return KeyCalibration(key_gains, key_offsets, mean_key if needs_shared_offset else None)


def _measure(queries: np.ndarray, keys: np.ndarray, rotary: RotaryEmbedding) -> KeyStatistics:
    num_tokens, num_kv_heads, head_dim = keys.shape
    grouped_queries = queries.reshape(num_tokens, num_kv_heads, -1, head_dim)
    mean_key = keys.mean(0)
    fixed_share = 2 * _energy((rotary.mean_cos_sin.double() / rotary.element_factors).numpy())
    return KeyStatistics(
        query_energy=_energy(grouped_queries).mean((0, 2)),
        mean_key=mean_key,
        varying_energy=_energy(keys - mean_key).mean(0),
        rotating_energy=_energy(mean_key) * (1 - fixed_share).clip(0),
    )


def _needs_shared_offset(statistics: KeyStatistics, rotary: RotaryEmbedding, softmax_scale: float) -> bool:
    if rotary.padded_head_dim > MAX_SHARED_OFFSET_HEAD_DIM:
        return False

    def score_errors(cached_energy: np.ndarray) -> np.ndarray:
        """The expected error of each head's scores, once its keys are balanced, transformed and rounded."""
        products = np.sqrt(statistics.query_energy * cached_energy)
        block_sums = products.reshape(len(products), -1, KV_SCALE_BLOCK).sum(-1)
        errors = FP8_RELATIVE_ERROR * np.sqrt(np.square(block_sums).sum(-1) / KV_SCALE_BLOCK)
        return errors * softmax_scale * rotary.attention_factor**2

    errors_without = score_errors(statistics.varying_energy + statistics.rotating_energy)
    errors_with = score_errors(statistics.varying_energy)
    return bool(((errors_without > MAX_SCORE_ERROR) & (errors_without > MIN_ERROR_REDUCTION * errors_with)).any())


def _key_offsets(mean_key: Tensor, first_key: Tensor, rotary: RotaryEmbedding, has_shared_offset: bool) -> Tensor:
    """What is subtracted from every key just before it is cached."""
    first_cos_sin = widen_cos_sin(rotary.cos_sin_cache[0].cpu(), rotary.padded_head_dim)
    rotated_first_key = apply_rope(first_key, first_cos_sin)
    if has_shared_offset:
        offsets = torch.zeros_like(mean_key)
        rotated_first_key = rotated_first_key - apply_rope(mean_key, first_cos_sin.bfloat16().float())
    else:
        offsets = hadamard(apply_rope(mean_key, rotary.mean_cos_sin))

    cached_first_key = hadamard(rotated_first_key) - offsets
    data, scales = fp8.quantize(cached_first_key.view(-1, KV_SCALE_BLOCK))
    rounding_error = cached_first_key - fp8.dequantize(data, scales).view_as(cached_first_key)
    return offsets + rounding_error


def _energy(x: np.ndarray) -> np.ndarray:
    partners = np.roll(x, x.shape[-1] // 2, -1)
    return (np.square(x) + np.square(partners)) / 2


def _with_floor(energy: np.ndarray) -> np.ndarray:
    return energy + ENERGY_FLOOR * np.median(energy, -1, keepdims=True) + 1e-12
