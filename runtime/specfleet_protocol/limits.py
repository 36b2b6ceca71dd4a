"""Limits on a request, which hold for every API. docs/api.md lists them for users."""

from http import HTTPStatus

from specfleet_protocol.errors import RequestError

MAX_BODY_BYTES = 4 * 2**20
UPLOAD_SECONDS = 300  # Without a limit, the partial body of a stalled client would be held for ever.
MAX_PARTS = 2**16  # The objects and arrays of a JSON text, or the sub-messages of a gRPC message.

MAX_N = 128
MAX_COMPLETIONS = 256  # The number of prompts times `n`.
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024  # The entries of `logit_bias` or of `stop_token_ids`.
MAX_ALLOWED_TOKENS = 2**18  # The entries of `allowed_token_ids`. The largest vocabularies have about this many.
MAX_BAD_WORDS = 128
MAX_BAD_WORD_LENGTH = 256
MAX_TOP_LOGPROBS = 20
MAX_CHAT_TEMPLATE_LENGTH = 2**16
MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_REGEX_LENGTH = 4096
MAX_GRAMMAR_LENGTH = 2**16
MAX_SALT_LENGTH = 1024

TOKEN_ID_BYTES = 48  # The memory that a token id takes in a Python list, for the memory budget.


def body_too_large() -> RequestError:
    return RequestError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def upload_too_slow() -> RequestError:
    return RequestError(f"The body did not arrive within {UPLOAD_SECONDS} s.", HTTPStatus.REQUEST_TIMEOUT)
