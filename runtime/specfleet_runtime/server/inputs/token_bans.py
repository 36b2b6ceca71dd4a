"""Turns a request's `allowed_token_ids` and `bad_words` into what the engine's sampler takes."""

from collections.abc import Sequence
from dataclasses import replace

from specfleet_protocol.errors import RequestError, quoted
from specfleet_protocol.request import GenerationRequest
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.server.inputs.renderer import Renderer

MAX_BAD_WORD_TOKENS = 2048  # This is for both spellings of all the words. It bounds the host's work for one mask.
MAX_TOTAL_ALLOWED_TOKENS = 2**22  # This is times the completions, since the engine has a copy for each.


async def add_token_bans(
    sampling: SamplingParams, request: GenerationRequest, stop_token_ids: frozenset[int], renderer: Renderer
) -> SamplingParams:
    bad_words = await _encode_bad_words(request.sampling.bad_words, renderer)
    if request.sampling.allowed_token_ids is None:
        return replace(sampling, bad_words_token_ids=bad_words)

    if len(request.sampling.allowed_token_ids) * request.num_completions > MAX_TOTAL_ALLOWED_TOKENS:
        message = f"'allowed_token_ids', times the completions, may come to {MAX_TOTAL_ALLOWED_TOKENS} ids."
        raise RequestError(message, param="allowed_token_ids")
    allowed = set(request.sampling.allowed_token_ids)
    allowed.difference_update(word[0] for word in bad_words if len(word) == 1)
    if not allowed:
        raise RequestError("'bad_words' rules out all of 'allowed_token_ids'.", param="allowed_token_ids")
    if sampling.min_tokens and allowed <= stop_token_ids:
        message = f"'allowed_token_ids' leaves only stop tokens, which {request.field_names.min_tokens!r} rules out."
        raise RequestError(message, param="allowed_token_ids")

    if sampling.grammar:  # A grammar decides for itself when the completion ends.
        allowed |= stop_token_ids
    return replace(sampling, allowed_token_ids=tuple(allowed), bad_words_token_ids=bad_words)


async def _encode_bad_words(words: Sequence[str], renderer: Renderer) -> tuple[tuple[int, ...], ...]:
    """A word has other tokens after a space than at the start of a text, and both spellings are banned."""
    for word in words:
        if word.isspace():
            raise RequestError(f"'bad_words' has {quoted(word)}, which is only white space.", param="bad_words")
    spellings = [prefix + word.lstrip() for word in words for prefix in ("", " ")]
    encoded = set(map(tuple, await renderer.encode_words(spellings)))

    num_tokens = sum(map(len, encoded))
    if num_tokens > MAX_BAD_WORD_TOKENS:
        message = (
            f"'bad_words' has {num_tokens} tokens, counting each word with and without a space before it, "
            f"and the limit is {MAX_BAD_WORD_TOKENS}."
        )
        raise RequestError(message, param="bad_words")
    return tuple(encoded)
