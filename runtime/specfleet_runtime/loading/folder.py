"""Reads a model's small files, and refuses folders that only look like a model.

Importing this does not import torch.
"""

import json
from pathlib import Path
from typing import Any

from specfleet_api.pod import StartError

ADAPTER_CONFIG = "adapter_config.json"
SENTENCE_TRANSFORMERS_MODULES = "modules.json"
# A multimodal wrapper may give these for its text model. Where both give one, the wrapper's counts.
WRAPPER_KEYS = ("tie_word_embeddings", "quantization_config", "compression_config", "quantization", "eos_token_id")


def cannot_load(name: str, cause: str) -> StartError:
    return StartError(f"Model {name!r} cannot be loaded: {cause}.")


def check_is_language_model(name: str, folder: Path) -> None:
    """Refuses adapters and embedding models. Their config.json, if they have one, is that of a language model."""
    if (folder / ADAPTER_CONFIG).is_file():
        raise cannot_load(
            name,
            f"it is a LoRA or other PEFT adapter (it has {ADAPTER_CONFIG}). "
            "Serve its base model, and give this as model.adapter (--adapter)",
        )
    if (folder / SENTENCE_TRANSFORMERS_MODULES).is_file():
        raise cannot_load(
            name,
            f"it is an embedding or reranking model of sentence-transformers (it has {SENTENCE_TRANSFORMERS_MODULES}), "
            "and only models that generate text are supported",
        )


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The part of config.json that describes the text model. Unless the model is multimodal, that is all of it."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    return nested | {key: config[key] for key in WRAPPER_KEYS if config.get(key) is not None}


def read_optional_json(name: str, path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise cannot_load(name, f"{path.name} is damaged or cut short ({one_line(error)})") from error


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())
