"""The access log's entry for the request that the current task serves."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from specfleet_runtime.server.telemetry.request_record import RequestRecord
from specfleet_serving.observability.access_log import CANCELLED, AccessEntry, AccessLog, to_milliseconds

current_access: ContextVar[AccessEntry] = ContextVar("current_access")


@contextmanager
def logged(access_log: AccessLog, entry: AccessEntry) -> Iterator[None]:
    """The block serves the request and fills in its entry, which is written however the block ends."""
    started = time.monotonic()
    current_access.set(entry)
    try:
        yield
    except asyncio.CancelledError:
        note_error(CANCELLED)
        raise
    finally:
        entry.duration_ms = to_milliseconds(time.monotonic() - started)
        asyncio.get_running_loop().call_soon(access_log.write, entry)  # The response goes first.


def note_error(error: str) -> None:
    """The first error stands, since any later one follows from it."""
    entry = current_access.get()
    entry.error = entry.error or error


def note_generation(record: RequestRecord) -> None:
    entry = current_access.get()
    entry.model = record.model or None
    entry.response_id = record.response_id or None
    if not record.collector or record.first_token_time is None:
        return

    started = [completion for completion in record.completions if completion.first_delivery is not None]
    entry.queue_ms = to_milliseconds(min(completion.queue_seconds for completion in started))
    entry.first_token_ms = to_milliseconds(record.first_token_time - record.arrived)

    usage = record.collector.usage()
    entry.prompt_tokens = usage.prompt_tokens
    entry.cached_tokens = usage.cached_tokens
    entry.completion_tokens = usage.completion_tokens
    reasons = {completion.finish_reason for completion in started if completion.finish_reason}
    entry.finish_reason = ",".join(sorted(reasons)) or None
