"""The counter-based generator behind sampling: a token's noise depends on the seed, its position and its id alone."""

import hashlib
import struct

import torch
from torch import Tensor

# An xorshift-multiply mixer of 32 bits, applied twice with half of the key before each.
SHIFTS = (16, 15, 16)
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
UNIFORM_BITS = 23  # (bits + 0.5) / 2**23 is exact in float32, and strictly inside (0, 1)


def key(seed: int, position: int, choice: int = 0) -> tuple[int, int]:
    """Two signed 32-bit words that select the noise for the token at `position` of one of a request's answers."""
    return struct.unpack("<ii", hashlib.blake2b(struct.pack("<qii", seed, position, choice), digest_size=8).digest())


def gumbel(keys: Tensor, vocab: int) -> Tensor:
    """int32 [rows, 2] to float32 [rows, vocab]."""
    words = keys.long() & 0xFFFFFFFF
    bits = torch.arange(vocab, device=keys.device)
    for half in range(2):
        bits = _mix(bits ^ words[:, half, None])
    uniform = ((bits >> (32 - UNIFORM_BITS)).float() + 0.5) * 2.0**-UNIFORM_BITS
    return -torch.log(-torch.log(uniform))


def _mix(bits: Tensor) -> Tensor:
    for shift, multiplier in zip(SHIFTS, MULTIPLIERS, strict=False):
        bits = ((bits ^ (bits >> shift)) * multiplier) & 0xFFFFFFFF
    return bits ^ (bits >> SHIFTS[-1])
