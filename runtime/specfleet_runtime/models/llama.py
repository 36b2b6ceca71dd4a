"""The Llama architecture."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specfleet_kernels import fp8
from specfleet_kernels.interface import ALIGN, Batch, Cache, Normed, Weight
from specfleet_runtime.models.checkpoint import Checkpoint
from specfleet_runtime.models.interface import Build
from specfleet_runtime.models.padding import aligned, aligned_head, pad, pad_heads

ROTARY_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with a sequence's length
QUANTISE_ROWS = {"cpu": 64, "cuda": 4096}  # at a time, to keep the float32 copies small

Config = Any  # a LlamaConfig, whose annotations allow None for fields that it always fills in


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    output: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


class Llama:
    def __init__(self, checkpoint: Checkpoint, build: Build) -> None:
        self.build, self._checkpoint, self._kernels = build, checkpoint, build.kernels
        self._config = config = _supported_config(checkpoint)
        self.context = min(build.context or config.max_position_embeddings, config.max_position_embeddings)
        self.vocab = min(config.vocab_size, checkpoint.token_count)
        self.width, self.logit_width = aligned(config.hidden_size), aligned(config.vocab_size)
        self.kv_heads, self.head_dim = config.num_key_value_heads // build.shard.ranks, aligned_head(config.head_dim)
        self.layers = build.shard.layers or range(config.num_hidden_layers)
        self._fill = config.hidden_size / self.width  # padding dilutes a norm's mean square by this
        self._eps, self._scale = config.rms_norm_eps * self._fill, config.head_dim**-0.5

        device, table_shape = build.kernels.device, (config.vocab_size, config.hidden_size)
        if config.num_hidden_layers - 1 in self.layers:
            name = "model.embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
            self._final_norm, self._head = self._norm("model.norm"), self._matrix(checkpoint.read(name, table_shape))
        if 0 in self.layers:
            self._table = pad(checkpoint.read("model.embed_tokens.weight", table_shape)).to(
                device, torch.bfloat16, copy=True
            )
        self._layers = {index: self._load_layer(f"model.layers.{index}") for index in self.layers}
        self._angles = _angles(config, self.context).to(device)

        heads, inner = (size // build.shard.ranks for size in (config.num_attention_heads, config.intermediate_size))
        self._qkv = torch.zeros(build.rows, heads + 2 * self.kv_heads, self.head_dim, device=device)
        self._squares = torch.zeros(build.rows, self.width // ALIGN, device=device)
        self._weighted, self._attended, self._inner = (
            torch.zeros(build.rows, width, dtype=torch.bfloat16, device=device)
            for width in (self.width, heads * self.head_dim, aligned(inner))
        )

    def embed(self, tokens: Tensor, residual: Tensor) -> None:
        self._kernels.embed(self._table, tokens, residual)

    def layer(self, index: int, residual: Tensor, batch: Batch, cache: Cache) -> None:
        kernels, layer, rows, cached = self._kernels, self._layers[index], len(residual), index - self.layers.start
        qkv, attended, inner = self._qkv[:rows], self._attended[:rows], self._inner[:rows]
        for_attention, for_mlp = self._normed(layer.attention_norm, rows), self._normed(layer.mlp_norm, rows)
        for_next = self._normed(self._layers[index + 1].attention_norm, rows) if index + 1 in self.layers else None
        if index == self.layers.start:  # the others find it left by the layer before
            kernels.norm(residual, for_attention)
        kernels.linear(for_attention, layer.qkv, qkv.flatten(1))
        kernels.rotary_write(qkv, self._angles, batch, cache, cached)
        kernels.attention(qkv, batch, cache, cached, self._scale, attended)
        kernels.linear(attended, layer.output, residual, add=True, norm=for_mlp)
        kernels.linear(for_mlp, layer.gate_up, inner)
        kernels.linear(inner, layer.down, residual, add=True, norm=for_next)

    def head(self, residual: Tensor, picks: Tensor, logits: Tensor) -> None:
        normed = self._normed(self._final_norm, len(picks))
        self._kernels.norm(residual, normed, picks)
        self._kernels.linear(normed, self._head, logits)

    def _normed(self, weight: Tensor, rows: int) -> Normed:
        return Normed(weight, self._eps, self._weighted[:rows], self._squares[:rows])

    def _load_layer(self, prefix: str) -> Layer:
        config, shard = self._config, self.build.shard
        hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim

        def widening(name: str, size: int) -> Tensor:
            return self._checkpoint.read(f"{prefix}.{name}_proj.weight", (size, hidden), rows=shard.share(size))

        def narrowing(name: str, size: int) -> Tensor:
            return self._checkpoint.read(f"{prefix}.{name}_proj.weight", (hidden, size), columns=shard.share(size))

        qkv = (
            pad_heads(widening(f"self_attn.{x}", size), 0, dim)
            for x, size in zip("qkv", (queries, keys, keys), strict=True)
        )
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            qkv=self._matrix(*qkv),
            output=self._matrix(pad_heads(narrowing("self_attn.o", queries), 1, dim)),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self._matrix(widening("mlp.gate", inner), widening("mlp.up", inner), gated=True),
            down=self._matrix(narrowing("mlp.down", inner)),
        )

    def _norm(self, name: str) -> Tensor:
        weight = self._checkpoint.read(f"{name}.weight", (self._config.hidden_size,))
        return pad(weight.float() * self._fill**0.5).to(self._kernels.device)

    def _matrix(self, *parts: Tensor, gated: bool = False) -> Weight:
        if not self.build.fp8:
            return self._kernels.pack(torch.cat([pad(part).bfloat16() for part in parts]), None, gated)
        device = self._kernels.device
        blocks = (block for part in parts for block in pad(part).to(device).split(QUANTISE_ROWS[device.type]))
        data, scales = zip(*map(fp8.quantise, blocks), strict=True)
        return self._kernels.pack(torch.cat(data), torch.cat(scales), gated)


def _supported_config(checkpoint: Checkpoint) -> Config:
    try:
        config: Config = LlamaConfig.from_dict(checkpoint.config)
    except Exception as error:  # transformers' validators share no base class
        raise checkpoint.fault(f"config.json is invalid ({' '.join(str(error).split())})") from error
    rotary = config.rope_parameters
    unsupported = {
        "biases": config.attention_bias or config.mlp_bias,
        f"the activation {config.hidden_act!r}": config.hidden_act != "silu",
        f"the rotary scaling {rotary['rope_type']!r}": rotary["rope_type"] not in ROTARY_TYPES,
        f"heads of {config.head_dim} elements": config.head_dim > 256 or config.head_dim % 2,
    }
    if found := [feature for feature, present in unsupported.items() if present]:
        raise checkpoint.fault(f"it uses {' and '.join(found)}, for which there is no support")
    return config


def _angles(config: Config, context: int) -> Tensor:
    dim, rotary = config.head_dim, config.rope_parameters
    if rotary["rope_type"] == "default":
        rates, gain = 1.0 / rotary["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
    else:
        rates, gain = ROPE_INIT_FUNCTIONS[rotary["rope_type"]](config)
    # In float64: float32's vectorised and scalar cosines differ, which would make the table depend on its length.
    turns = torch.outer(torch.arange(context).float(), rates).double()
    return pad_heads((torch.cat([turns.cos(), turns.sin()], 1) * gain).float(), 1, dim).contiguous()
