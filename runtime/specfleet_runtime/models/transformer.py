"""The decoder that every family is a case of."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specfleet_kernels.interface import SPAN, Batch, Cache
from specfleet_runtime.models.architecture import Architecture, Family
from specfleet_runtime.models.attention import Attention
from specfleet_runtime.models.buffers import Buffers, Norm
from specfleet_runtime.models.checkpoint import Checkpoint
from specfleet_runtime.models.head import EMBEDDINGS, Head
from specfleet_runtime.models.interface import Build
from specfleet_runtime.models.loader import Loader
from specfleet_runtime.models.mlp import Dense, Mixture
from specfleet_runtime.models.padding import aligned, aligned_head, pad
from specfleet_runtime.models.rotary import Rotary

# What a model reads at start, to find the typical size of its activations. More text changes little.
SAMPLE = """The harbour opened in 1874. "Why so late?" asked Maria.

def mean(xs):
    return sum(xs) / len(xs)

Water expands when it freezes, which is why ice floats on a lake in winter."""
SAMPLE_TOKENS = 36  # at most a page


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Dense | Mixture


class Transformer:
    def __init__(self, family: Family, checkpoint: Checkpoint, build: Build) -> None:
        shape, loader = Architecture(family, checkpoint), Loader(checkpoint, build)
        buffers = Buffers(replace(build, rows=max(build.rows, SAMPLE_TOKENS)))
        _check_room(loader, shape)
        self.build, self._kernels = replace(build, fp8=build.fp8 or loader.format.fp8), build.kernels
        self.context = min(build.context or shape.context, shape.context)
        self.vocab = min(shape.vocab, checkpoint.token_count)
        self.width, self.logit_width = aligned(shape.hidden), aligned(shape.vocab)
        self.kv_heads, self.head_dim = shape.kv_heads // build.shard.ranks, aligned_head(shape.head_dim)
        self.layers = build.shard.layers or range(shape.layers)

        # The largest tensors come first, while there is room to spare for their copies.
        if shape.layers - 1 in self.layers:
            self._head = Head(loader, shape, buffers)
            loader.release()
        if 0 in self.layers:
            self._table = _load_table(loader, shape)
        rotary = Rotary(shape, self.context, build.kernels)
        layers: Iterator[Layer] = (_load_layer(loader, shape, index, rotary, buffers) for index in self.layers)
        loader.sampling = build.shard.ranks == 1 and len(self.layers) == shape.layers  # a part cannot run by itself
        if loader.sampling:
            layers = self._calibrated(layers, [*checkpoint.tokenizer.encode(SAMPLE).ids, *range(SAMPLE_TOKENS)])
        self._layers = dict(enumerate(layers, self.layers.start))
        loader.release()

    def embed(self, tokens: Tensor, residual: Tensor) -> None:
        self._kernels.embed(self._table, tokens, residual)

    def layer(self, index: int, residual: Tensor, batch: Batch, cache: Cache) -> None:
        layer, rows = self._layers[index], len(residual)
        for_attention, for_mlp = layer.attention_norm(rows), layer.mlp_norm(rows)
        for_next = self._layers[index + 1].attention_norm(rows) if index + 1 in self.layers else None
        if index == self.layers.start:  # the others find it left by the layer before
            self._kernels.norm(residual, for_attention)
        layer.attention(for_attention, residual, for_mlp, batch, cache, index - self.layers.start)
        layer.mlp(for_mlp, residual, for_next, batch)

    def head(self, residual: Tensor, picks: Tensor, logits: Tensor) -> None:
        self._head(residual, picks, logits)

    def _calibrated(self, layers: Iterator[Layer], tokens: list[int]) -> Iterator[Layer]:
        """Takes the sample through each layer as it is loaded. What this finds depends on the weights alone."""
        kernels, rows = self._kernels, SAMPLE_TOKENS
        cache = kernels.allocate(1, 1, self.kv_heads, self.head_dim, False)
        places = torch.arange(rows, dtype=torch.int32, device=kernels.device)
        starts = places.new_tensor([*range(0, rows, SPAN), rows])
        batch = Batch(places, torch.ones_like(places), places, starts, places.new_zeros(len(starts) - 1, 1))
        residual = torch.zeros(rows, self.width, device=kernels.device)
        self.embed(places.new_tensor(tokens[:rows]) % self.vocab, residual)
        for layer in layers:
            kernels.norm(residual, layer.attention_norm(rows))
            layer.attention(layer.attention_norm(rows), residual, layer.mlp_norm(rows), batch, cache, 0)
            layer.attention.calibrate(rows)
            layer.mlp(layer.mlp_norm(rows), residual, None, batch)
            yield layer
        self._head.calibrate(residual[1:].cpu())


def _check_room(loader: Loader, shape: Architecture) -> None:
    """From config.json alone, so before any weight is downloaded."""
    build, fp8 = loader.build, loader.build.fp8 or loader.format.fp8
    needed = shape.weight_bytes(build.shard, fp8, build.fp8)
    if build.room is None or needed <= (room := build.room()):
        return
    where = "memory" if build.kernels.device.type == "cpu" else "the GPU's memory"
    advice = "" if fp8 else f" ({shape.weight_bytes(build.shard, True, True) / 2**30:.2f} with fp8 weights)"
    raise loader.checkpoint.fault(
        f"its weights need {needed / 2**30:.2f} GiB{advice}, and {max(room, 0) / 2**30:.2f} GiB of {where} is free"
    )


def _load_table(loader: Loader, shape: Architecture) -> Tensor:
    stored = loader.checkpoint.read(f"{EMBEDDINGS}.weight", (shape.vocab, shape.hidden))
    if stored.dtype == torch.float8_e4m3fn:
        raise loader.checkpoint.fault("its embedding table is quantised, for which there is no support")
    table = pad(stored).to(loader.build.kernels.device, torch.bfloat16, copy=True)
    return table if shape.embedding_gain == 1 else table.mul_(shape.embedding_gain)


def _load_layer(loader: Loader, shape: Architecture, index: int, rotary: Rotary, buffers: Buffers) -> Layer:
    prefix, layout = f"model.layers.{index}", shape.family.experts

    def norm(name: str) -> Norm:
        return Norm(loader.vector(f"{prefix}.{name}.weight", shape.hidden), shape.eps, buffers)

    return Layer(
        norm("input_layernorm"),
        Attention(loader, f"{prefix}.self_attn", shape, rotary, buffers, shape.window(index)),
        norm("post_attention_layernorm"),
        Mixture(loader, f"{prefix}.{layout.block}", shape, buffers, layout)
        if layout and shape.has_experts(index)
        else Dense(loader, f"{prefix}.mlp", shape, buffers),
    )
