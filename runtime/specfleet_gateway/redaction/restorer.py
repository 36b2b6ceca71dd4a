"""Puts the original values back in place of the placeholders in a response, in whichever API it comes."""

from collections import defaultdict
from collections.abc import Mapping

from specfleet_gateway.redaction.text_restorer import ChoiceRestorer
from specfleet_protocol.wire import ResponseRewriter

MAX_HELD_BYTES = 2**26  # The limit is for a response that is not streamed, or for one event of a stream.


class ResponseTooLarge(Exception):
    """The response must be cut off, since passing it on with its placeholders would give the client wrong text."""


class Restorer:
    def __init__(self, path: str, values: Mapping[str, str], headers: Mapping[str, str]) -> None:
        """`path` is the request's, `values` are by placeholder, and `headers` are the response's."""
        self._rewriter = ResponseRewriter(path, headers, defaultdict(lambda: ChoiceRestorer(values)))

    @property
    def num_buffered_bytes(self) -> int:
        return self._rewriter.num_buffered_bytes

    def feed(self, chunk: bytes, last: bool) -> bytes:
        """Takes bytes that may be cut anywhere, and returns those that can be sent on."""
        if self.num_buffered_bytes + len(chunk) > MAX_HELD_BYTES:
            raise ResponseTooLarge
        return self._rewriter.feed(chunk, last)
