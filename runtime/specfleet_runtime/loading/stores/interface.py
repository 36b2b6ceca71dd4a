"""What the cache needs from a model store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Protocol

CHUNK_BYTES = 2**20
TIMEOUT_SECONDS = 30  # For a connection, and for each read from it.

METADATA_PATTERNS = [
    "config.json",
    "generation_config.json",
    "*token*.json",
    "tokenizer.model",
    "tiktoken.model",
    "chat_template.*",
    "*quant*_config.json",
    "adapter_config.json",
    "modules.json",
]
# Only drafters' heads are ever read from the last two, which are PyTorch's own format.
ALL_WEIGHT_PATTERNS = ["*.safetensors", "*.safetensors.index.json", "medusa_lm_head.pt", "pytorch_model*.bin"]


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_loadable(name: str) -> bool:
    """Whether a file of this name could ever be read. Others, such as a README, are no part of the checkpoint."""
    return matches(name, [*METADATA_PATTERNS, *ALL_WEIGHT_PATTERNS])


class StoreRefusal(Exception):
    """A retry cannot help. The message goes on from the model's name, as in "was not found"."""


class StoreUnavailable(Exception):
    """The store could not be reached, or a transfer broke off."""


@dataclass(frozen=True)
class Blob:
    name: str  # The file's path, or "" for an archive that states none.
    size: int
    key: str  # In hexadecimal. Blobs with the same key have the same bytes.
    read_from: Callable[[int], Iterator[bytes]]  # Yields its bytes from an offset on.
    sha256: str | None = None  # Of its bytes, where the store states it.
    is_archive: bool = False  # It is a tar file, perhaps compressed.


@dataclass(frozen=True)
class Listing:
    commit: str  # Given as a revision, it names exactly these blobs.
    blobs: list[Blob]  # Where archives hold the same path, the later one wins.


class Store(Protocol):
    def resolve(self, revision: str | None) -> Listing: ...
