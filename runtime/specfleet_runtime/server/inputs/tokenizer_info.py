"""A tokenizer's settings, in the form of tokenizer_config.json."""

from typing import Any

from tokenizers import AddedToken

# The first two are the vocabulary itself, and the others tell of the server's disk.
_UNPUBLISHED_SETTINGS = ("vocab", "merges", "name_or_path", "is_local", "local_files_only", "cache_dir")


def tokenizer_info(hf_tokenizer: Any) -> dict[str, Any]:
    settings = {
        name: _to_plain_json(value)
        for name, value in hf_tokenizer.init_kwargs.items()
        if name not in _UNPUBLISHED_SETTINGS and not name.endswith("_file")
    }
    return settings | {"tokenizer_class": type(hf_tokenizer).__name__, "chat_template": hf_tokenizer.chat_template}


def _to_plain_json(value: Any) -> Any:
    match value:
        case AddedToken():
            return value.content
        case dict():
            return {str(key): _to_plain_json(member) for key, member in value.items()}
        case list() | tuple():
            return list(map(_to_plain_json, value))
        case str() | int() | float():
            return value
    return None
