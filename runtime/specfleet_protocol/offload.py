"""Keeps a large request from holding up the event loop, and with it every other stream."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

INLINE_BYTES = 2**14  # a few milliseconds at most, which a trip to a thread would only add to
HUGE_BYTES = 2**18  # in a gateway these take turns, so that none keeps an ordinary request waiting

T = TypeVar("T")


async def parsed(size: int, parse: Callable[[], T]) -> T:
    return parse() if size <= INLINE_BYTES else await asyncio.to_thread(parse)
