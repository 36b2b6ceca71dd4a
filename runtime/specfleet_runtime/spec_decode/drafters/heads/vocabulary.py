"""How a head gets from token ids to vectors and back: with matrices of its own, or with its target's."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.embedding import VocabParallelEmbedding
from specfleet_runtime.layers.linear import Linear
from specfleet_runtime.layers.lm_head import LMHead
from specfleet_runtime.layers.norm import RMSNorm
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.padding import pad, padded_width
from specfleet_runtime.models import registry
from specfleet_runtime.models.architecture import Architecture
from specfleet_runtime.models.transformer import Transformer
from specfleet_runtime.spec_decode.drafters.heads.checkpoint import HeadCheckpoint
from specfleet_runtime.spec_decode.drafters.interface import TargetModel


def check_vocab_size(checkpoint: HeadCheckpoint, architecture: Architecture, target: TargetModel) -> None:
    vocab_size = target.checkpoint.config["vocab_size"]
    if architecture.vocab_size != vocab_size:
        raise checkpoint.load_error(
            f"it was made for a vocabulary of {architecture.vocab_size} tokens, and this model's has {vocab_size}"
        )


def load_embedding(
    checkpoint: HeadCheckpoint, hidden_size: int, target: TargetModel, buffers: SharedBuffers
) -> Callable[[Tensor, Tensor], None]:
    """Shares the target's table where it can. A head's own table is usually a copy of that, and a large one."""
    load_config = target.model.load_config
    target_table = target.checkpoint.read(f"{target.checkpoint.embeddings_name}.weight")
    if "embed_tokens.weight" in checkpoint or hidden_size != target.checkpoint.config["hidden_size"]:
        own_table = checkpoint.read("embed_tokens.weight", (len(target_table), hidden_size)).bfloat16()
        if not torch.equal(own_table, target_table.bfloat16()):
            return partial(load_config.kernels.embed, pad(own_table).to(load_config.kernels.device, copy=True))
    return target_embedding(target, buffers)


def target_embedding(target: TargetModel, buffers: SharedBuffers) -> Callable[[Tensor, Tensor], None]:
    if target.model.is_sharded:  # Its table needs every rank, and only the driver runs a head.
        loader = WeightLoader(target.checkpoint, target.model.load_config)
        return VocabParallelEmbedding(registry.describe(target.checkpoint).embedding, loader, buffers)
    # A transformer's `embed` may also compute its layers' own inputs, which a head does not read.
    return target.model.embedding if isinstance(target.model, Transformer) else target.model.embed


class DraftLMHead:
    """A head's final norm, and its own output matrix. That may cover only a part of the target's vocabulary."""

    def __init__(
        self, checkpoint: HeadCheckpoint, loader: WeightLoader, architecture: Architecture, buffers: SharedBuffers
    ) -> None:
        draft_vocab_size = len(checkpoint.read("lm_head.weight"))
        self.target_ids = torch.arange(draft_vocab_size)  # for each id of the draft vocabulary
        if draft_vocab_size != architecture.vocab_size or "d2t" in checkpoint:
            self.target_ids += checkpoint.read("d2t", (draft_vocab_size,)).long()  # "Draft to target" holds offsets.
        if self.target_ids.min() < 0 or self.target_ids.max() >= architecture.vocab_size:
            raise checkpoint.load_error(f"its d2t leads outside the vocabulary of {architecture.vocab_size} tokens")

        self.logits_width = padded_width(draft_vocab_size)
        self._kernels = loader.kernels
        norm_weight = loader.read_vector("norm.weight", architecture.hidden_size)
        self._norm = RMSNorm(norm_weight, architecture.rms_norm_eps, buffers)
        self._linear = Linear.from_checkpoint(loader, "lm_head", draft_vocab_size, architecture.hidden_size)

    def __call__(self, residual: Tensor, logits_indices: Tensor, logits: Tensor) -> None:
        normed = self._norm(len(logits_indices))
        self._kernels.norm(residual, normed, logits_indices)
        self._linear(normed, logits)


def target_lm_head(target: TargetModel, buffers: SharedBuffers) -> LMHead:
    """The target's own, unless that is split over ranks. The driver then loads and quantises a whole one."""
    if isinstance(target.model, Transformer) and not target.model.is_sharded:
        return target.model.lm_head
    loader = WeightLoader(target.checkpoint, target.model.load_config.for_drafter())
    return LMHead(registry.describe(target.checkpoint).lm_head, loader, buffers)
