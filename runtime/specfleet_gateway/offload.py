"""Which work on a request is done on the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

INLINE_BYTES = 2**14  # a few milliseconds at most, which a trip to a thread would only add to
HUGE_BYTES = 2**18  # these take turns, so that none keeps an ordinary request waiting

T = TypeVar("T")


async def sized(size: int, work: Callable[[], T]) -> T:
    return work() if size <= INLINE_BYTES else await asyncio.to_thread(work)
