"""Why a request was refused or failed, in terms that both HTTP and gRPC can carry."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

# What code raises when it indexes into JSON that does not have the shape that it expects.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class RequestError(Exception):
    """An error for the client. Its message may quote the request, so it must never be logged."""

    def __init__(
        self,
        message: str,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        *,
        param: str | None = None,
        code: str | None = None,
        model_dependent: bool = False,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.param = param  # The field at fault, as the client's API names it.
        self.code = code
        self.model_dependent = model_dependent  # Whether another model might have accepted the request.

    @property
    def label(self) -> str:
        """What telemetry calls the error. Unlike the message, it holds nothing of the request."""
        return self.code or str(self.status.value)


class ContextTooLong(RequestError):
    def __init__(self, message: str, param: str, tokens: int) -> None:
        super().__init__(message, param=param, code="context_length_exceeded")
        self.tokens = tokens  # The shortest context that would have held the request.


class UnknownModel(RequestError):
    def __init__(self, message: str, model: str) -> None:
        super().__init__(message, HTTPStatus.NOT_FOUND, param="model", code="model_not_found")
        self.model = model


@contextmanager
def model_dependent() -> Iterator[None]:
    """Marks the errors of the block as ones that another model might not have given."""
    try:
        yield
    except RequestError as error:
        error.model_dependent = True
        raise


def quoted(text: str, limit: int = 100) -> str:
    """Quotes a client's text for an error message. It is cut short, because gRPC carries errors in a header."""
    if len(text) > limit:
        text = text[:limit] + "..."
    return repr(text)
