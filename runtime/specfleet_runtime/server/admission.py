"""What the engine is asked for a request, or why it is not asked."""

import secrets

from specfleet_api.stats import EngineInfo
from specfleet_protocol.errors import RequestError
from specfleet_protocol.requests import ChatRequest, Request
from specfleet_runtime.engine.messages import Submit
from specfleet_runtime.sampling import Sampling
from specfleet_runtime.server.prompts import check_ids

COMPLETION_TOKENS = 16  # OpenAI's default; a chat runs on to the end of the context
GREEDY_BELOW = 1e-5  # dividing logits by less could overflow


def submission(id: int, request: Request, prompt: list[int], end_tokens: frozenset[int], info: EngineInfo) -> Submit:
    check_ids("stop_token_ids", request.stop_token_ids, info.vocab_size)
    stop_tokens = frozenset(request.stop_token_ids).union(() if request.ignore_eos else end_tokens)
    max_tokens = _max_tokens(request, len(prompt), info.max_context)
    return Submit(id, tuple(prompt), max_tokens, _sampling(request), stop_tokens)


def _sampling(request: Request) -> Sampling:
    if min(request.temperature, request.top_p) < GREEDY_BELOW:
        return Sampling()
    return Sampling(request.temperature, request.top_p, secrets.randbits(63) if request.seed is None else request.seed)


def _max_tokens(request: Request, prompt_tokens: int, max_context: int) -> int:
    chat = isinstance(request, ChatRequest)
    param = "messages" if chat else "prompt"
    if not prompt_tokens:
        raise RequestError(f"{param!r} is empty.", param=param)
    room, asked = max_context - prompt_tokens, request.token_limit
    if room < 1:
        problem = f"the prompt has {prompt_tokens}, which leaves none for the answer. Shorten the prompt."
    elif asked and asked > room:
        problem = (
            f"the request needs {prompt_tokens + asked}: {prompt_tokens} in the prompt and {asked} for the answer. "
            f"Shorten the prompt, or lower max_tokens to {room}."
        )
    else:
        return asked or (room if chat else min(room, COMPLETION_TOKENS))
    message = f"This model's maximum context length is {max_context} tokens, and {problem}"
    raise RequestError(message, param=param, code="context_length_exceeded")
