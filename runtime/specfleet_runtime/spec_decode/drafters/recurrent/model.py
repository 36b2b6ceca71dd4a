"""A recurrent head on the runtime's kernels. Its weights are replaced in place, so captured graphs stay valid."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from specfleet_kernels.interface import DeferredNorm, Kernels, PackedWeight
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.norm import RMSNorm
from specfleet_runtime.loading.padding import pad, padded_width
from specfleet_runtime.spec_decode.drafters.heads.vocabulary import target_embedding
from specfleet_runtime.spec_decode.drafters.interface import TargetModel
from specfleet_runtime.spec_decode.drafters.recurrent.config import NORM_EPS, RecurrentConfig


class _ReplaceableLinear:
    """A BF16 product. The head is so small that FP8 would save little time, and would draft worse than it scored."""

    def __init__(self, kernels: Kernels, num_outputs: int, num_inputs: int, gated: bool = False) -> None:
        self._kernels = kernels
        self._gated = gated
        packed = self._pack(torch.zeros(num_outputs, num_inputs, dtype=torch.bfloat16))
        self._weight = replace(packed, bias=torch.zeros(padded_width(num_outputs), device=kernels.device))

    def __call__(
        self, x: Tensor | DeferredNorm, out: Tensor, add: bool = False, norm: DeferredNorm | None = None
    ) -> None:
        self._kernels.linear(x, self._weight, out, add, norm)

    def set_weight(self, matrix: Tensor, bias: Tensor | None = None) -> None:
        self._weight.data.copy_(self._pack(matrix).data)
        if bias is not None:
            assert self._weight.bias is not None
            self._weight.bias.copy_(pad(bias.float()))

    def set_weight_after_scaler(self, matrix: Tensor, means: Tensor, scales: Tensor, bias: Tensor | float = 0) -> None:
        """Folds in a step before the product, which subtracts `means` from the inputs and divides them by `scales`."""
        scaled = matrix / scales
        self.set_weight(scaled, bias - scaled.float() @ means.float())

    def _pack(self, matrix: Tensor) -> PackedWeight:
        return self._kernels.pack_weight(pad(matrix).contiguous(), None, self._gated)


class RecurrentModel:
    """Each method that launches kernels can be captured. Indices are int32, and there is one for each row."""

    def __init__(self, config: RecurrentConfig, target: TargetModel, max_rows: int) -> None:
        kernels = target.model.load_config.kernels
        self._kernels = kernels
        hidden_size = config.hidden_size
        state_size = config.state_size

        buffers = SharedBuffers(max_rows, kernels.device)
        self.logits = buffers.get("logits", padded_width(config.draft_vocab_size))
        self._embeddings = buffers.get("embeddings", padded_width(hidden_size))
        self._states = buffers.get("states", state_size)
        self._activated = buffers.get("activated", config.intermediate_size, dtype=torch.bfloat16)
        self._input_norm = RMSNorm(torch.ones(hidden_size), NORM_EPS, buffers, "input norm")
        self._state_norm = RMSNorm(torch.ones(state_size), NORM_EPS, buffers, "state norm")

        self._embed: Callable[[Tensor, Tensor], None] = target_embedding(target, buffers)
        self._hidden_proj = _ReplaceableLinear(kernels, state_size, hidden_size)
        self._token_proj = _ReplaceableLinear(kernels, state_size, hidden_size)
        self._state_proj = _ReplaceableLinear(kernels, state_size, state_size)
        self._gate_up_proj = _ReplaceableLinear(kernels, 2 * config.intermediate_size, state_size, gated=True)
        self._down_proj = _ReplaceableLinear(kernels, state_size, config.intermediate_size)
        self._lm_head = _ReplaceableLinear(kernels, config.draft_vocab_size, state_size)

    def set_weights(self, tensors: Mapping[str, Tensor]) -> None:
        self._hidden_proj.set_weight_after_scaler(
            tensors["hidden_proj.weight"], tensors["hidden_scaler.means"], tensors["hidden_scaler.scales"]
        )
        self._token_proj.set_weight_after_scaler(
            tensors["token_proj.weight"],
            tensors["token_scaler.means"],
            tensors["token_scaler.scales"],
            tensors["token_proj.bias"],
        )
        self._state_proj.set_weight(tensors["state_proj.weight"])
        self._gate_up_proj.set_weight(tensors["gate_up_proj.weight"])
        self._down_proj.set_weight(tensors["down_proj.weight"])
        self._lm_head.set_weight(tensors["lm_head_weight"], tensors["lm_head_bias"])

    def start(self, final_states: Tensor, rows: Tensor) -> None:
        """Makes the first states from these rows of the target's last layer's output."""
        normed_inputs = self._input_norm(len(rows))
        self._kernels.norm(final_states, normed_inputs, rows)
        self._hidden_proj(normed_inputs, self._states[: len(rows)])

    def advance(self, tokens: Tensor, parent_rows: Tensor | None) -> None:
        """Feeds each token to the state in its `parent_rows`, or else in its own row, and fills `logits`."""
        num_rows = len(tokens)
        states = self._states[:num_rows]
        normed_states = self._state_norm(num_rows)
        embeddings = self._embeddings[:num_rows]
        normed_embeddings = self._input_norm(num_rows)
        activated = self._activated[:num_rows]

        self._kernels.norm(states if parent_rows is None else self._states, normed_states, parent_rows)
        self._state_proj(normed_states, states)
        self._embed(tokens, embeddings)
        self._kernels.norm(embeddings, normed_embeddings)
        self._token_proj(normed_embeddings, states, add=True, norm=normed_states)

        self._gate_up_proj(normed_states, activated)
        self._down_proj(activated, states, add=True, norm=normed_states)
        self._lm_head(normed_states, self.logits[:num_rows])
