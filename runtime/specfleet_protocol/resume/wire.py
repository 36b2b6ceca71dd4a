"""The headers of a resumable stream, and the marks that carry its checkpoints.

A mark is a line: a prefix, its kind, and a checkpoint. It is a comment among server-sent events, and over gRPC a
message of its own. docs/architecture.md describes the exchange.
"""

from collections.abc import Iterator
from enum import Enum

from specfleet_protocol.anthropic import MESSAGES_PATH
from specfleet_protocol.endpoints import error_body
from specfleet_protocol.errors import RequestError
from specfleet_protocol.grpc import GENERATE_PATH
from specfleet_protocol.grpc.framing import frame_bytes, take_messages
from specfleet_protocol.http_endpoint import named_event
from specfleet_protocol.limits import MAX_BODY_BYTES
from specfleet_protocol.openai.responses import error_events
from specfleet_protocol.openai_responses import RESPONSES_PATH
from specfleet_protocol.openai_responses.responses import error_event
from specfleet_protocol.resume.checkpoints import new_nonce as new_nonce

NONCE_HEADER = "x-specfleet-nonce"  # It is the same in every attempt of one request.
CHECKPOINTS_HEADER = "x-specfleet-checkpoints"  # With "1", a stream has marks.
CONTINUATION_HEADER = "x-specfleet-continuation"  # The number of bytes of checkpoints that come with the request.
# Pods that have the same one give the same bits. It is on /health, and on a stream that has marks.
FINGERPRINT_HEADER = "x-specfleet-fingerprint"

MAX_CHECKPOINT_BYTES = MAX_BODY_BYTES  # They must fit in one gRPC message.

_EVENT_END = b"\n\n"
_EVENT_MARK_PREFIX = b": specfleet "
_GRPC_MARK_PREFIX = b"\0specfleet "  # No protobuf message begins with a zero.


class MarkKind(Enum):
    MORE = b"more"
    LEAVING = b"leaving"  # More follows, but the pod has been told to stop.
    LAST = b"last"  # The answer is whole, or has ended with an error that any pod would give.


def event_mark(kind: MarkKind, checkpoint: bytes = b"") -> bytes:
    return _EVENT_MARK_PREFIX + kind.value + b" " + checkpoint + _EVENT_END


def grpc_mark(kind: MarkKind, checkpoint: bytes = b"") -> bytes:
    return _GRPC_MARK_PREFIX + kind.value + b" " + checkpoint


class CheckpointReader:
    """Takes the marks out of a stream, and keeps their checkpoints. One reader follows a request from pod to pod."""

    def __init__(self, is_grpc: bool) -> None:
        self.checkpoints = bytearray()  # There is one on each line.
        self.can_continue = True  # It is False once the checkpoints have outgrown their limit.
        self.is_complete = False
        self.is_leaving = False
        self.num_events = 0  # Those that `feed` has returned.
        self._is_grpc = is_grpc
        self._mark_prefix = _GRPC_MARK_PREFIX if is_grpc else _EVENT_MARK_PREFIX
        self._partial = bytearray()  # The start of an event or of a frame.
        self._group = bytearray()  # The whole events since the last mark.
        self._num_group_events = 0

    @property
    def num_bytes(self) -> int:
        """All that it holds."""
        return len(self.checkpoints) + len(self._partial) + len(self._group)

    def feed(self, chunk: bytes) -> bytes:
        """Returns the groups of events that the chunk completes. A response's bytes may be cut anywhere."""
        groups = bytearray()
        for event in self._take_events(chunk):
            if not event.startswith(self._mark_prefix):
                self._group += frame_bytes(event) if self._is_grpc else event + _EVENT_END
                self._num_group_events += 1
                continue
            self._read_mark(event.removeprefix(self._mark_prefix))
            groups += self._group
            self.num_events += self._num_group_events
            self._clear_group()
        return bytes(groups)

    def restart(self) -> bytes:
        """Gets ready for another pod's response. Returns the whole events that came after the last mark."""
        unmarked = bytes(self._group)
        self._clear_group()
        self._partial.clear()
        self.is_leaving = False
        return unmarked

    def _clear_group(self) -> None:
        self._group.clear()
        self._num_group_events = 0

    def _take_events(self, chunk: bytes) -> Iterator[bytes]:
        # Only the new chunk and the byte before it can end an event, so a long event is searched once.
        search_start = max(len(self._partial) - 1, 0)
        self._partial += chunk
        if self._is_grpc:
            yield from take_messages(self._partial, encoding="")
            return
        end = self._partial.rfind(_EVENT_END, search_start)
        if end >= 0:
            events = bytes(self._partial[:end]).split(_EVENT_END)
            del self._partial[: end + len(_EVENT_END)]
            yield from events

    def _read_mark(self, mark: bytes) -> None:
        kind, _, checkpoint = mark.partition(b" ")
        self.is_complete = kind == MarkKind.LAST.value
        self.is_leaving = kind == MarkKind.LEAVING.value
        if self.is_complete:
            return
        if self.can_continue and len(self.checkpoints) + len(checkpoint) < MAX_CHECKPOINT_BYTES:
            self.checkpoints += checkpoint + b"\n"
        else:
            self.can_continue = False
            self.checkpoints.clear()


def continuation(path: str, body: bytes, checkpoints: bytes | bytearray) -> tuple[dict[str, str], bytes]:
    """Returns the headers to add and the body to send. `body` is the first attempt's, without compression."""
    if not checkpoints:
        return {}, body
    headers = {CONTINUATION_HEADER: str(len(checkpoints))}
    if path == GENERATE_PATH:
        return headers, body + frame_bytes(bytes(checkpoints))
    return headers, bytes(checkpoints) + body


def broken_stream_events(path: str, error: RequestError, reader: CheckpointReader) -> bytes:
    """The events with which a gateway ends an HTTP stream that no pod can continue."""
    if path == MESSAGES_PATH:
        return named_event(error_body(path, error))
    if path == RESPONSES_PATH:
        return named_event(error_event(error) | {"sequence_number": reader.num_events})
    return error_events(error)
