"""A checkpoint's tokenizer, and what its generation config says about answers."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from specfleet_api.pod import StartError
from specfleet_protocol.errors import RequestError
from specfleet_protocol.requests import Request

DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")  # those that vLLM takes from the config


class Vocabulary:
    def __init__(self, name: str, folder: Path) -> None:
        """Takes a second or so, most of it in importing transformers."""
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the engine
        # AutoTokenizer would import torch, at a cost of 180 MB. This class also never runs a checkpoint's own code.
        from transformers import PreTrainedTokenizerFast

        if not (folder / "tokenizer.json").is_file():
            raise StartError(f"The model {name} has no tokenizer.json.")
        try:
            self.templates = PreTrainedTokenizerFast.from_pretrained(folder)
            generation = _read(folder / "generation_config.json")
            self.end_tokens = _end_tokens(generation, _read(folder / "config.json"), self.templates.eos_token_id)
        except Exception as error:  # tokenizers raises nothing narrower
            reason = " ".join(str(error).split())
            raise StartError(f"The tokenizer or generation config of {name} cannot be read: {reason}") from error
        self.defaults, self.default_max_tokens = _defaults(name, generation)
        self.tokenizer: Tokenizer = self.templates.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.longest_token = max(map(len, self.tokenizer.get_vocab()))
        self.added = self.tokenizer.get_added_tokens_decoder()
        self.guidance = _guidance(folder / "tokenizer.json")
        self.spell = cache(self._spell)

    def _spell(self, token: int) -> bytes:
        if self.guidance and token < self.guidance.vocab_size:
            return self.guidance.decode_bytes([token])
        return self.tokenizer.decode([token], skip_special_tokens=False).encode()


def check_ids(param: str, ids: list[int], vocab_size: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{param!r} has the token id {token}, and the model's ids run from 0 to {vocab_size - 1}.", param=param
            )


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _end_tokens(generation: dict[str, Any], config: dict[str, Any], tokenizers_own: int | None) -> frozenset[int]:
    """Chat models often end a turn with a token that only the generation config lists."""
    if (listed := generation.get("eos_token_id")) is None:
        listed = config.get("eos_token_id")
    tokens = [*listed, tokenizers_own] if isinstance(listed, list) else [listed, tokenizers_own]
    return frozenset(token for token in tokens if token is not None)


def _defaults(name: str, generation: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
    given = {option: generation.get(option) for option in DEFAULTS}
    try:
        checked = Request.from_fields(given | {"max_tokens": generation.get("max_new_tokens")})
    except RequestError as error:
        raise StartError(f"The generation config of {name} cannot be used: {error.message}") from None
    return checked.model_dump(include=set(DEFAULTS), exclude_unset=True), checked.max_tokens


def _guidance(file: Path) -> LLTokenizer | None:
    """None where tokens are not made of bytes.

    llguidance takes only JSON, so it parses the file again. Slices only speed up masks, which are the engine's work.
    """
    try:
        return LLTokenizer(file.read_text(encoding="utf-8"), slices=[])
    except ValueError:
        return None
