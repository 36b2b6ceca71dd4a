"""Runs a request's attempts until one of them is accepted.

Mostly there is one at a time. But a pod that has fallen silent may only be slow, so its attempt is not given up: the
next one runs beside it, as a hedged request, and whichever delivers first wins. A false alarm then costs a stream a
prefill. A response that is not streamed delivers nothing until it is whole, so its hedge ends if the pod recovers.
"""

import asyncio
import time
from collections.abc import Collection
from typing import Protocol

from specfleet_gateway.proxy.attempt import Attempt
from specfleet_protocol.errors import RequestError

POLL_SECONDS = 0.05  # while a request has nowhere to go
HEDGED_POLL_SECONDS = 0.25  # while it has several attempts
# An upstream that has broken or refused an attempt gets no other for this long. By then its health has been checked.
RETRY_PAUSE_SECONDS = 0.25


class Contest(Protocol):
    """The rules of a race. `running` are its attempts that have not finished."""

    def next_attempt(self, running: Collection[Attempt]) -> Attempt | None:
        """Called while all of `running` are in doubt. Returns None to wait, and raises if waiting cannot help."""

    def withdraw_hedges(self, running: Collection[Attempt]) -> list[Attempt]:
        """Returns the attempts that are no longer needed, for the race to close. `running` has the oldest first."""

    async def advance(self, attempt: Attempt) -> None: ...

    def accepts(self, attempt: Attempt, running: Collection[Attempt]) -> bool: ...

    def timeout_error(self) -> RequestError: ...


async def race(contest: Contest, timeout_seconds: float, incumbent: Attempt | None = None) -> Attempt:
    """Closes every attempt but the winner. It gives up after `timeout_seconds` with no live upstream at work.

    Each new attempt starts that time again, so the contest must not offer them for ever.
    """
    tasks: dict[Attempt, asyncio.Task[None]] = {}
    changed = asyncio.Event()
    stranded_since: float | None = None

    def start(attempt: Attempt) -> None:
        attempt.on_doubt = changed.set
        tasks[attempt] = asyncio.create_task(contest.advance(attempt))
        tasks[attempt].add_done_callback(lambda _: changed.set())

    try:
        if incumbent:
            start(incumbent)
        while True:
            winner = _take_winner(contest, tasks)
            if winner:
                return winner

            for hedge in contest.withdraw_hedges(tasks):
                _abandon(hedge, tasks.pop(hedge))

            is_stuck = all(attempt.is_in_doubt for attempt in tasks)
            if is_stuck:
                challenger = contest.next_attempt(tasks)
                if challenger:
                    start(challenger)
                    stranded_since = None
                    continue
                if any(not attempt.upstream.is_silent for attempt in tasks):
                    stranded_since = None
                elif stranded_since is None:
                    stranded_since = time.monotonic()
                elif time.monotonic() > stranded_since + timeout_seconds:
                    raise contest.timeout_error()
                await _wait(changed, POLL_SECONDS)
            else:
                stranded_since = None
                await _wait(changed, HEDGED_POLL_SECONDS if len(tasks) > 1 else None)
    finally:
        for attempt, task in tasks.items():
            _abandon(attempt, task)


def _abandon(attempt: Attempt, task: asyncio.Task[None]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()  # Otherwise asyncio would log it.
    attempt.close()


def _take_winner(contest: Contest, tasks: dict[Attempt, asyncio.Task[None]]) -> Attempt | None:
    """Judges the attempts that have finished, and takes them out of `tasks`."""
    for attempt in [attempt for attempt, task in tasks.items() if task.done()]:
        tasks[attempt].result()  # This raises if the memory budget is full.
        is_accepted = contest.accepts(attempt, [other for other in tasks if other is not attempt])
        del tasks[attempt]
        if is_accepted:
            attempt.on_doubt = None
            return attempt
        attempt.close()
    return None


async def _wait(changed: asyncio.Event, seconds: float | None) -> None:
    changed.clear()
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, changed.set)
    await changed.wait()
    if timer:
        timer.cancel()
