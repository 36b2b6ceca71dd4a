"""An untrained DFlash head, stated in plain torch from the paper, and written in each of the published layouts."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, scaled_dot_product_attention, silu

NUM_HEADS = 4
NUM_KV_HEADS = 2
HEAD_DIM = 32
INTERMEDIATE_SIZE = 80
ROPE_THETA = 1e4
EPS = 1e-6
MASK_TOKEN_ID = 257
BLOCK_SIZE = 8


@dataclass
class RandomDflash:
    hidden_size: int
    vocab_size: int
    target_layer_ids: tuple = (0, 2, 3)  # It reads their outputs.
    windows: tuple = (None, None)  # for each layer. A layer with a window is causal.
    has_bias: bool = False
    draft_vocab_size: int | None = None  # If given, it has an output matrix of its own.
    weights: dict = field(init=False)

    def __post_init__(self):
        generator = torch.Generator().manual_seed(0)
        self.weights = {}
        for name, shape in self._shapes().items():
            values = torch.randn(shape, generator=generator)
            if len(shape) == 2:
                values *= shape[1] ** -0.5
            else:
                values = 0.3 * values + name.endswith("weight")
            self.weights[name] = values.bfloat16().float()
        self.target_ids = torch.randperm(self.vocab_size, generator=generator)[: self.draft_vocab_size].sort().values

    def write_as_authors(self, folder, num_target_layers, /, **changes):
        dflash_config = {"mask_token_id": MASK_TOKEN_ID, "target_layer_ids": list(self.target_layer_ids)}
        config = self._layer_config() | {
            "architectures": ["DFlashDraftModel"],
            "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
            "block_size": BLOCK_SIZE,
            "dflash_config": dflash_config,
            "num_target_layers": num_target_layers,
        }
        return self._write(folder, config | changes, {})

    def write_as_speculators(self, folder, **changes):
        config = {
            "architectures": ["DFlashSpeculator"],
            "speculators_model_type": "dflash",
            "speculators_config": {"algorithm": "dflash", "verifier": {"name_or_path": "target"}},
            "transformer_layer_config": self._layer_config() | {"model_type": "llama"},
            "aux_hidden_state_layer_ids": [layer + 1 for layer in self.target_layer_ids],
            "block_size": BLOCK_SIZE,
            "draft_vocab_size": self.draft_vocab_size,
            "mask_token_id": MASK_TOKEN_ID,
            "sliding_window_non_causal": False,
            "target_hidden_size": None,
        }
        is_drafted = torch.isin(torch.arange(self.vocab_size), self.target_ids)
        offsets = self.target_ids - torch.arange(len(self.target_ids))
        return self._write(folder, config | changes, {"d2t": offsets, "t2d": is_drafted})

    @torch.no_grad()
    def logits(self, target, text, block_size):
        """For each row of the block that starts at the text's last token. `target` is a model of transformers."""
        states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        features = torch.cat([states[layer + 1][0] for layer in self.target_layer_ids], 1)
        context = self._norm("hidden_norm", self._linear("fc", features))

        x = target.get_input_embeddings()(torch.tensor([text[-1]] + [MASK_TOKEN_ID] * (block_size - 1)))
        for index, window in enumerate(self.windows):
            layer = f"layers.{index}"
            x = x + self._attend(f"{layer}.self_attn", context, self._norm(f"{layer}.input_layernorm", x), window)
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gated = silu(self._linear(f"{layer}.mlp.gate_proj", normed)) * self._linear(f"{layer}.mlp.up_proj", normed)
            x = x + self._linear(f"{layer}.mlp.down_proj", gated)

        x = self._norm("norm", x)
        return self._linear("lm_head", x) if self.draft_vocab_size else target.lm_head(x)

    def _attend(self, name, context, block, window):
        rows = torch.cat([context, block])
        queries, keys, values = (
            self._linear(f"{name}.{part}_proj", rows).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1) for part in "qkv"
        )
        queries = _rotate(self._norm(f"{name}.q_norm", queries))[:, len(context) :]
        keys = _rotate(self._norm(f"{name}.k_norm", keys))

        distances = torch.arange(len(context), len(rows))[:, None] - torch.arange(len(rows))
        is_seen = None if window is None else (distances >= 0) & (distances < window)
        attended = scaled_dot_product_attention(queries, keys, values, is_seen, enable_gqa=True)
        return self._linear(f"{name}.o_proj", attended.transpose(0, 1).flatten(1))

    def _linear(self, name, x):
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name, x):
        return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.weights[f"{name}.weight"]

    def _shapes(self):
        size = self.hidden_size
        shapes = {"fc.weight": (size, len(self.target_layer_ids) * size)}
        shapes |= {"hidden_norm.weight": (size,), "norm.weight": (size,)}
        if self.draft_vocab_size:
            shapes["lm_head.weight"] = (self.draft_vocab_size, size)

        attention = dict.fromkeys("kv", (NUM_KV_HEADS * HEAD_DIM, size))
        attention |= {"q": (NUM_HEADS * HEAD_DIM, size), "o": (size, NUM_HEADS * HEAD_DIM)}
        layer = {f"self_attn.{part}_proj.weight": shape for part, shape in attention.items()}
        if self.has_bias:
            layer |= {f"self_attn.{part}_proj.bias": shape[:1] for part, shape in attention.items()}
        layer |= {f"self_attn.{part}_norm.weight": (HEAD_DIM,) for part in "qk"}
        layer |= {f"mlp.{part}_proj.weight": (INTERMEDIATE_SIZE, size) for part in ("gate", "up")}
        layer["mlp.down_proj.weight"] = (size, INTERMEDIATE_SIZE)
        layer |= {f"{part}_layernorm.weight": (size,) for part in ("input", "post_attention")}
        for index in range(len(self.windows)):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes

    def _layer_config(self):
        window = max(self.windows, key=bool)
        return {
            "model_type": "qwen3",
            "attention_bias": self.has_bias,
            "attention_dropout": 0.0,
            "head_dim": HEAD_DIM,
            "hidden_act": "silu",
            "hidden_size": self.hidden_size,
            "intermediate_size": INTERMEDIATE_SIZE,
            "layer_types": ["sliding_attention" if window else "full_attention" for window in self.windows],
            "max_position_embeddings": 512,
            "max_window_layers": len(self.windows),
            "num_attention_heads": NUM_HEADS,
            "num_hidden_layers": len(self.windows),
            "num_key_value_heads": NUM_KV_HEADS,
            "rms_norm_eps": EPS,
            "rope_scaling": None,
            "rope_theta": ROPE_THETA,
            "sliding_window": window,
            "tie_word_embeddings": False,
            "use_sliding_window": window is not None,
            "vocab_size": self.vocab_size,
        }

    def _write(self, folder, config, other_tensors):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        tensors = {name: weight.bfloat16() for name, weight in self.weights.items()}
        save_file(tensors | other_tensors, folder / "model.safetensors")
        return folder


def _rotate(heads):
    """Takes [heads, positions, HEAD_DIM]. Element i and the one half a head after it turn as a complex number."""
    angles = torch.outer(torch.arange(heads.shape[1]), ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
    turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)
