"""A checkpoint's tokenizer, in each of the forms that the server needs, and its generation config."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from specfleet_api.pod import StartError
from specfleet_protocol.errors import RequestError
from specfleet_runtime.loading.tokenizer import load_tokenizer
from specfleet_runtime.server.inputs.generation_config import GenerationConfig

# gpt-oss ends a turn with an answer or with a tool call. Its config.json and its tokenizer name only the first token.
HARMONY_END_TOKENS = ("<|return|>", "<|call|>")


class ModelTokenizer:
    def __init__(self, model_name: str, folder: Path) -> None:
        """This takes a second or so, most of it in importing transformers."""
        self.hf_tokenizer = load_tokenizer(model_name, folder)  # This one is transformers', and applies chat templates.
        _check_chat_template(model_name, self.hf_tokenizer.chat_template or "")
        self.generation_config = GenerationConfig.load(model_name, folder)
        self.backend: Tokenizer = self.hf_tokenizer.backend_tokenizer  # This one encodes and decodes.
        self.ll_tokenizer = _to_ll_tokenizer(self.backend)  # This one is llguidance's, and checks grammars.

        vocab = self.backend.get_vocab()
        self.max_token_chars = max(map(len, vocab), default=1)
        declared_eos_ids = {*self.generation_config.eos_token_ids, self.hf_tokenizer.eos_token_id}
        if all(token in vocab for token in HARMONY_END_TOKENS):
            declared_eos_ids.update(vocab[token] for token in HARMONY_END_TOKENS)
        # Ids outside the vocabulary are dropped, since some configs write -1 for none.
        self.eos_token_ids = frozenset(declared_eos_ids.intersection(vocab.values()))
        self.token_bytes = cache(self._token_bytes)

    def _token_bytes(self, token_id: int) -> bytes:
        if self.ll_tokenizer and token_id < self.ll_tokenizer.vocab_size:
            return self.ll_tokenizer.decode_bytes([token_id])
        return self.backend.decode([token_id], skip_special_tokens=False).encode()


def check_token_ids(token_ids: Collection[int], vocab_size: int, param: str) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            message = (
                f"{param!r} has the token id {token_id}, which is out of vocabulary: "
                f"the model's {vocab_size} ids run from 0 to {vocab_size - 1}."
            )
            raise RequestError(message, param=param)


def _check_chat_template(model_name: str, chat_template: object) -> None:
    sources = chat_template.values() if isinstance(chat_template, dict) else [chat_template]
    if not all(isinstance(source, str) for source in sources):
        raise StartError(f"The tokenizer of {model_name} cannot be read: its chat template is not text")


def _to_ll_tokenizer(tokenizer: Tokenizer) -> LLTokenizer | None:
    """Returns None for a tokenizer whose tokens are not made of bytes.

    llguidance takes only JSON, so it builds a copy. Slices only speed up masks, which are the engine's work.
    """
    try:
        return LLTokenizer(tokenizer.to_str(), slices=[])
    except ValueError:
        return None
