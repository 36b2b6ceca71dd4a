"""Keeps large answers from holding up the event loop, and with it every other stream."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from specfleet_protocol.answers import Delta, Usage, logprobs_in

INLINE_LOGPROBS = 500  # about a millisecond of work; for less, the trip to a thread would cost more than it saved

T = TypeVar("T")
U = TypeVar("U", Usage, Usage | None)


async def shaped(shape: Callable[[Sequence[Delta], U], T], deltas: Sequence[Delta], usage: U) -> T:
    if logprobs_in(deltas) <= INLINE_LOGPROBS:
        return shape(deltas, usage)
    return await asyncio.to_thread(shape, deltas, usage)
