"""Reads an EAGLE-3 head's config.json, in each of the layouts that training tools write."""

from dataclasses import dataclass
from typing import Any

from specfleet_runtime.spec_decode.drafters.heads.checkpoint import HeadCheckpoint

LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"
NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "layer_types")
# Only one value of each of these keys is supported. It is also the default.
SUPPORTED_VALUES = {
    "speculators_model_type": "eagle3",
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
    "parallel_draft_step": 1,
}
DEFAULT_FIRST_LAYER = 2


@dataclass(frozen=True)
class Eagle3Config:
    llama_config: dict[str, Any]  # the keys that describe its decoder layer
    hidden_state_layers: tuple[int, ...]  # the target's layers whose inputs it reads
    sliding_window: int | None
    norm_flags: frozenset[str]  # those of `NORM_FLAGS` that are set


def default_hidden_state_layers(num_target_layers: int) -> tuple[int, ...]:
    """The authors' choice of an early, a middle and a late layer, clamped for a very shallow model."""
    layers = (DEFAULT_FIRST_LAYER, num_target_layers // 2, num_target_layers - 3)
    return tuple(min(max(layer, 0), num_target_layers - 1) for layer in layers)


def read_config(checkpoint: HeadCheckpoint, num_target_layers: int) -> Eagle3Config:
    """The speculators library nests the decoder layer's keys, and ModelOpt and SpecForge nest EAGLE's own."""
    eagle_config = checkpoint.nested_config("eagle_config")
    config = checkpoint.config | checkpoint.nested_config("transformer_layer_config") | eagle_config
    checkpoint.require_values(config, SUPPORTED_VALUES)

    norm_flags = frozenset(flag for flag in NORM_FLAGS if config.get(flag))
    if {"norm_before_fc", "fc_norm"} <= norm_flags:
        raise checkpoint.load_error("it has both norm_before_fc and fc_norm, which exclude each other")

    eagle_keys = (LAYER_IDS_KEY, *NORM_FLAGS, *WINDOW_KEYS, *SUPPORTED_VALUES)
    return Eagle3Config(
        llama_config={key: value for key, value in config.items() if key not in eagle_keys},
        hidden_state_layers=_hidden_state_layers(checkpoint, config, eagle_config, num_target_layers),
        sliding_window=_sliding_window(checkpoint, config),
        norm_flags=norm_flags,
    )


def _hidden_state_layers(
    checkpoint: HeadCheckpoint, config: dict[str, Any], eagle_config: dict[str, Any], num_target_layers: int
) -> tuple[int, ...]:
    """The authors number hidden states by the layer that they enter, and ModelOpt and SpecForge by the one they leave.

    So the authors' first layer, 2, is 1 in `eagle_config`. Some heads have the authors' numbers there all the same. As
    in SGLang, the first number tells which it is.
    """
    top_level_ids = checkpoint.config.get(LAYER_IDS_KEY)
    stored_ids = top_level_ids or config.get(LAYER_IDS_KEY) or list(default_hidden_state_layers(num_target_layers))
    if not (isinstance(stored_ids, list) and all(type(layer) is int for layer in stored_ids)):
        raise checkpoint.load_error(f"{LAYER_IDS_KEY} in config.json is not a list of layers")

    layers = stored_ids
    if eagle_config.get(LAYER_IDS_KEY) and not top_level_ids:
        offset = 0 if min(stored_ids) == DEFAULT_FIRST_LAYER else 1
        layers = [layer + offset for layer in sorted(stored_ids)]
    if min(stored_ids) < 0 or max(layers) > num_target_layers:
        raise checkpoint.load_error(f"it reads the layers {stored_ids}, and this model has {num_target_layers}")
    return tuple(layers)


def _sliding_window(checkpoint: HeadCheckpoint, config: dict[str, Any]) -> int | None:
    layer_types = config.get("layer_types")
    window = config.get("sliding_window")
    if not layer_types:
        has_window = bool(window) and config.get("use_sliding_window") is not False
    elif isinstance(layer_types, list) and layer_types[0] in ("full_attention", "sliding_attention"):
        has_window = layer_types[0] == "sliding_attention"
    else:
        raise checkpoint.load_error(f"it has layer_types = {layer_types!r:.60}, which is not supported")

    if not has_window:
        return None
    if not (type(window) is int and 0 < window < 2**31):
        raise checkpoint.load_error(f"its layer has a window, but sliding_window is {window!r:.20}")
    return window
