"""An input of its own for each layer, as in Gemma 4 E2B and E4B.

A token's inputs are a row of a second embedding table, plus a projection of its ordinary embedding. They are computed
once for all the layers. Each layer ends with a small MLP whose up projection is that layer's part of them.

Every tensor rank holds all of these weights. The inputs stay in a buffer, so all the layers must be in one stage.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_kernels.interface import GELU_TANH, WIDTH_ALIGNMENT, DeferredNorm
from specfleet_runtime.layers.buffers import SharedBuffers
from specfleet_runtime.layers.embedding import TABLE_DTYPE
from specfleet_runtime.layers.linear import load_linear
from specfleet_runtime.layers.norm import NoNorm, PostNorm, read_norm_weight
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.weight_spec import LinearSpec, MatrixSpec

TABLE = "model.embed_tokens_per_layer.weight"
PROJECTION = "model.per_layer_model_projection"
PROJECTION_NORM = "model.per_layer_projection_norm"
INPUTS_BUFFER = "per-layer inputs"


@dataclass(frozen=True)
class PerLayerEmbeddingConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    width: int  # of one layer's input
    rms_norm_eps: float

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.vocab_size, self.num_layers * self.width

    def projection(self) -> LinearSpec:
        return LinearSpec((MatrixSpec(PROJECTION, self.num_layers * self.width, self.hidden_size),), quantizable=False)

    def vector_names(self) -> list[str]:
        return [TABLE, f"{PROJECTION_NORM}.weight"]


class PerLayerEmbedding:
    def __init__(self, config: PerLayerEmbeddingConfig, loader: WeightLoader, buffers: SharedBuffers) -> None:
        self._config = config
        self._kernels = loader.kernels
        device = self._kernels.device

        stored = loader.checkpoint.read(TABLE, config.table_shape)
        if stored.dtype.itemsize == 1:
            raise loader.checkpoint.load_error(f"{TABLE} is quantised, for which there is no support")
        self.table = stored.to(device, TABLE_DTYPE, copy=True)
        self._embeddings = NoNorm(config.hidden_size, buffers)
        self._projection = load_linear(loader, "", config.projection())
        self._norm_weight = read_norm_weight(loader, PROJECTION_NORM, config.width).to(device)

        self._projected = buffers.get("per-layer projections", config.num_layers * config.width)
        self._inputs = buffers.get(INPUTS_BUFFER, config.num_layers * config.width)

    def __call__(self, tokens: Tensor, embeddings: Tensor) -> None:
        config = self._config
        num_tokens = len(tokens)
        projected = self._projected[:num_tokens]
        inputs = self._inputs[:num_tokens]

        self._kernels.embed(self.table, tokens, inputs, multiplier=config.width**0.5)
        self._kernels.norm(embeddings, self._embeddings(num_tokens))
        self._projection(self._embeddings.output(num_tokens), projected)
        # The model divides the projection by the square root of the hidden size, which only the epsilon can see.
        eps = config.rms_norm_eps * config.hidden_size
        self._kernels.add_normalized(
            projected.view(-1, config.width), self._norm_weight, eps, inputs.view(-1, config.width), scale=2**-0.5
        )


@dataclass(frozen=True)
class PerLayerMLPConfig:
    embedding: PerLayerEmbeddingConfig
    layer_index: int
    post_norm: str = "post_per_layer_input_norm"

    def linears(self) -> list[LinearSpec]:
        width = self.embedding.width
        hidden_size = self.embedding.hidden_size
        gate = MatrixSpec("per_layer_input_gate", num_outputs=width, num_inputs=hidden_size)
        down = MatrixSpec("per_layer_projection", num_outputs=hidden_size, num_inputs=width)
        return [LinearSpec((gate,)), LinearSpec((down,))]

    def unsupported_features(self) -> list[str]:
        width = self.embedding.width
        return [f"inputs of {width} elements for each layer"] if width <= 0 or width % WIDTH_ALIGNMENT else []


class PerLayerMLP:
    def __init__(
        self, config: PerLayerMLPConfig, loader: WeightLoader, prefix: str, buffers: SharedBuffers, post_norm: PostNorm
    ) -> None:
        embedding = config.embedding
        self._kernels = loader.kernels
        self._first_column = config.layer_index * embedding.width
        self.input_norm = NoNorm(embedding.hidden_size, buffers)
        self._gate_proj, self._down_proj = (load_linear(loader, prefix, spec) for spec in config.linears())
        self._post_norm = post_norm

        self._inputs = buffers.get(INPUTS_BUFFER, embedding.num_layers * embedding.width)
        self._gates = buffers.get("per-layer gates", embedding.width)
        self._intermediate = buffers.get("intermediate", embedding.width, dtype=torch.bfloat16)

    def __call__(self, residual: Tensor, next_norm: DeferredNorm | None) -> None:
        """`input_norm` must be filled already."""
        num_tokens = len(residual)
        gates = self._gates[:num_tokens]
        intermediate = self._intermediate[:num_tokens]

        self._gate_proj(self.input_norm.output(num_tokens), gates)
        self._kernels.activate(gates, self._inputs[:num_tokens], self._first_column, GELU_TANH, intermediate)
        self._down_proj(intermediate, self._post_norm.partial[:num_tokens])
        self._post_norm.add_to(residual, next_norm)
