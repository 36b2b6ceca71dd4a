"""The files of a draft head. Unlike a model's, they have no tokenizer, go by several names, and may be pickled."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_runtime.loading import hub
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.quantization.registry import declared_formats

FORMAT_VERSION = 1  # of the heads that Specfleet trains; public ones state none
MODEL_WEIGHT_FILES = [["model*.safetensors"], ["pytorch_model*.bin"]]


class HeadCheckpoint(Checkpoint):
    def __init__(
        self, settings: DrafterSettings, weight_files: list[list[str]], renamed_prefixes: dict[str, str]
    ) -> None:
        """`weight_files` has a list of glob patterns for each layout. The first layout that matches is used."""
        self.name = settings.source
        self._drafter_type = settings.type
        self._weight_files = weight_files
        self._renamed_prefixes = renamed_prefixes
        self._used_names: set[str] = set()

        snapshot = hub.fetch(self.name, settings.revision, weights=False)
        self.folder = snapshot.folder
        self.commit = snapshot.commit
        self.config = self._parse_file("config.json", lambda path: {**json.loads(path.read_bytes())})
        version = self.config.get("specfleet_format", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise self.load_error(f"it has format {version!r}, from a later release of Specfleet")
        if declared_formats(self).quantized_formats:  # This comes before the weights are downloaded.
            raise self.load_error("it is already quantised, and heads must be stored in 16 or 32 bits")

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self:
            raise self.load_error(f"its weights lack {name}")
        tensor = self.tensors[name]
        if shape is not None and tuple(tensor.shape) != shape:
            raise self.load_error(f"{name} has the shape {list(tensor.shape)}, but this model needs {list(shape)}")
        if tensor.element_size() == 1:
            raise self.load_error(f"{name} is stored as {tensor.dtype}, and heads must be stored in 16 or 32 bits")
        self._used_names.add(name)
        return tensor

    def nested_config(self, key: str) -> dict[str, Any]:
        """An object within config.json, without its nulls. It is empty if there is none."""
        nested = self.config.get(key) or {}
        if not isinstance(nested, dict):
            raise self.load_error(f"{key} in config.json is not an object")
        return {name: value for name, value in nested.items() if value is not None}

    def require_values(self, config: dict[str, Any], supported_values: dict[str, Any]) -> None:
        """Refuses a key of which only one value is supported, and which has another."""
        for key, supported in supported_values.items():
            if config.get(key) not in (None, supported):
                raise self.load_error(f"it has {key} = {config[key]!r:.40}, and only {supported!r} is supported")

    def unused_names(self) -> list[str]:
        """The tensors that have not been read."""
        return [name for name in self.tensors if name not in self._used_names]

    def load_error(self, cause: str) -> StartError:
        return StartError(f"Drafter {self.name!r} cannot be loaded as {self._drafter_type}: {cause}.")

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for path in self._fetch_weight_files():
            parse = load_file if path.suffix == ".safetensors" else _load_pickled
            for name, tensor in self._parse_file(path.name, parse).items():
                tensors[self._rename(name)] = tensor
        return tensors

    def _fetch_weight_files(self) -> list[Path]:
        for patterns in self._weight_files:
            hub.fetch(self.name, self.commit, weights=True, patterns=patterns)
            paths = sorted(path for pattern in patterns for path in self.folder.glob(pattern))
            if paths:
                return paths
        raise self.load_error(f"it has none of {', '.join(patterns[0] for patterns in self._weight_files)}")

    def _rename(self, name: str) -> str:
        for stored_prefix, prefix in self._renamed_prefixes.items():
            if name.startswith(stored_prefix):
                return prefix + name.removeprefix(stored_prefix)
        return name


def _load_pickled(path: Path) -> dict[str, Tensor]:
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(saved, dict):
        raise ValueError("it holds no tensors by name")
    return {str(name): tensor for name, tensor in saved.items() if isinstance(tensor, Tensor) and tensor.dim() > 0}
