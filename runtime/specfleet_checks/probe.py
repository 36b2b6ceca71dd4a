"""Synthetic traffic for servers that have none. It judges nothing: each server measures itself."""

import asyncio
import itertools
from collections.abc import Callable, Sequence

from specfleet_checks.client import Client, RequestFailed

AFTER_FAILURE = 1.0  # seconds


async def _probe(client: Client, prompts: Sequence[str], max_tokens: int, say: Callable[[str], object]) -> None:
    said = None
    for prompt in itertools.cycle(prompts):
        try:
            await client.generate(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True)
            outcome = f"{client.url} answers"
        except RequestFailed as error:
            outcome = str(error)
            await asyncio.sleep(AFTER_FAILURE)
        if outcome != said:
            say(said := outcome)


async def run(
    urls: Sequence[str], prompts: Sequence[str], max_tokens: int, api_key: str | None, say: Callable[[str], object]
) -> None:
    """Keeps one request in flight at each URL, until cancelled."""

    async def one(url: str) -> None:
        async with Client(url, api_key=api_key) as client:
            await _probe(client, prompts, max_tokens, say)

    await asyncio.gather(*map(one, urls))
