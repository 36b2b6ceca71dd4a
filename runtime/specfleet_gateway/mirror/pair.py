"""A pair is a client's request to a stable pod, and its copy to the canary. This follows both to their ends."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus

from specfleet_api.mirror import PairOutcome
from specfleet_gateway.mirror.digest import AnswerDigest
from specfleet_gateway.proxy.attempt import Attempt
from specfleet_gateway.proxy.request import PreparedRequest
from specfleet_protocol.wire import starts_with_server_error
from specfleet_serving.resources.offload import run_parser

DIGEST_BATCH_BYTES = 2**14  # Hashing waits for this much, so that a stream's events cost the router almost nothing.
HANG_RATIO = 3  # A copy may be silent for this many times as long as its original took.
MAX_OVERTIME_SECONDS = 600.0  # However lively the canary is, a copy has hung this long after its original has ended.

_OUTCOME_BY_CANARY_STATUS: dict[int, PairOutcome] = {
    HTTPStatus.UNAUTHORIZED: PairOutcome.UNCOMPARED,  # The operator judges a dropped key from the pods' own reports.
    HTTPStatus.NOT_FOUND: PairOutcome.NOT_FOUND,
    HTTPStatus.TOO_MANY_REQUESTS: PairOutcome.SHED,
}


class _Response:
    """What one attempt has received. It listens to the attempt, and never makes it wait."""

    def __init__(self, path: str, attempt: Attempt, hold: Callable[[int], None]) -> None:
        """`hold` counts that many more bytes against the mirror's memory, or fewer if it is negative."""
        self.status: int | None = None  # It is set at the end, unless the attempt was abandoned.
        self.ended_at: float | None = None
        self.digest: AnswerDigest | None = None
        self._path = path
        self._hold = hold
        self._unhashed = bytearray()
        self._has_work = asyncio.Event()
        self._attempt = attempt
        attempt.listener = self

    def on_advance(self) -> None:
        attempt = self._attempt
        if attempt.is_broken or (attempt.is_event_stream and _has_error_event(attempt.data)):
            self._end(HTTPStatus.INTERNAL_SERVER_ERROR)
            return

        self.digest = self.digest or AnswerDigest(self._path, attempt.response.headers)
        self._unhashed += attempt.data
        self._hold(len(attempt.data))
        if attempt.has_ended:
            self._end(attempt.response.status)
        elif len(self._unhashed) >= DIGEST_BATCH_BYTES:
            self._has_work.set()

    def on_close(self) -> None:
        """A client may leave as soon as it has the last event."""
        reader = self._attempt.reader
        self._end(HTTPStatus.OK if reader and reader.is_complete else None)

    def stop_listening(self) -> None:
        self._attempt.listener = None

    async def hash_until_end(self) -> None:
        is_last = False
        while not is_last:
            await self._has_work.wait()
            self._has_work.clear()
            is_last = self.ended_at is not None
            if self.digest:
                await self._hash(self.digest, is_last)

    async def _hash(self, digest: AnswerDigest, is_last: bool) -> None:
        data = bytes(self._unhashed)
        self._unhashed.clear()
        num_bytes = len(data) + digest.num_buffered_bytes
        await run_parser(num_bytes, lambda: digest.feed(data, is_last))
        self._hold(digest.num_buffered_bytes - num_bytes)

    def _end(self, status: int | None) -> None:
        self.status = status
        self.ended_at = time.monotonic()
        self.stop_listening()
        self._has_work.set()


class Pair:
    def __init__(
        self,
        request: PreparedRequest,
        original: Attempt,
        copy: Attempt,
        hold: Callable[[int], None],
        hang_seconds: float,
    ) -> None:
        self._started_at = time.monotonic()
        self._is_streaming = request.is_streaming
        self._hang_seconds = hang_seconds
        self._copy_attempt = copy
        self._original = _Response(request.path, original, hold)
        self._copy = _Response(request.path, copy, hold)

    @property
    def is_original_running(self) -> bool:
        return self._original.ended_at is None

    @property
    def silent_seconds(self) -> float:
        """For how long the canary has owed this response, and sent nothing of any."""
        ended_at = self._original.ended_at
        if ended_at is None or self._original.status != HTTPStatus.OK:
            return 0.0
        return time.monotonic() - max(ended_at, self._copy_attempt.upstream.last_heard_at)

    async def run(self) -> PairOutcome:
        """A copy is abandoned with its original, as when the client leaves, so that both pods have the same load."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._read_copy()), group.create_task(self._copy.hash_until_end())]
            await self._original.hash_until_end()
            if self._original.status is not None:
                while not all(task.done() for task in tasks) and self._seconds_until_hung() > 0:
                    await asyncio.wait(tasks, timeout=self._seconds_until_hung())
            is_copy_finished = all(task.done() for task in tasks)
            for task in tasks:
                task.cancel()

        if is_copy_finished:
            return self._compare()
        return PairOutcome.HUNG if self._original.status == HTTPStatus.OK else PairOutcome.UNCOMPARED

    def close(self) -> None:
        self._original.stop_listening()
        self._copy_attempt.close()

    async def _read_copy(self) -> None:
        with closing(self._copy_attempt):
            while self._copy.ended_at is None:
                await self._copy_attempt.advance()

    def _seconds_until_hung(self) -> float:
        """A response that is not streamed is silent until its end, so any sign of life from its pod counts for it."""
        ended_at = self._original.ended_at
        assert ended_at is not None
        attempt = self._copy_attempt
        heard_at = attempt.last_heard_at if self._is_streaming else attempt.upstream.last_heard_at
        patience = max(self._hang_seconds, HANG_RATIO * (ended_at - self._started_at))
        deadline = min(max(ended_at, heard_at) + patience, ended_at + max(patience, MAX_OVERTIME_SECONDS))
        return deadline - time.monotonic()

    def _compare(self) -> PairOutcome:
        stable_status = self._original.status
        canary_status = self._copy.status
        if stable_status is None or canary_status is None:
            return PairOutcome.UNCOMPARED

        if stable_status == HTTPStatus.OK and canary_status == HTTPStatus.OK:
            assert self._original.digest and self._copy.digest
            return PairOutcome.SAME if self._original.digest.matches(self._copy.digest) else PairOutcome.DIFFERENT
        if stable_status == HTTPStatus.OK:
            is_refusal = HTTPStatus.BAD_REQUEST <= canary_status < HTTPStatus.INTERNAL_SERVER_ERROR
            return _OUTCOME_BY_CANARY_STATUS.get(
                canary_status, PairOutcome.REFUSED if is_refusal else PairOutcome.FAILED
            )

        if canary_status == HTTPStatus.OK and stable_status == HTTPStatus.TOO_MANY_REQUESTS:
            return PairOutcome.STABLE_SHED
        if canary_status == HTTPStatus.OK and stable_status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return PairOutcome.STABLE_FAILED
        return PairOutcome.UNCOMPARED


def _has_error_event(events: bytes) -> bool:
    return b"error" in events and any(map(starts_with_server_error, events.split(b"\n\n")))
