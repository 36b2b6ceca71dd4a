"""A checkpoint's configuration, vocabulary and tensors."""

import hashlib
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_runtime.models import hub, shards


class Checkpoint:
    """Opening one downloads its description alone, so that a wrong choice of model is refused before its weights."""

    wanted: tuple[str, ...] = ("",)  # how the tensors' names start that will be read; other files are left alone

    def __init__(self, name: str, revision: str | None = None) -> None:
        snapshot = hub.fetch(name, revision, weights=False)
        self.name, self.folder, self.commit = name, snapshot.folder, snapshot.commit
        self.config: dict[str, Any] = self._open("config.json", lambda path: {**json.loads(path.read_bytes())})
        self.tokenizer = tokenizer = self._open("tokenizer.json", lambda path: Tokenizer.from_file(str(path)))
        self.words: dict[str, int] = tokenizer.get_vocab(with_added_tokens=False)
        self.token_count: int = max(tokenizer.get_vocab().values()) + 1

    @property
    def commits(self) -> dict[str, str]:
        return {self.name: self.commit} if self.commit else {}

    @cached_property
    def words_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.words, sort_keys=True).encode()).hexdigest()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """The tensor is mapped: only the parts that are used take memory, and only while it lives."""
        if name not in self:
            raise self.fault(f"its weights lack {name}")
        stored = self._tensors[name]
        if stored.dtype not in shards.DTYPES:
            raise self.fault(f"{name} is stored as {stored.dtype}, and those supported are: {', '.join(shards.DTYPES)}")
        if shape not in (None, stored.shape):
            raise self.fault(f"{name} has the shape {list(stored.shape)}, but config.json implies {list(shape or ())}")
        return stored.map()

    def fault(self, cause: str) -> StartError:
        return StartError(f"Model {self.name!r} cannot be loaded: {cause}.")

    @cached_property
    def _tensors(self) -> dict[str, shards.Stored]:
        """Every file is checked before any weight is read."""
        hub.fetch(self.name, self.commit, weights=True, patterns=[shards.SINGLE, shards.INDEX])
        files = [shards.SINGLE]
        if (self.folder / shards.INDEX).exists() and not (self.folder / shards.SINGLE).exists():
            files = self._open(shards.INDEX, lambda index: shards.list_files(index, self.wanted))
            hub.fetch(self.name, self.commit, weights=True, patterns=files)
        return {name: stored for file in files for name, stored in self._open(file, shards.list_tensors).items()}

    def _open(self, file: str, parse: Callable[[Path], Any]) -> Any:
        if not (self.folder / file).is_file():
            raise self.fault(f"it has no {file}")
        try:
            return parse(self.folder / file)
        except Exception as error:  # tokenizers raises nothing narrower
            raise self.fault(f"{file} is damaged or cut short ({' '.join(str(error).split())})") from error
