"""A learned head's weights at one time, and the bytes in which they travel between pods."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from specfleet_api.stats import Improvement
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.models import registry
from specfleet_runtime.spec_decode.drafters.heads.checkpoint import FORMAT_VERSION
from specfleet_runtime.spec_decode.drafters.recurrent.config import RecurrentConfig

FINGERPRINT_TENSOR = "target_fingerprint"


class BadSnapshot(Exception):
    """The message says why, as a clause about the drafter."""


@dataclass(frozen=True)
class Snapshot:
    tensors: Mapping[str, Tensor]  # on the host
    weights: bytes = b""  # A head that the engine loaded at start is passed on to nobody, and has none.
    digest: str = ""  # of `weights`
    improvement: Improvement | None = None  # if it was learned here


def target_fingerprint(checkpoint: Checkpoint) -> Tensor:
    """Tells models apart by their vocabulary and final norm, which do not depend on the precision that they run in."""
    norm_weight = registry.describe(checkpoint).lm_head.read_norm_weight(checkpoint)
    digest = hashlib.sha256(f"{FORMAT_VERSION} {checkpoint.vocab_digest}".encode() + norm_weight.numpy().tobytes())
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def digest_of(weights: bytes) -> str:
    return hashlib.sha256(weights).hexdigest()


def serialize(tensors: Mapping[str, Tensor], fingerprint: Tensor) -> bytes:
    return safetensors.torch.save({**tensors, FINGERPRINT_TENSOR: fingerprint})


def deserialize(weights: bytes, config: RecurrentConfig, fingerprint: Tensor) -> dict[str, Tensor]:
    try:
        tensors = safetensors.torch.load(weights)
    except (SafetensorError, KeyError, ValueError, RuntimeError):  # The last three are for types that torch lacks.
        raise BadSnapshot("it is damaged, or is not in the safetensors format") from None

    stored_fingerprint = tensors.pop(FINGERPRINT_TENSOR, None)
    is_bytes = stored_fingerprint is not None and stored_fingerprint.dtype == fingerprint.dtype
    if stored_fingerprint is None or not is_bytes or not torch.equal(stored_fingerprint, fingerprint):
        raise BadSnapshot("it was learned for another model, or by another release")
    if fault := config.find_fault(tensors):
        raise BadSnapshot(fault)
    return tensors
