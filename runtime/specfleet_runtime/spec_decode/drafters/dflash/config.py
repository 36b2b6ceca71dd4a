"""Reads a DFlash head's config.json, in the layout of its authors (z-lab/dflash) and in that of `speculators`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from specfleet_api.settings import MAX_K
from specfleet_runtime.spec_decode.drafters.heads.checkpoint import HeadCheckpoint

ARCHITECTURES = ("DFlashDraftModel", "DFlashSpeculator")
# Only one value of each of these keys is supported. It is also the default.
SUPPORTED_VALUES = {
    "speculators_model_type": "dflash",
    "use_aux_hidden_state": True,
    "is_neox_style": True,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
}
# DFlash's own keys, which may be at the top level or in `dflash_config`. Any other key in there is refused.
DFLASH_KEYS = (
    "block_size",
    "mask_token_id",
    "sample_from_anchor",
    "target_layer_ids",
    "aux_hidden_state_layer_ids",
    "eagle_aux_hidden_state_layer_ids",
    "num_target_layers",
    "target_hidden_size",
    "draft_vocab_size",
    "causal",
    "is_causal",
    "sliding_window_non_causal",
    "use_swa",
    "swa_window_size",
    *SUPPORTED_VALUES,
)
# The layers are Qwen3's whatever `model_type` says, but these keys do not mean what they do there.
OWN_LAYER_KEYS = ("model_type", "attention_bias", "layer_types", "sliding_window", "use_sliding_window")
LAYER_TYPES = ("full_attention", "sliding_attention")
DEFAULT_SPECULATORS_BLOCK_SIZE = 8


class LayerMask(NamedTuple):
    """What a row of a block attends to in one layer."""

    sliding_window: int | None
    is_causal: bool  # If not, it sees the rows after it too.


@dataclass(frozen=True)
class DflashConfig:
    qwen3_config: dict[str, Any]  # the keys that describe its decoder layers
    layer_masks: tuple[LayerMask, ...]
    has_attention_bias: bool  # on all four projections
    hidden_state_layers: tuple[int, ...]  # the target's layers whose inputs it reads
    block_size: int  # the rows that it was trained on: the last committed token, which is the anchor, and then masks
    mask_token_id: int
    # If so, each row predicts the token after it, the anchor included. Otherwise it predicts the one in its place.
    samples_from_anchor: bool


def read_config(checkpoint: HeadCheckpoint, num_target_layers: int, target_hidden_size: int) -> DflashConfig:
    dflash_config = checkpoint.nested_config("dflash_config")
    layer_config = checkpoint.nested_config("transformer_layer_config")
    config = {key: value for key, value in (layer_config | checkpoint.config).items() if value is not None}
    config |= dflash_config
    _check_is_supported(checkpoint, config, dflash_config)

    for key, actual in (("num_target_layers", num_target_layers), ("target_hidden_size", target_hidden_size)):
        if config.get(key, actual) != actual:
            raise checkpoint.load_error(f"it has {key} = {config[key]!r:.20}, and this model's is {actual}")

    if layer_config:
        config.setdefault("block_size", DEFAULT_SPECULATORS_BLOCK_SIZE)
    num_layers = _whole_number(checkpoint, config, "num_hidden_layers", 1, MAX_K + 1)
    other_keys = (*DFLASH_KEYS, *OWN_LAYER_KEYS, "dflash_config", "transformer_layer_config", "speculators_config")
    return DflashConfig(
        qwen3_config={key: value for key, value in config.items() if key not in other_keys},
        layer_masks=_layer_masks(checkpoint, config, num_layers),
        has_attention_bias=bool(config.get("attention_bias")),
        hidden_state_layers=_hidden_state_layers(checkpoint, config, num_layers, num_target_layers),
        block_size=_whole_number(checkpoint, config, "block_size", 2),
        mask_token_id=_whole_number(checkpoint, config, "mask_token_id", 0),
        samples_from_anchor=bool(config.get("sample_from_anchor")),
    )


def _check_is_supported(checkpoint: HeadCheckpoint, config: dict[str, Any], dflash_config: dict[str, Any]) -> None:
    """Later drafters that build on DFlash have its keys too, so it takes the architecture's name to tell them apart."""
    checkpoint.require_values(config, SUPPORTED_VALUES)
    architectures = checkpoint.config.get("architectures")
    if architectures not in [[name] for name in ARCHITECTURES]:
        raise checkpoint.load_error(f"it has architectures = {architectures!r:.60}, and not {ARCHITECTURES[0]}")
    unknown_keys = [key for key in dflash_config if key not in DFLASH_KEYS]
    if unknown_keys:
        raise checkpoint.load_error(f"it has {min(unknown_keys):.60} in dflash_config, for which there is no support")


def _whole_number(checkpoint: HeadCheckpoint, config: dict[str, Any], key: str, low: int, high: int = 2**31 - 1) -> int:
    value = config.get(key)
    if not (type(value) is int and low <= value <= high):
        raise checkpoint.load_error(f"it has {key} = {value!r:.20}, which is no whole number from {low} to {high}")
    return value


def _hidden_state_layers(
    checkpoint: HeadCheckpoint, config: dict[str, Any], num_layers: int, num_target_layers: int
) -> tuple[int, ...]:
    """The authors number hidden states by the layer that they leave, and `speculators` by the one that they enter."""
    offsets = {"target_layer_ids": 1, "aux_hidden_state_layer_ids": 0, "eagle_aux_hidden_state_layer_ids": 0}
    key = next((key for key in offsets if key in config), "target_layer_ids")
    stored_ids = config.get(key, default_target_layer_ids(num_layers, num_target_layers))
    if not (isinstance(stored_ids, list) and stored_ids and all(type(layer) is int for layer in stored_ids)):
        raise checkpoint.load_error(f"{key} in config.json is not a list of layers")

    layers = tuple(layer + offsets[key] for layer in stored_ids)
    if min(layers) < 0 or max(layers) > num_target_layers:
        raise checkpoint.load_error(f"it reads the layers {stored_ids!r:.60}, and this model has {num_target_layers}")
    return layers


def default_target_layer_ids(num_layers: int, num_target_layers: int) -> list[int]:
    """The authors take one for each layer of the head, spaced evenly from the second to the third from last."""
    if num_layers == 1:
        return [num_target_layers // 2]
    return [round(1 + index * (num_target_layers - 4) / (num_layers - 1)) for index in range(num_layers)]


def _layer_masks(checkpoint: HeadCheckpoint, config: dict[str, Any], num_layers: int) -> tuple[LayerMask, ...]:
    """Unless the config says otherwise, a layer is causal exactly if `layer_types` gives it a window."""
    layer_types = config.get("layer_types") or ["full_attention"] * num_layers
    is_listed = isinstance(layer_types, list) and len(layer_types) == num_layers
    if not (is_listed and all(layer_type in LAYER_TYPES for layer_type in layer_types)):
        raise checkpoint.load_error(f"it has layer_types = {layer_types!r:.60}, which is not supported")

    are_all_sliding = config.get("use_swa") and "sliding_attention" not in layer_types
    window_key = "swa_window_size" if "swa_window_size" in config else "sliding_window"
    masks = []
    for layer_type in layer_types:
        is_sliding = layer_type == "sliding_attention"
        window = _whole_number(checkpoint, config, window_key, 1) if is_sliding or are_all_sliding else None
        is_causal_by_default = is_sliding and not config.get("sliding_window_non_causal")
        masks.append(LayerMask(window, bool(config.get("is_causal", config.get("causal", is_causal_by_default)))))
    return tuple(masks)
