"""The target model's tensors that heads are built around, as plain torch."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specfleet_runtime.layers.lm_head import LMHeadConfig
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.folder import ADAPTER_CONFIG
from specfleet_runtime.loading.quantization.registry import read_rows
from specfleet_runtime.models import registry


class TargetWeights:
    """Everything is read lazily, so that a bad checkpoint is refused by the runtime's loader, with its messages."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @cached_property
    def config(self) -> dict[str, Any]:
        return registry.config_with_defaults(self.checkpoint)

    @cached_property
    def embeddings(self) -> Tensor:
        return self.checkpoint.read(f"{self.checkpoint.embeddings_name}.weight", self._table_shape)

    def fingerprint(self) -> str:
        """Identifies the model and its adapter, wherever their files lie."""
        checkpoint = self.checkpoint
        model = checkpoint.commit or _digest_of_folder(checkpoint.folder, "config.json")
        adapter = checkpoint.adapter
        if adapter is None:
            return model
        return f"{model}+{adapter.commit or _digest_of_folder(adapter.folder, ADAPTER_CONFIG)}"

    def lm_head_rows(self, token_ids: Tensor) -> Tensor:
        rows = read_rows(self.checkpoint, self.checkpoint.lm_head_name, self._table_shape, token_ids)
        return rows.float() * self._lm_head.logits_multiplier

    def final_norm(self, hidden_states: Tensor) -> Tensor:
        eps = self._lm_head.rms_norm_eps
        weight = self._norm_weight.to(hidden_states.device)
        return torch.nn.functional.rms_norm(hidden_states.float(), hidden_states.shape[1:], weight, eps)

    @cached_property
    def _lm_head(self) -> LMHeadConfig:
        return registry.describe(self.checkpoint).lm_head

    @cached_property
    def _norm_weight(self) -> Tensor:
        return self._lm_head.read_norm_weight(self.checkpoint)

    @property
    def _table_shape(self) -> tuple[int, int]:
        return self.config["vocab_size"], self.config["hidden_size"]


def _digest_of_folder(folder: Path, config_file: str) -> str:
    digest = hashlib.sha256()
    for path in [folder / config_file, *sorted(folder.glob("*.safetensors"))]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
