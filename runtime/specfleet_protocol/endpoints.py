"""The HTTP endpoints of every API, by path. To add an API, list its endpoints here and its texts in `wire.py`."""

from typing import Any

from specfleet_protocol import anthropic, openai, openai_responses
from specfleet_protocol.anthropic import requests as anthropic_requests
from specfleet_protocol.anthropic import responses as anthropic_responses
from specfleet_protocol.errors import RequestError
from specfleet_protocol.http_endpoint import HttpEndpoint, Json, TokenizationEndpoint
from specfleet_protocol.openai import requests as openai_requests
from specfleet_protocol.openai.responses import ChatEncoder, CompletionEncoder, tokenize_body
from specfleet_protocol.openai.responses import error_body as openai_error_body
from specfleet_protocol.openai_responses import requests as responses_requests
from specfleet_protocol.openai_responses.responses import ResponsesEncoder, input_tokens_body

GENERATION_ENDPOINTS: dict[str, HttpEndpoint[Any]] = {
    openai.COMPLETIONS_PATH: HttpEndpoint(openai_requests.parse_completion_request, CompletionEncoder, is_chat=False),
    openai.CHAT_PATH: HttpEndpoint(openai_requests.parse_chat_request, ChatEncoder),
    openai_responses.RESPONSES_PATH: HttpEndpoint(responses_requests.parse_responses_request, ResponsesEncoder),
    anthropic.MESSAGES_PATH: HttpEndpoint(
        anthropic_requests.parse_messages_request, anthropic_responses.MessagesEncoder
    ),
}
TOKENIZATION_ENDPOINTS = {
    openai.TOKENIZE_PATH: TokenizationEndpoint(openai_requests.parse_tokenize_request, tokenize_body),
    openai_responses.INPUT_TOKENS_PATH: TokenizationEndpoint(
        responses_requests.parse_input_tokens_request, input_tokens_body
    ),
    anthropic.COUNT_TOKENS_PATH: TokenizationEndpoint(
        anthropic_requests.parse_count_tokens_request, anthropic_responses.count_tokens_body
    ),
}


def error_body(path: str, error: RequestError) -> Json:
    """An error has the shape of its path's API. On an unknown path it has OpenAI's."""
    if path.startswith(anthropic.MESSAGES_PATH):
        return anthropic_responses.error_body(error)
    return openai_error_body(error)
