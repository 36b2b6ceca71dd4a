"""The sizes of a recurrent head, and the tensors that it stores. `training/recurrent.py` defines what they compute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from specfleet_runtime.loading.padding import padded_width

NORM_EPS = 1e-6
MAX_STATE_SIZE = 1024
DRAFT_TOKENS_PER_STATE_ELEMENT = 8  # This gives the output matrix about a third of a head's weights.


@dataclass(frozen=True)
class RecurrentConfig:
    """The fields are named as in config.json."""

    vocab_size: int
    hidden_size: int
    state_size: int
    draft_vocab_size: int

    @classmethod
    def for_target(cls, vocab_size: int, hidden_size: int, draft_vocab_size: int | None = None) -> Self:
        state_size = min(padded_width(hidden_size // 2), MAX_STATE_SIZE)
        default_draft_vocab_size = min(DRAFT_TOKENS_PER_STATE_ELEMENT * state_size, vocab_size)
        return cls(vocab_size, hidden_size, state_size, draft_vocab_size or default_draft_vocab_size)

    @property
    def intermediate_size(self) -> int:
        return 2 * self.state_size

    @property
    def num_weights(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "hidden_scaler.means": (self.hidden_size,),
            "hidden_scaler.scales": (self.hidden_size,),
            "hidden_proj.weight": (self.state_size, self.hidden_size),
            "token_scaler.means": (self.hidden_size,),
            "token_scaler.scales": (self.hidden_size,),
            "token_proj.weight": (self.state_size, self.hidden_size),
            "token_proj.bias": (self.state_size,),
            "state_proj.weight": (self.state_size, self.state_size),
            "gate_up_proj.weight": (2 * self.intermediate_size, self.state_size),
            "down_proj.weight": (self.state_size, self.intermediate_size),
            "target_ids": (self.draft_vocab_size,),
            "lm_head_weight": (self.draft_vocab_size, self.state_size),
            "lm_head_bias": (self.draft_vocab_size,),
            # A drafter does not read these two. Training goes on from them.
            "output_proj.weight": (self.hidden_size, self.state_size),
            "output_scale": (1,),
        }

    def find_fault(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Why these tensors are not those of such a head, or None if they are."""
        shapes = self.tensor_shapes()
        if missing := shapes.keys() - tensors.keys():
            return f"its weights lack {min(missing)}"
        if unknown := tensors.keys() - shapes.keys():
            return f"it has the unknown tensor {min(unknown)!r:.60}"

        for name, shape in shapes.items():
            tensor = tensors[name]
            dtype = torch.int64 if name == "target_ids" else torch.bfloat16
            if tuple(tensor.shape) != shape:
                return f"{name} has the shape {list(tensor.shape)}, but this model needs {list(shape)}"
            if tensor.dtype != dtype:
                return f"{name} is stored as {tensor.dtype}, and must be {dtype}"

            lowest, highest = map(float, tensor.aminmax())
            if not (math.isfinite(lowest) and math.isfinite(highest)):
                return f"{name} has values that are not finite"
            if name.endswith("scales") and lowest <= 0:
                return f"{name} has values that are not above 0"
            if name == "target_ids" and not 0 <= lowest <= highest < self.vocab_size:
                return f"its target_ids lead outside the vocabulary of {self.vocab_size} tokens"
        return None
