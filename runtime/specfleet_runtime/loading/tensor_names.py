"""Gives the tensors of every checkpoint the names that they would have in a plain text model.

A multimodal checkpoint keeps its text model under a prefix, beside towers for images and sound. Families and formats
know only the plain names, so each is written once for both kinds of checkpoint.
"""

import re
from typing import Any

EMBEDDINGS = "model.embed_tokens"
LM_HEAD = "lm_head"

# Where wrappers keep the parts of their text model, and what a plain model calls that place.
TEXT_MODEL_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.layers.": "model.layers.",  # in the first NVFP4 release of Kimi K2.5
    "language_model.lm_head.": "lm_head.",
}
TOWER = re.compile(
    r"(model\.)?"
    r"(visual|vision_tower|vision_model|embed_vision|audio_tower|embed_audio|multi_modal_projector|mm_projector)\."
)
# Stacked experts are bare parameters, with companions such as `down_proj_bias` where a module has `down_proj.bias`.
STACKED_EXPERTS = re.compile(r"(?P<matrix>.*\bexperts\.(gate_up_proj|down_proj))(_(?P<suffix>\w+))?")
STACKED_SUFFIXES = {None: "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}
LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
NUM_PREDICTION_LAYERS_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")


def plain_name(stored_name: str) -> str:
    name = without_wrapper_prefix(stored_name)
    stacked = STACKED_EXPERTS.fullmatch(name)
    if stacked is None:
        return name
    suffix = stacked["suffix"]
    return f"{stacked['matrix']}.{STACKED_SUFFIXES.get(suffix, suffix)}"


def without_wrapper_prefix(name: str) -> str:
    for stored_prefix, prefix in TEXT_MODEL_PREFIXES.items():
        if name.startswith(stored_prefix):
            return prefix + name.removeprefix(stored_prefix)
    return name


def spellings(name: str) -> list[str]:
    """A plain name, and what it would be in each kind of wrapper."""
    prefixes = [(stored, plain) for stored, plain in TEXT_MODEL_PREFIXES.items() if f"{name}.".startswith(plain)]
    return [name, *((stored + f"{name}.".removeprefix(plain)).removesuffix(".") for stored, plain in prefixes)]


def is_in_tower(name: str) -> bool:
    return TOWER.match(name) is not None


def is_in_prediction_layer(name: str, config: dict[str, Any]) -> bool:
    """Multi-token prediction layers are under `mtp.`, or have the layer numbers that follow the model's own."""
    if name.startswith("mtp."):
        return True
    num_layers = config.get("num_hidden_layers")
    num_prediction_layers = next((config[key] for key in NUM_PREDICTION_LAYERS_KEYS if key in config), None)
    if not (isinstance(num_layers, int) and isinstance(num_prediction_layers, int)):
        return False
    layer = LAYER.match(name)
    return layer is not None and num_layers <= int(layer[1]) < num_layers + num_prediction_layers
