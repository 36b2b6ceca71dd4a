"""What a pod writes in a checkpoint, and reads from a continuation.

A checkpoint is one line of JSON. It is made of arrays that leave out their trailing defaults, since a gateway holds one
for every step of every stream. Only pods of one fingerprint read each other's, so the format may change in any release.
"""

import hashlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from pydantic import NonNegativeInt, TypeAdapter, ValidationError
from pydantic_core import to_json

from specfleet_protocol.errors import RequestError

NONCE_BYTES = 16
CANNOT_CONTINUE = "cannot_continue"


class SavedLogprob(NamedTuple):
    value: float | None
    top_logprobs: tuple[tuple[NonNegativeInt, float], ...]


class Progress(NamedTuple):
    """The tokens behind one completion's delta."""

    choice: NonNegativeInt
    token_ids: tuple[NonNegativeInt, ...]
    num_cached_tokens: NonNegativeInt = 0  # Only a completion's first has it.
    # Those of the delta's last tokens, if a later event will report them. A prefill would not compute them again.
    logprobs: tuple[SavedLogprob, ...] = ()


class Origin(NamedTuple):
    """What the first pod of a stream has settled."""

    fingerprint: str
    request_digest: str
    created: NonNegativeInt


class Checkpoint(NamedTuple):
    completions: tuple[Progress, ...]
    origin: Origin | None = None  # Only the first has it.


_CHECKPOINT = TypeAdapter(Checkpoint)


def new_nonce() -> str:
    return secrets.token_hex(NONCE_BYTES)


@dataclass(frozen=True)
class ResumeOptions:
    """All that makes two attempts at a request give the same response. Without a gateway, the server makes it up."""

    nonce: str = field(default_factory=new_nonce)
    created: int = field(default_factory=lambda: int(time.time()))
    writes_checkpoints: bool = False
    checkpoints: Sequence[Checkpoint] = ()  # Only a continuation has any.

    def random_digits(self, purpose: str) -> str:
        """32 hex digits. Those for one purpose say nothing about those for another, so an id does not give a seed."""
        return hashlib.blake2s(f"{self.nonce} {purpose}".encode(), digest_size=16).hexdigest()


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    completions = [
        progress if progress.num_cached_tokens or progress.logprobs else (progress.choice, progress.token_ids)
        for progress in checkpoint.completions
    ]
    return to_json((completions, checkpoint.origin) if checkpoint.origin else (completions,))


def decode_checkpoints(data: bytes, fingerprint: str) -> list[Checkpoint]:
    """Raises a `RequestError` unless a pod with this fingerprint has written them."""
    checkpoints = []
    for line in data.split(b"\n")[:-1]:
        try:
            checkpoints.append(_CHECKPOINT.validate_json(line))
        except ValidationError:
            raise cannot_continue("its checkpoints are damaged, or from another release") from None
        origin = checkpoints[0].origin
        if origin is None or origin.fingerprint != fingerprint:
            raise cannot_continue("it began on a server with other weights, code, settings or processors")
    if not (checkpoints and data.endswith(b"\n")):
        raise cannot_continue("its checkpoints are cut short")
    return checkpoints


def cannot_continue(reason: str) -> RequestError:
    return RequestError(f"The stream cannot be continued here: {reason}.", HTTPStatus.CONFLICT, code=CANNOT_CONTINUE)
