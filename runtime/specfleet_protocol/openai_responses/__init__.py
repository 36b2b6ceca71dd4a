"""OpenAI's Responses API, without its stored state: every request carries its whole conversation.

The OpenAPI document publishes the docstrings of the classes that describe bodies, so those are explained in comments.
"""

RESPONSES_PATH = "/v1/responses"
INPUT_TOKENS_PATH = "/v1/responses/input_tokens"
