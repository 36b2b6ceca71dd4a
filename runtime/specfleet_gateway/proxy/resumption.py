"""Reads a response that has begun, and moves it to another pod if its own dies, freezes or is told to stop.

A pod follows each group of events with a checkpoint. Another pod of the same revision and fingerprint takes the request
with those checkpoints, and goes on from the next group. `specfleet_protocol.resume.wire` has the format.
"""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus

from specfleet_gateway.proxy.attempt import Attempt
from specfleet_gateway.proxy.race import RETRY_PAUSE_SECONDS, race
from specfleet_gateway.proxy.request import RequestState
from specfleet_gateway.proxy.retries import MAX_ATTEMPTS, Upstreams
from specfleet_gateway.routing.upstream import Upstream
from specfleet_protocol.errors import RequestError

# A hand-over may pause its stream for this share of --dead-after. A successor with a full batch could take minutes.
HAND_OVER_SHARE = 0.7

_WHY_BY_REASON = {
    "not_resumable": "It cannot be continued elsewhere",
    "no_pod": "No other pod could continue it in time",
    "too_many_failures": f"It has broken off {MAX_ATTEMPTS} times",
}


class StreamBroken(RequestError):
    def __init__(self, route: str, reason: str) -> None:
        message = f"The response from {route} broke off. {_WHY_BY_REASON[reason]}. Send the request again."
        super().__init__(message, HTTPStatus.SERVICE_UNAVAILABLE, code="stream_broken")
        self.reason = reason  # a label of the streams_broken_total metric


class ResumingStream:
    """It is also the `Contest` for the stream's next part, once `attempt` is broken or in doubt."""

    def __init__(self, upstreams: Upstreams, state: RequestState, attempt: Attempt) -> None:
        self.attempt = attempt  # the one that gave the latest part
        self._upstreams = upstreams
        self._state = state
        self._num_breaks = 0  # The request itself may be what kills its pods, so these are limited.
        self._retry_at: dict[Upstream, float] = {}
        self._refused_since: float | None = None  # Since then, every pod that was asked has refused to continue it.
        self._stays_on: Upstream | None = None  # A hand-over from this pod took too long, so no other is tried.

    async def advance_stream(self) -> None:
        """Afterwards `attempt` has the next part. Raises `StreamBroken` if there will be none."""
        attempt = self.attempt
        if attempt.reader and attempt.reader.is_leaving and await self._hand_over():
            return
        has_advanced = await _advance_unless_in_doubt(attempt)
        if has_advanced and not attempt.is_broken:
            return

        if attempt.reader and attempt.reader.is_complete:
            attempt.has_ended = True  # The client has the whole answer.
            return
        await self._recover()

    def close(self) -> None:
        self.attempt.close()

    def next_attempt(self, running: Collection[Attempt]) -> Attempt | None:
        reader = self.attempt.reader
        if not (reader and reader.can_continue):
            hopeless_reason = "not_resumable"
        elif self._num_breaks >= MAX_ATTEMPTS:
            hopeless_reason = "too_many_failures"
        elif self._refused_since and time.monotonic() > self._refused_since + self._upstreams.timeout_seconds:
            hopeless_reason = "no_pod"
            running = [attempt for attempt in running if not attempt.upstream.is_silent]  # The others had their time.
        else:
            busy = {attempt.upstream for attempt in running}
            return self._continue_on([pod for pod in self._able_pods() if pod not in busy])

        if running:
            return None
        raise StreamBroken(self.attempt.upstream.route, hopeless_reason)

    def withdraw_hedges(self, running: Collection[Attempt]) -> list[Attempt]:
        return []  # The next part, from whichever pod, ends the race.

    async def advance(self, attempt: Attempt) -> None:
        await attempt.advance()

    def accepts(self, attempt: Attempt, running: Collection[Attempt]) -> bool:
        if attempt.is_broken:
            self._num_breaks += 1
            self._refused_since = None
            self._set_aside(attempt, "broken")
        elif attempt is not self.attempt and not self._continues_stream(attempt):
            self._refused_since = self._refused_since or time.monotonic()
            self._set_aside(attempt, "refused")
        else:
            return True
        return False

    def timeout_error(self) -> RequestError:
        return StreamBroken(self.attempt.upstream.route, "no_pod" if self.attempt.reader else "not_resumable")

    async def _recover(self) -> None:
        cut = self.attempt
        started_at = cut.last_heard_at
        self._refused_since = None
        incumbent = None
        if cut.is_broken:
            self.accepts(cut, [])
            cut.close()
        else:
            incumbent = cut

        # The checkpoints outlive their attempt, which stops counting them when it is closed.
        num_kept_bytes = cut.reader.num_bytes if cut.reader else 0
        try:
            self._state.hold(num_kept_bytes)
            winner = await race(self, self._upstreams.timeout_seconds, incumbent)
        finally:
            self._state.hold(-num_kept_bytes)
        if winner is not cut:
            self._switch_to(winner, "broken" if cut.is_broken else "silent", started_at)

    async def _hand_over(self) -> bool:
        """Tries one pod that has no queue. Meanwhile the leaving pod's response waits unread, in case that fails."""
        leaving = self.attempt
        assert leaving.reader
        leaving.upstream.is_up = False  # Its next health check would say so too.
        if not leaving.reader.can_continue or self._num_breaks >= MAX_ATTEMPTS or leaving.upstream is self._stays_on:
            return False
        successor = self._continue_on([pod for pod in self._able_pods() if not pod.load.num_waiting])
        if successor is None:
            return False

        started_at = time.monotonic()
        is_accepted = False
        try:
            async with asyncio.timeout(HAND_OVER_SHARE * self._upstreams.dead_after_seconds):
                has_advanced = await _advance_unless_in_doubt(successor)
            is_accepted = has_advanced and self.accepts(successor, [])
        except TimeoutError:
            successor.mark_failed("slow")
            self._stays_on = leaving.upstream
        finally:
            if not is_accepted:
                successor.close()
        if is_accepted:
            leaving.close()
            self._switch_to(successor, "leaving", started_at)
        return is_accepted

    def _continues_stream(self, attempt: Attempt) -> bool:
        """A continuation may end at once with an error that any pod would have given. That is no refusal."""
        if not attempt.reader or attempt.fingerprint != self.attempt.fingerprint:
            return False
        return attempt.status == HTTPStatus.OK or attempt.reader.is_complete

    def _able_pods(self) -> list[Upstream]:
        revision = self._upstreams.route_table.revisions.get(self.attempt.upstream.route)
        pods = revision.pods if revision else []
        alike = [pod for pod in pods if pod.is_responsive and pod.fingerprint == self.attempt.fingerprint]
        now = time.monotonic()
        return [pod for pod in alike if now >= self._retry_at.get(pod, 0)]

    def _continue_on(self, pods: list[Upstream]) -> Attempt | None:
        if not pods:
            return None
        pod = self._upstreams.load_balancer.pick(pods, self._state.request.prefixes)
        return Attempt(self._upstreams.egress, self._state, pod, cut=self.attempt)

    def _set_aside(self, attempt: Attempt, reason: str) -> None:
        attempt.mark_failed(reason)
        self._retry_at[attempt.upstream] = time.monotonic() + RETRY_PAUSE_SECONDS

    def _switch_to(self, successor: Attempt, reason: str, pause_started_at: float) -> None:
        route = successor.upstream.route
        self.attempt = successor
        self._state.outcome.resumes += 1
        self._upstreams.metrics.streams_resumed.labels(route, reason).inc()
        self._upstreams.metrics.resume_pause.labels(route).observe(time.monotonic() - pause_started_at)


async def _advance_unless_in_doubt(attempt: Attempt) -> bool:
    """Returns False if the attempt's upstream fell silent first."""
    deadline = asyncio.timeout(0 if attempt.is_in_doubt else None)

    def interrupt() -> None:
        if not deadline.expired():
            deadline.reschedule(0)

    with suppress(TimeoutError):
        async with deadline:
            attempt.on_doubt = interrupt
            try:
                await attempt.advance()
            finally:
                attempt.on_doubt = None
        return True
    return False
