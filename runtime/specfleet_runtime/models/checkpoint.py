"""A checkpoint's configuration, vocabulary and tensors."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_runtime.models import hub

EVERYTHING = slice(None)


class Checkpoint:
    """Opening one downloads its description alone, so that a wrong choice of model is refused before its weights."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        snapshot = hub.fetch(name, revision, weights=False)
        self.name, self.folder, self.commit = name, snapshot.folder, snapshot.commit
        self.config: dict[str, Any] = self._open("config.json", lambda path: json.loads(path.read_bytes()))
        tokenizer = self._open("tokenizer.json", lambda path: Tokenizer.from_file(str(path)))
        self.words: dict[str, int] = tokenizer.get_vocab(with_added_tokens=False)
        self.token_count: int = max(tokenizer.get_vocab().values()) + 1

    def read(self, name: str, shape: tuple[int, ...], rows: slice = EVERYTHING, columns: slice = EVERYTHING) -> Tensor:
        if name not in self._files:
            raise self.fault(f"its weights lack {name}")
        # Opened anew for each tensor: the pages of a mapped file count as our memory until it is closed.
        with safe_open(self._files[name], "pt") as file:
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape:
                raise self.fault(f"{name} has the shape {stored.get_shape()}, but config.json implies {list(shape)}")
            return stored[(rows, columns)[: len(shape)]]

    def fault(self, cause: str) -> StartError:
        return StartError(f"Model {self.name!r} cannot be loaded: {cause}.")

    @cached_property
    def _files(self) -> dict[str, Path]:
        paths = sorted(hub.fetch(self.name, self.commit, weights=True).folder.glob("model*.safetensors"))
        if not paths:
            raise self.fault("it has no model*.safetensors file")
        return {name: path for path in paths for name in self._open(path.name, lambda p: safe_open(p, "pt").keys())}

    def _open(self, file: str, parse: Callable[[Path], Any]) -> Any:
        if not (self.folder / file).is_file():
            raise self.fault(f"it has no {file}")
        try:
            return parse(self.folder / file)
        except Exception as error:  # tokenizers raises nothing narrower
            raise self.fault(f"{file} is damaged or cut short ({error})") from error
