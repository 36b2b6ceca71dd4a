"""One-token requests that time a revision's first token when its traffic cannot.

That is while its circuit is open, and when an answer is late that may only be long, or have a heavy prompt.
"""

import asyncio
import random
import time
from http import HTTPStatus

from specfleet_gateway.caller import NO_ANSWER, Caller
from specfleet_gateway.table import Group, Table
from specfleet_gateway.targets import Target

PAUSE = 0.25  # seconds
CALM_SECONDS = 2  # after a probe has cleared a doubt
MOST_PODS = 8


class Prober:
    def __init__(self, table: Table, caller: Caller) -> None:
        self._table = table
        self._caller = caller

    async def watch(self, group: Group) -> None:
        while self._table.groups.get(group.name) is group:
            await asyncio.sleep(PAUSE)
            live = [pod for pod in group.pods if pod.up]
            doubts, group.doubts = group.doubts, []
            if group.circuit.open:
                verdicts = await asyncio.gather(*map(self._probe, random.sample(live, min(len(live), MOST_PODS))))
                group.circuit.probed(time.monotonic(), True in verdicts and False not in verdicts)
            elif doubts:
                await self._settle(group, doubts)

    async def _settle(self, group: Group, doubts: list[Target]) -> None:
        """A slow probe speaks for the late answers of its pod too."""
        pod = doubts[-1]
        if await self._probe(pod) is False:
            for _ in range(1 + doubts.count(pod)):
                group.circuit.first_token(time.monotonic(), slow=True)
        else:
            await asyncio.sleep(CALM_SECONDS)

    async def _probe(self, pod: Target) -> bool | None:
        """Whether it answered within the limit; None if it failed."""
        sample = self._caller.sample
        try:
            async with asyncio.timeout(self._table.latency_limit):
                url = pod.spec.url + sample.path
                async with await self._caller.ask(pod, url, sample.authorization, sample.body) as response:
                    await response.read()
        except TimeoutError:
            return False
        except NO_ANSWER:
            return None
        busy = response.status == HTTPStatus.TOO_MANY_REQUESTS
        return None if busy or response.status >= HTTPStatus.INTERNAL_SERVER_ERROR else True
