"""A checkpoint whose tensors come with an adapter merged into them. Nothing that reads it needs to know."""

from collections.abc import Collection
from typing import TypeVar

from torch import Tensor

from specfleet_runtime.loading.adapter.lora import LoraAdapter
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.tensor_names import EMBEDDINGS, LM_HEAD

T = TypeVar("T")


class AdaptedCheckpoint(Checkpoint):
    adapter: LoraAdapter

    def __init__(self, name: str, revision: str | None, adapter: str, adapter_revision: str | None) -> None:
        super().__init__(name, revision)
        self.attach_adapter(adapter, adapter_revision)
        self._unties_tables = self.adapter.model_is_tied and self.adapter.changes_tables

    @property
    def commits(self) -> dict[str, str]:
        return super().commits | ({self.adapter.name: self.adapter.commit} if self.adapter.commit else {})

    def listed_tensor_names(self) -> Collection[str]:
        names = super().listed_tensor_names()
        if missing := self.adapter.tensor_names.difference(names):
            raise self.adapter.load_error(f"it changes {min(missing)}, which the model's weights lack")
        return names

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        return self.adapter.merge(name, super().read(name, shape))

    def peek(self, name: str) -> Tensor:
        return super().read(name)

    def _by_plain_name(self, stored: dict[str, T]) -> dict[str, T]:
        """Tables that the adapter unties both start from the one that is stored."""
        renamed = super()._by_plain_name(stored)
        names = [f"{EMBEDDINGS}.weight", f"{LM_HEAD}.weight"]
        tables = [renamed[name] for name in names if name in renamed]
        if self._unties_tables and tables:
            return dict.fromkeys(names, tables[0]) | renamed
        return renamed


def open_checkpoint(name: str, revision: str | None, adapter: str | None, adapter_revision: str | None) -> Checkpoint:
    if adapter is None:
        return Checkpoint(name, revision)
    return AdaptedCheckpoint(name, revision, adapter, adapter_revision)
