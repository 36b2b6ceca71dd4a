"""The base of every model family. It reads config.json through transformers, and refuses what it cannot honour."""

import json
from abc import ABC, abstractmethod
from itertools import product
from typing import Any, ClassVar

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specfleet_runtime.layers.attention import AttentionConfig
from specfleet_runtime.layers.block import FeedForwardConfig, TokenMixerConfig
from specfleet_runtime.layers.decoder_layer import DecoderLayerConfig
from specfleet_runtime.layers.embedding import EmbeddingConfig
from specfleet_runtime.layers.lm_head import LMHeadConfig
from specfleet_runtime.layers.moe import MoEConfig
from specfleet_runtime.layers.mtp import MtpConfig
from specfleet_runtime.layers.per_layer_input import PerLayerEmbeddingConfig
from specfleet_runtime.layers.rotary import LongRope, RotaryConfig
from specfleet_runtime.loading.checkpoint import Checkpoint, CheckpointConfig
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.folder import one_line
from specfleet_runtime.models import config_keys
from specfleet_runtime.models.architecture import Architecture
from specfleet_runtime.models.interface import Model
from specfleet_runtime.models.transformer import Transformer

MAX_NUM_LAYERS = 1024
MAX_SIZE = 2**24


class ModelFamily(ABC):
    """A subclass names its keys of config.json, and says from them what each layer is made of."""

    config_class: ClassVar[str]  # the name of the class of transformers that reads config.json

    # config.json must give these, since transformers' default for each is the size of some other model.
    required_keys: ClassVar[tuple[str, ...]] = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    # Where they are given, these must be positive whole numbers.
    size_keys: ClassVar[tuple[str, ...]] = (*required_keys, "head_dim", "max_position_embeddings", "sliding_window")
    # And these must be positive.
    factor_keys: ClassVar[tuple[str, ...]] = ("rms_norm_eps",)

    # What the family honours. Whatever else config.json asks for is refused by name.
    # These keys may have any value. List those that `config_class` does not declare and the family reads or may
    # ignore, those of `OPTIONAL_FEATURES`, and rotary parameters such as `partial_rotary_factor`.
    honored_keys: ClassVar[tuple[str, ...]] = ()
    activation_key: ClassVar[str] = "hidden_act"
    activations: ClassVar[tuple[str, ...]] = config_keys.SILU_NAMES
    supported_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    rotary_scalings: ClassVar[dict[str, tuple[str, ...]]] = config_keys.ROTARY_KEYS  # with the parameters of each
    per_layer_keys: ClassVar[tuple[str, ...]] = ()  # those that `per_layer_config` may set for single layers

    zero_centered_norms: ClassVar[bool] = False  # If so, the layers' norms and the final one multiply by 1 + weight.

    def __init__(self, config: Any) -> None:
        """`config` is an instance of `config_class`."""
        self.config = config
        self._check_ranges()
        self.layer_types: list[str] = getattr(config, "layer_types", None) or []

    @classmethod
    def load(cls, checkpoint: Checkpoint, config: LoadConfig) -> Model:
        return Transformer(cls.describe(checkpoint), checkpoint, config)

    @classmethod
    def describe(cls, checkpoint: CheckpointConfig) -> Architecture:
        stored = checkpoint.config
        num_layers = stored.get("num_hidden_layers")
        if isinstance(num_layers, int) and num_layers > MAX_NUM_LAYERS:  # transformers would make a list of them all.
            raise checkpoint.load_error(f"it has more than {MAX_NUM_LAYERS} layers")

        config_class = getattr(transformers, cls.config_class)
        missing = config_keys.missing_keys(stored, config_class, cls.required_keys)
        if missing:
            raise checkpoint.load_error(f"config.json does not give {' or '.join(missing)}")

        try:
            family = cls(cls.read_config(stored))
            unsupported = family._unhonored_layer_keys(stored) or family.unsupported_features()
            if not unsupported:
                layers = tuple(family.layer(index) for index in range(family.config.num_hidden_layers))
                unsupported = _unsupported_in(layers) or family._unhonored_keys(stored, layers)
            if not unsupported:
                return family._architecture(layers)
        except Exception as error:  # The errors of transformers' validators share no base class.
            raise checkpoint.load_error(f"config.json is invalid ({one_line(error)})") from error
        raise checkpoint.load_error(f"it uses {' and '.join(unsupported)}, for which there is no support")

    @classmethod
    def read_config(cls, stored: dict[str, Any]) -> Any:
        config_class = getattr(transformers, cls.config_class)
        # This makes a copy, since transformers edits the nested objects.
        return config_class.from_dict(json.loads(json.dumps(stored), object_hook=_decode_special_float))

    @property
    def head_dim(self) -> int:
        config = self.config
        head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return head_dim

    @abstractmethod
    def attention(self, layer_index: int) -> TokenMixerConfig: ...

    @abstractmethod
    def mlp(self, layer_index: int) -> FeedForwardConfig: ...

    def layer(self, layer_index: int) -> DecoderLayerConfig:
        return DecoderLayerConfig(
            hidden_size=self.config.hidden_size,
            rms_norm_eps=self.config.rms_norm_eps,
            attention=self.attention(layer_index),
            mlp=self.mlp(layer_index),
            rotary=self.rotary(layer_index),
            zero_centered_norms=self.zero_centered_norms,
        )

    def embedding(self) -> EmbeddingConfig:
        return EmbeddingConfig(self.config.vocab_size, self.config.hidden_size)

    def per_layer_embedding(self) -> PerLayerEmbeddingConfig | None:
        return None

    def lm_head(self) -> LMHeadConfig:
        config = self.config
        return LMHeadConfig(
            config.vocab_size, config.hidden_size, config.rms_norm_eps, zero_centered_norm=self.zero_centered_norms
        )

    def rotary(self, layer_index: int) -> RotaryConfig:
        return self.make_rotary(self.config, self.head_dim)

    def make_rotary(self, config: Any, head_dim: int, layer_type: str | None = None) -> RotaryConfig:
        """`layer_type` is for a config whose `rope_parameters` has an entry for each type of layer."""
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        if parameters["rope_type"] == "default":
            rotary_dim = int(head_dim * parameters.get("partial_rotary_factor", 1))
            exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
            inv_freq = 1.0 / parameters["rope_theta"] ** exponents
            attention_factor = 1.0
        else:
            inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, layer_type=layer_type)
            # YaRN's own code applies this key, though transformers ignores it.
            attention_factor *= parameters.get("attn_factor") or 1.0

        long_rope = None
        if parameters["rope_type"] == "longrope":
            short_len = parameters["original_max_position_embeddings"]
            long_inv_freq, _ = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=short_len + 1, layer_type=layer_type)
            long_rope = LongRope(short_len, tuple(long_inv_freq.tolist()))
        frequencies = tuple(inv_freq.tolist())
        return RotaryConfig(
            head_dim, frequencies, attention_factor, config.max_position_embeddings, long_rope=long_rope
        )

    def mtp(self) -> MtpConfig | None:
        """The multi-token prediction layer that the family's checkpoints may hold, for the `mtp` drafter."""
        return None

    def ignored_tensors(self) -> tuple[str, ...]:
        """Regular expressions for the whole names of tensors that the family's checkpoints hold and do not need."""
        return ()

    def unsupported_features(self) -> list[str]:
        """What the keys of `config_class` ask for and the family cannot do, as phrases that complete "it uses ..."."""
        features = [
            f"{description} ({key})"
            for key, description in config_keys.OPTIONAL_FEATURES.items()
            if self.option(key) and key not in self.honored_keys
        ]
        activation = getattr(self.config, self.activation_key)
        if activation not in self.activations:
            features.append(f"the activation {activation!r} ({self.activation_key})")

        for parameters in self._rope_parameter_sets():
            if parameters["rope_type"] not in self.rotary_scalings:
                features.append(f"the rotary scaling {parameters['rope_type']!r}")
            if parameters.get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in self.honored_keys:
                features.append("a partial rotation (partial_rotary_factor)")

        other_layer_types = set(self.layer_types) - set(self.supported_layer_types)
        if other_layer_types:
            features.append(f"layers of the kinds {sorted(other_layer_types)} (layer_types)")
        return list(dict.fromkeys(features))

    def implied_values(self, layers: tuple[DecoderLayerConfig, ...]) -> dict[str, list[Any]]:
        """Keys that `config_class` does not declare, with the values that describe what this model does anyway."""
        attentions = [layer.attention for layer in layers if isinstance(layer.attention, AttentionConfig)]
        mixtures = [layer.mlp for layer in layers if isinstance(layer.mlp, MoEConfig)]
        has_qk_norm = any(attention.qk_norm is not None for attention in attentions)
        has_qkv_bias = any(attention.has_qkv_bias for attention in attentions)
        return {
            "use_qk_norm": [has_qk_norm],
            "qk_layernorm": [has_qk_norm],
            "qkv_bias": [has_qkv_bias],
            "attention_bias": [False, has_qkv_bias],
            "use_sliding_window": [self.option("sliding_window") is not None],
            "norm_topk_prob": [mixtures[0].renormalize] if mixtures else [False, True],
            "layer_norm_eps": [self.config.rms_norm_eps],
            "layer_norm_epsilon": [self.config.rms_norm_eps],
            "hidden_act": [*self.activations],
            "hidden_activation": [*self.activations],
        }

    def option(self, key: str, default: Any = None) -> Any:
        """A key that `config_class` declares. A stray key of another family means nothing to transformers or to us."""
        value = getattr(self.config, key) if hasattr(type(self.config), key) else None
        return default if value is None else value

    def sliding_window(self, layer_index: int) -> int | None:
        """Without `layer_types`, a window applies to every layer."""
        if self.layer_types and self.layer_types[layer_index] != "sliding_attention":
            return None
        window: int | None = self.option("sliding_window")
        return window

    def _architecture(self, layers: tuple[DecoderLayerConfig, ...]) -> Architecture:
        return Architecture(
            hidden_size=self.config.hidden_size,
            vocab_size=self.config.vocab_size,
            num_heads=self.config.num_attention_heads,
            max_model_len=self.config.max_position_embeddings,
            rms_norm_eps=self.config.rms_norm_eps,
            tie_word_embeddings=self.config.tie_word_embeddings,
            embedding=self.embedding(),
            layers=layers,
            lm_head=self.lm_head(),
            ignored_tensors=self.ignored_tensors(),
            mtp=self.mtp(),
            per_layer_embedding=self.per_layer_embedding(),
        )

    def _rope_parameter_sets(self) -> list[dict[str, Any]]:
        """The model's one set of rotary parameters, or a set for each type of layer."""
        parameters = self.config.rope_parameters
        if "rope_type" in parameters:
            return [parameters]
        return [parameters[layer_type] for layer_type in dict.fromkeys(self.layer_types)]

    def _check_ranges(self) -> None:
        configs = self.config.per_layer_config if self.config.is_heterogeneous else [self.config]
        for config, key in product(configs, self.size_keys):
            size = getattr(config, key, None)
            if size is not None and not (type(size) is int and 0 < size <= MAX_SIZE):
                raise ValueError(f"{key} is {size!r:.20}, which is under 1, over {MAX_SIZE} or no whole number")
        for key in self.factor_keys:
            factor = self.option(key, 1.0)
            if not 0 < factor < MAX_SIZE:
                raise ValueError(f"{key} is {factor!r:.20}, and must be above 0 and under {MAX_SIZE}")

    def _unhonored_layer_keys(self, stored: dict[str, Any]) -> list[str]:
        keys = {key for overrides in (stored.get("per_layer_config") or {}).values() for key in overrides}
        return [f"{key:.40} in per_layer_config" for key in sorted(keys - set(self.per_layer_keys))]

    def _unhonored_keys(self, stored: dict[str, Any], layers: tuple[DecoderLayerConfig, ...]) -> list[str]:
        """The keys of config.json that ask for other arithmetic than this family's."""
        other_keys = {key: value for key, value in stored.items() if key not in self.honored_keys}
        implied = self.implied_values(layers)
        found = config_keys.unhonored_keys(other_keys, type(self.config), implied, self.config.max_position_embeddings)
        for parameters in self._rope_parameter_sets():
            honored_keys = (*self.rotary_scalings[parameters["rope_type"]], *self.honored_keys)
            found += config_keys.unhonored_rotary_keys(stored, parameters, honored_keys)

        if self.option("sliding_window") is None and "sliding_attention" in self.layer_types:
            found.append("sliding_attention in layer_types with no sliding_window")
        # Where its config class lacks `layer_types`, transformers gives every layer of a mixture the window.
        ignores_layer_types = not hasattr(type(self.config), "layer_types") and any(x.has_experts for x in layers)
        if ignores_layer_types and self.option("sliding_window") is not None and "full_attention" in self.layer_types:
            found.append("a sliding_window in only some layers of a mixture (layer_types)")
        return list(dict.fromkeys(found))


def _decode_special_float(value: dict[str, Any]) -> Any:
    """transformers saves infinity as `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _unsupported_in(layers: tuple[DecoderLayerConfig, ...]) -> list[str]:
    features = [feature for layer in dict.fromkeys(layers) for feature in layer.unsupported_features()]
    return list(dict.fromkeys(features))
