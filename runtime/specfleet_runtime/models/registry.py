"""The supported model families, by the `model_type` in config.json."""

from collections.abc import Mapping
from typing import Any

import transformers

from specfleet_runtime.loading.checkpoint import Checkpoint, CheckpointConfig
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.quantization.registry import declared_formats
from specfleet_runtime.models.adapter_check import check_adapter
from specfleet_runtime.models.architecture import Architecture
from specfleet_runtime.models.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    granite_moe,
    granite_moe_hybrid,
    llama,
    llama4,
    minimax_m2,
    mistral,
    mixtral,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    smollm3,
)
from specfleet_runtime.models.family import ModelFamily
from specfleet_runtime.models.interface import Model

FAMILIES: dict[str, type[ModelFamily]] = {
    "llama": llama.Llama,
    "mistral": mistral.Mistral,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "mixtral": mixtral.Mixtral,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
    "qwen3_vl": qwen3_vl.Qwen3VL,
    "qwen3_vl_moe": qwen3_vl.Qwen3VLMoe,
    "qwen3_next": qwen3_next.Qwen3Next,
    "qwen3_5": qwen3_5.Qwen35,
    "qwen3_5_text": qwen3_5.Qwen35,
    "qwen3_5_moe": qwen3_5.Qwen35Moe,
    "qwen3_5_moe_text": qwen3_5.Qwen35Moe,
    "granite": granite.Granite,
    "granitemoe": granite_moe.GraniteMoe,
    "granitemoehybrid": granite_moe_hybrid.GraniteMoeHybrid,
    "smollm3": smollm3.SmolLM3,
    "olmo2": olmo2.Olmo2,
    "phi3": phi3.Phi3,
    "gemma3": gemma3.Gemma3,
    "gemma3_text": gemma3.Gemma3,
    "gemma4": gemma4.Gemma4,
    "gemma4_text": gemma4.Gemma4,
    "gpt_oss": gpt_oss.GptOss,
    "llama4": llama4.Llama4,
    "llama4_text": llama4.Llama4,
    "deepseek_v3": deepseek_v3.DeepseekV3,
    "kimi_k2": deepseek_v3.DeepseekV3,
    "kimi_k25": deepseek_v3.DeepseekV3,
    "glm4_moe": glm4_moe.Glm4Moe,
    "minimax_m2": minimax_m2.MiniMaxM2,
}
# These have DeepSeek-V3's layers, but each query attends only to the tokens that an indexer picks.
TYPES_WITH_SPARSE_ATTENTION = ("deepseek_v32", "glm_moe_dsa")

# These families' checkpoints name code of their own, from before transformers had it. Ours computes the same.
TYPES_PUBLISHED_WITH_CODE = ("deepseek_v3", "kimi_k2", "kimi_k25", "minimax_m2", "phi3")
AUTO_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM")


def load(checkpoint: Checkpoint, config: LoadConfig) -> Model:
    if checkpoint.adapter is not None:
        describe(checkpoint)  # This refuses an adapter that does not suit the model.
    return _find_family(checkpoint).load(checkpoint, config)


def describe(checkpoint: CheckpointConfig) -> Architecture:
    architecture = _find_family(checkpoint).describe(checkpoint)
    if checkpoint.adapter is not None:
        check_adapter(checkpoint.adapter, architecture, declared_formats(checkpoint))
    return architecture


def config_with_defaults(checkpoint: CheckpointConfig) -> dict[str, Any]:
    """The keys of config.json as its family reads them."""
    config: dict[str, Any] = _find_family(checkpoint).read_config(checkpoint.config).to_dict()
    return config


def _find_family(checkpoint: CheckpointConfig) -> type[ModelFamily]:
    whole_config = checkpoint.wrapper_config or checkpoint.config
    model_type = whole_config.get("model_type")
    if model_type in TYPES_WITH_SPARSE_ATTENTION:
        raise checkpoint.load_error(f"its architecture is {model_type!r}, whose sparse attention is not supported")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise checkpoint.load_error(f"its architecture is {model_type!r}, and those supported are: {supported}")
    _check_model_class(checkpoint, whole_config)

    family = FAMILIES[model_type]
    config_class = getattr(transformers, family.config_class)
    # The names of the embedding table and the LM head depend on this key, which some families leave to its default.
    checkpoint.config.setdefault("tie_word_embeddings", getattr(config_class, "tie_word_embeddings", False))
    if "vocab_size" not in family.required_keys:  # Drafters size their own tables by this key.
        checkpoint.config.setdefault("vocab_size", config_class.vocab_size)
    return family


def _check_model_class(checkpoint: CheckpointConfig, whole_config: Mapping[str, Any]) -> None:
    """Embedding, classification and reward models share their `model_type` with the language model."""
    auto_map = whole_config.get("auto_map")
    names_code = isinstance(auto_map, dict) and any(key in auto_map for key in AUTO_CLASSES)
    if names_code and whole_config["model_type"] not in TYPES_PUBLISHED_WITH_CODE:
        raise checkpoint.load_error("auto_map in config.json names model code of its own, which is not run")

    architectures = whole_config.get("architectures")
    if not architectures:
        return
    class_names = architectures if isinstance(architectures, list) else [architectures]
    # Early Llama checkpoints write "LLaMA", and training with FSDP puts that name in front.
    declared = {str(name).lower().removeprefix("fsdp") for name in class_names}
    stems = {family.config_class.removesuffix("Config").removesuffix("Text").lower() for family in FAMILIES.values()}
    is_causal_lm = any(f"{stem}forcausallm" in declared for stem in stems)
    wraps_one = checkpoint.wrapper_config and any(name.endswith("forconditionalgeneration") for name in declared)
    if not (is_causal_lm or wraps_one):
        raise checkpoint.load_error(
            f"architectures in config.json is {architectures!r:.100}, and only a family's ForCausalLM class, "
            "which generates text, is supported"
        )
