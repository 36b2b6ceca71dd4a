"""Anthropic's Messages API.

The OpenAPI document publishes the docstrings of the classes that describe bodies, so those are explained in comments.
"""

MESSAGES_PATH = "/v1/messages"
COUNT_TOKENS_PATH = "/v1/messages/count_tokens"
