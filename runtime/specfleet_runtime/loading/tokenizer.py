"""Loads a checkpoint's tokenizer as `AutoTokenizer` does, for the server and the engine alike.

tokenizer.json alone is not the tokenizer. tokenizer_config.json may add tokens, and a class such as `LlamaTokenizer`
takes only the vocabulary from the file and brings its own rules for spaces. `AutoTokenizer` chooses that class, but it
imports torch, which would cost the server 180 MB. So the choice is made here, and tests hold it to `AutoTokenizer`'s.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers.decoders import Decoder

from specfleet_runtime.loading.folder import cannot_load, check_is_language_model, one_line, read_optional_json

if TYPE_CHECKING:
    from transformers import TokenizersBackend

KIMI_CLASS = "TikTokenTokenizer"
KIMI_RANKS_FILE = "tiktoken.model"
GENERIC_CLASS = "TokenizersBackend"  # It takes tokenizer.json as it is.
GENERIC_CLASS_ALIASES = ("PreTrainedTokenizer", "PythonBackend", "BloomTokenizer", "MistralCommonBackend")
# These get the generic class, whatever class their checkpoints name.
MODEL_TYPES_WITH_GENERIC_CLASS = (
    "mistral",
    "mixtral",
    "granite",
    "granitemoe",
    "granitemoehybrid",
    "glm4_moe",
    "kimi_k25",
    "minimax_m2",
    "olmo2",
    "phi3",
)
# These get a class of their own if their checkpoints name none.
DEFAULT_CLASSES = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
}
# And these get it even if they name another.
MODEL_TYPES_WITH_FORCED_CLASS = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")


def load_tokenizer(name: str, folder: Path) -> "TokenizersBackend":
    """Takes a second or so. No code from the checkpoint is run."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The cores belong to the engine.
    check_is_language_model(name, folder)
    if (folder / KIMI_RANKS_FILE).is_file():
        tokenizer_config = read_optional_json(name, folder / "tokenizer_config.json")
        if tokenizer_config.get("tokenizer_class") == KIMI_CLASS:
            return _load_kimi_tokenizer(name, folder / KIMI_RANKS_FILE, tokenizer_config)
    if not (folder / "tokenizer.json").is_file():
        raise cannot_load(name, "it has no tokenizer.json")

    tokenizer_class = _find_tokenizer_class(name, folder)
    try:
        tokenizer = tokenizer_class.from_pretrained(folder)
    except Exception as error:  # The library raises nothing narrower.
        for path in sorted(folder.glob("*token*.json")):
            read_optional_json(name, path)  # If a file is not valid JSON, this raises an error that names it.
        raise cannot_load(name, f"its tokenizer cannot be read ({one_line(error)})") from error

    # Training leaves truncation and padding in tokenizer.json. transformers too applies them only on request.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def is_byte_level(decoder: Decoder | None) -> bool:
    """Whether each character of a token stands for a byte, as in GPT-2."""
    return decoder is not None and decoder.decode(["Ã", "©"]) == "é"


def has_byte_fallback(decoder: Decoder | None) -> bool:
    """Whether rare characters are spelt with tokens such as `<0xC3>`, as in SentencePiece."""
    return decoder is not None and decoder.decode(["<0xC3>", "<0xA9>"]) == "é"


def _load_kimi_tokenizer(name: str, ranks_file: Path, tokenizer_config: dict[str, Any]) -> "TokenizersBackend":
    from specfleet_runtime.loading.kimi_tokenizer import build_kimi_tokenizer  # This imports transformers.

    try:
        return build_kimi_tokenizer(ranks_file, tokenizer_config)
    except Exception as error:  # The library raises nothing narrower.
        raise cannot_load(name, f"its tokenizer cannot be built from {ranks_file.name} ({one_line(error)})") from error


def _find_tokenizer_class(name: str, folder: Path) -> Any:
    import transformers

    config = read_optional_json(name, folder / "config.json")
    tokenizer_config = read_optional_json(name, folder / "tokenizer_config.json")
    declared = str(tokenizer_config.get("tokenizer_class") or config.get("tokenizer_class") or "")
    declared = declared.removesuffix("Fast")

    auto_map = tokenizer_config.get("auto_map")
    custom_code = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    if custom_code and not hasattr(transformers, declared):
        raise cannot_load(name, "auto_map in tokenizer_config.json names a tokenizer of its own, whose code is not run")

    model_type = config.get("model_type")
    if model_type in MODEL_TYPES_WITH_GENERIC_CLASS and not custom_code:
        return transformers.TokenizersBackend
    class_name = _correct_class_name(name, folder, model_type, declared)
    tokenizer_class = getattr(transformers, class_name, transformers.TokenizersBackend)
    if not (isinstance(tokenizer_class, type) and issubclass(tokenizer_class, transformers.TokenizersBackend)):
        raise cannot_load(name, f"its tokenizer_class is {declared!r}, which does not read tokenizer.json")
    return tokenizer_class


def _correct_class_name(name: str, folder: Path, model_type: object, declared: str) -> str:
    """Many checkpoints name a class that is not their tokenizer's, or name none."""
    default_class = DEFAULT_CLASSES.get(str(model_type))
    if default_class and (not declared or model_type in MODEL_TYPES_WITH_FORCED_CLASS):
        # Qwen's classes have byte-level rules and Gemma's has not. Neither is forced on the other kind of vocabulary.
        suits_vocabulary = default_class.startswith("Qwen") == _stores_byte_level(name, folder)
        if suits_vocabulary:
            return default_class
    if declared == "LlamaTokenizer" and _stores_byte_level(name, folder):
        return GENERIC_CLASS
    if not declared or declared in GENERIC_CLASS_ALIASES:
        return GENERIC_CLASS
    return declared


def _stores_byte_level(name: str, folder: Path) -> bool:
    stored = read_optional_json(name, folder / "tokenizer.json")
    return "'ByteLevel'" in repr([stored.get("pre_tokenizer"), stored.get("decoder")])
