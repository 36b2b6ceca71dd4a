"""The access log of a runtime or a gateway: a line of JSON on standard output for each request.

A line holds the request's id, and otherwise only numbers and the server's own words. A thread does the writing, so a
reader that stops reading costs lines, and never stalls a stream.
"""

import queue
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPMethod, HTTPStatus

from pydantic_core import to_json

from specfleet_protocol.openai import MODELS_PATH
from specfleet_protocol.request_id import PROBE_ID_PREFIX

CANCELLED = "cancelled"
CLIENT_CLOSED_REQUEST = 499  # This is nginx's status for a client that left before its response began.
MAX_QUEUED_LINES = 10_000
CLOSE_TIMEOUT_SECONDS = 1
OTHER = "other"

_POLLED_PATHS = ("/health", "/metrics")


@dataclass
class AccessEntry:
    """One request. A field that does not apply to it stays None, and is left out of its line."""

    request_id: str
    method: str
    path: str  # It must come from `loggable_path`.
    start_time: float = field(default_factory=time.time)
    status: int | None = None  # It is set when the response begins.
    error: str | None = None
    duration_ms: float | None = None

    # A runtime knows these of a generation request.
    model: str | None = None
    response_id: str | None = None
    queue_ms: float | None = None
    first_token_ms: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: str | None = None

    # A gateway knows these.
    route: str | None = None
    attempts: int | None = None
    resumes: int | None = None
    first_byte_ms: float | None = None
    bytes_received: int | None = None
    bytes_sent: int | None = None

    @property
    def is_probe(self) -> bool:
        """Any client can name its request a probe, so that hides only one that succeeds and gets a single token."""
        if self.path in _POLLED_PATHS:
            return True
        if self.status != HTTPStatus.OK:
            return False
        is_one_token_probe = self.request_id.startswith(PROBE_ID_PREFIX) and self.completion_tokens == 1
        return is_one_token_probe or self.path == MODELS_PATH

    def to_line(self) -> bytes:
        fields = {"time": _format_time(self.start_time), **vars(self)}
        del fields["start_time"]
        fields["method"] = self.method if self.method in HTTPMethod.__members__ else OTHER
        fields["status"] = int(self.status or CLIENT_CLOSED_REQUEST)
        return to_json({name: value for name, value in fields.items() if value is not None}) + b"\n"


def loggable_path(path: str, known_paths: Collection[str]) -> str:
    """A path that is not the server's own is a client's text."""
    if path in known_paths or path in (*_POLLED_PATHS, MODELS_PATH):
        return path
    return f"{MODELS_PATH}/{{model}}" if path.startswith(f"{MODELS_PATH}/") else OTHER


def to_milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)


class AccessLog:
    def __init__(self, enabled: bool) -> None:
        self._lines: queue.Queue[bytes | None] = queue.Queue()  # None ends the thread.
        self._num_dropped = 0
        self._enabled = enabled and sys.stdout is not None
        self._writer = threading.Thread(target=self._write_lines, name="access log", daemon=True)

    def write(self, entry: AccessEntry) -> None:
        if not self._enabled or entry.is_probe:
            return
        if self._lines.qsize() >= MAX_QUEUED_LINES:
            self._num_dropped += 1
            return
        self._report_dropped()
        self._lines.put(entry.to_line())
        if not self._writer.ident:
            self._writer.start()  # It starts late, since a gateway must have no thread while it forks Envoy.

    def close(self) -> None:
        """Writes what is left, if the reader takes it soon."""
        if self._writer.ident:
            self._report_dropped()
            self._lines.put(None)
            self._writer.join(CLOSE_TIMEOUT_SECONDS)

    def _report_dropped(self) -> None:
        """The gap is marked in this log. A warning would go to standard error, which may be the same blocked pipe."""
        if self._num_dropped:
            self._lines.put(to_json({"time": _format_time(time.time()), "dropped_lines": self._num_dropped}) + b"\n")
            self._num_dropped = 0

    def _write_lines(self) -> None:
        # `sys.stdout` has a lock, for which the interpreter's exit would wait while this thread was blocked.
        with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as stdout:
            for line in iter(self._lines.get, None):
                with suppress(OSError):  # A closed pipe or a full disk is no reason to stop serving.
                    stdout.write(line)


def _format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
