"""A checkpoint's configuration, tokenizer and tensors."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from torch import Tensor

from specfleet_api.pod import StartError
from specfleet_runtime.loading import hub, tensor_names
from specfleet_runtime.loading.adapter.lora import LoraAdapter
from specfleet_runtime.loading.folder import cannot_load, check_is_language_model, one_line, text_config
from specfleet_runtime.loading.safetensors_files import (
    DTYPES,
    INDEX_FILE,
    PACKED_DTYPES,
    SINGLE_FILE,
    StoredTensor,
    list_tensors,
    read_index,
)
from specfleet_runtime.loading.tensor_names import EMBEDDINGS, LM_HEAD
from specfleet_runtime.loading.tokenizer import load_tokenizer

CONFIG_FILE = "config.json"
FOUR_BIT_SUFFIXES = ("blocks", "qweight", "weight_packed", "weight_scale_2")  # Each 4-bit matrix has one of these.

T = TypeVar("T")


class CheckpointConfig:
    """A checkpoint's config.json and the folder that it lies in. That is enough to describe and size a model."""

    file_prefix = ""  # A config named `x-config.json` has its companion files under `x-` too.
    # All of a multimodal checkpoint's config.json. Its `config` is then only the part about the text model.
    wrapper_config: Mapping[str, Any] = MappingProxyType({})
    adapter: LoraAdapter | None = None

    def __init__(self, name: str, folder: Path, config_file: str = CONFIG_FILE) -> None:
        self.name = name
        self.folder = folder
        self.file_prefix = config_file.removesuffix(CONFIG_FILE)
        if config_file == CONFIG_FILE:
            check_is_language_model(name, folder)
        stored = self._parse_file(config_file, lambda path: {**json.loads(path.read_bytes())})
        self.config: dict[str, Any] = text_config(stored)
        if self.config is not stored:
            self.wrapper_config = stored

    def attach_adapter(self, name: str, revision: str | None) -> None:
        self.adapter = LoraAdapter(name, revision, self.config)
        if self.adapter.changes_tables:  # It was trained with a change to one of them, or with different changes.
            self.config["tie_word_embeddings"] = False

    def load_error(self, cause: str) -> StartError:
        return cannot_load(self.name, cause)

    def indexed_tensor_names(self) -> list[str] | None:
        """The plain names in the index of the weights, or None if the folder has no index."""
        file = self.file_prefix + INDEX_FILE
        if not (self.folder / file).is_file():
            return None
        return [tensor_names.plain_name(name) for name in self._parse_file(file, read_index)]

    def _parse_file(self, file: str, parse: Callable[[Path], Any]) -> Any:
        path = self.folder / file
        if not path.is_file():
            raise self.load_error(f"it has no {file}")
        try:
            return parse(path)
        except Exception as error:  # The parsers' errors share no base class.
            raise self.load_error(f"{file} is damaged or cut short ({one_line(error)})") from error


class Checkpoint(CheckpointConfig):
    """Opening one downloads only its small files, so that a wrong choice of model is refused before its weights come.

    The weights are downloaded when a tensor is first asked for. A pipeline stage sets `needed_prefixes` before then.
    Tensors go by their plain names (see `tensor_names`), and those of a multimodal checkpoint's towers are left out.
    """

    needed_prefixes: tuple[str, ...] = ("",)  # A file is downloaded if the name of a tensor in it starts with one.

    def __init__(self, name: str, revision: str | None = None) -> None:
        snapshot = hub.fetch(name, revision, weights=False)
        super().__init__(name, snapshot.folder)
        self.commit = snapshot.commit

        self.tokenizer = load_tokenizer(name, self.folder).backend_tokenizer
        self.vocab: dict[str, int] = self.tokenizer.get_vocab(with_added_tokens=False)
        self.tokenizer_vocab_size: int = max(self.tokenizer.get_vocab().values(), default=0) + 1

    @property
    def commits(self) -> dict[str, str]:
        """The hub commit by the model's name. It is empty for a local folder."""
        return {self.name: self.commit} if self.commit else {}

    @cached_property
    def vocab_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.vocab, sort_keys=True).encode()).hexdigest()

    @property
    def embeddings_name(self) -> str:
        """A checkpoint with tied embeddings may store the shared matrix under either name."""
        return self._resolve_tied_name(EMBEDDINGS, tied_to=LM_HEAD)

    @property
    def lm_head_name(self) -> str:
        """As in transformers, a head that is stored is used, even if config.json says that it is tied."""
        return self._resolve_tied_name(LM_HEAD, tied_to=EMBEDDINGS)

    def listed_tensor_names(self) -> Collection[str]:
        """The names of the model's tensors. If it has an index, no file of weights is downloaded for this."""
        return [name for name in self._all_names if not self._is_for_prediction(name)]

    def stored_tensor_names(self) -> Collection[str]:
        """The names of the model's tensors that the needed files really hold. This downloads those files."""
        return [name for name in self._tensors if not self._is_for_prediction(name)]

    def prediction_tensor_names(self) -> Collection[str]:
        """The names in the multi-token prediction layers that are stored with the model, which only drafters read."""
        return [name for name in self._all_names if self._is_for_prediction(name)]

    def download_prediction_layers(self) -> None:
        """Until this is called, files that hold only prediction layers are left on the hub."""
        if self._index is not None:
            self._tensors.update(self._open_files({self._index[name] for name in self.prediction_tensor_names()}))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """The tensor is memory-mapped: only the parts that are used take memory, and only while it lives."""
        if name not in self:
            raise self.load_error(f"its weights lack {name}")

        stored = self._tensors[name]
        if stored.dtype not in DTYPES and not (stored.dtype in PACKED_DTYPES and self._is_of_4_bit_matrix(name)):
            raise self.load_error(f"{name} is stored as {stored.dtype}, and those supported are: {', '.join(DTYPES)}")
        if shape is not None and shape != stored.shape:
            raise self.load_error(f"{name} has the shape {list(stored.shape)}, but config.json implies {list(shape)}")
        return stored.map()

    def peek(self, name: str) -> Tensor:
        """The tensor, for its type and shape alone. No adapter is merged into it."""
        return self.read(name)

    def _is_of_4_bit_matrix(self, name: str) -> bool:
        matrix = name.rpartition(".")[0]
        return any(f"{matrix}.{suffix}" in self for suffix in FOUR_BIT_SUFFIXES)

    def _resolve_tied_name(self, name: str, tied_to: str) -> str:
        if not self.config.get("tie_word_embeddings"):
            return name
        for candidate in (name, tied_to):
            if f"{candidate}.weight" in self._all_names:
                return candidate
        return EMBEDDINGS

    @cached_property
    def _index(self) -> dict[str, str] | None:
        """The file of each tensor, or None if one file has them all."""
        hub.fetch(self.name, self.commit, weights=True, patterns=[SINGLE_FILE, INDEX_FILE])
        if (self.folder / SINGLE_FILE).exists() or not (self.folder / INDEX_FILE).exists():
            return None
        return self._by_plain_name(self._parse_file(INDEX_FILE, read_index))

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        """Every needed file is validated here, before any weight is read."""
        if self._index is None:
            return self._by_plain_name(self._parse_file(SINGLE_FILE, list_tensors))
        needed = [name for name in self.listed_tensor_names() if name.startswith(self.needed_prefixes)]
        return self._open_files({self._index[name] for name in needed})

    @property
    def _all_names(self) -> Collection[str]:
        return self._tensors.keys() if self._index is None else self._index.keys()

    def _open_files(self, files: Collection[str]) -> dict[str, StoredTensor]:
        hub.fetch(self.name, self.commit, weights=True, patterns=sorted(files))
        tensors: dict[str, StoredTensor] = {}
        for file in sorted(files):
            tensors |= self._parse_file(file, list_tensors)
        return self._by_plain_name(tensors)

    def _by_plain_name(self, stored: dict[str, T]) -> dict[str, T]:
        renamed: dict[str, T] = {}
        for stored_name, value in stored.items():
            if self.wrapper_config and tensor_names.is_in_tower(stored_name):
                continue
            name = tensor_names.plain_name(stored_name)
            if name in renamed:
                raise self.load_error(f"its weights have {name} under two names, of which one is {stored_name}")
            renamed[name] = value
        return renamed

    def _is_for_prediction(self, name: str) -> bool:
        return tensor_names.is_in_prediction_layer(name, self.config)
