"""The clients: most behave, and the rest leave early, read slowly or send bad input."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from soak import cases, clients
from soak.cases import Case
from soak.clients import Ask, Question
from soak.replies import Ending, Reply, ending, ending_of_bad_input

PROTOCOLS = {"HTTP": clients.over_http, "gRPC": clients.over_grpc}
MANNERS = {"polite": 60, "leaves": 15, "slow": 10, "bad": 15}  # in 100 requests
PATIENCE = 120  # seconds, after which a request has been left with neither an answer nor an error
THINKING = 0.8  # mean seconds between one client's requests
RUSH = 4  # long answers over each protocol
TENANTS = 4


@dataclass(frozen=True)
class Route:
    name: str
    host: str
    redacts: bool


@dataclass(frozen=True)
class Outcome:
    route: str
    protocol: str
    manner: str
    sent: float
    ended: float
    ending: Ending
    begun: bool  # part of the answer had arrived
    note: str = ""


class Crowd:
    def __init__(self, references: Mapping[Case, Reply], seed: int) -> None:
        self.outcomes: list[Outcome] = []
        self._references, self._chance = references, random.Random(seed)
        self._in_flight: set[asyncio.Future[None]] = set()
        self._open = asyncio.Event()
        self._open.set()

    async def client(self, route: Route, protocol: str) -> None:
        """Keeps each connection for some requests, and like most libraries drops one that has failed."""
        chance = self._chance
        while True:
            async with PROTOCOLS[protocol](route.host) as ask:
                for _ in range(chance.randint(1, 20)):
                    await asyncio.sleep(chance.expovariate(1 / THINKING))
                    await self._open.wait()
                    (manner,) = chance.choices(list(MANNERS), list(MANNERS.values()))
                    case = self._case(protocol, manner)
                    if await self._send(ask, route, protocol, manner, case, Reply()) is Ending.FAILED:
                        break

    @asynccontextmanager
    async def rush(self, route: Route) -> AsyncIterator[None]:
        """Overfills the caches with long streams. The block begins once most have, and they end with it."""

        async def stream(protocol: str, reply: Reply) -> None:
            async with PROTOCOLS[protocol](route.host) as ask:
                await self._send(ask, route, protocol, "rushes", self._chance.choice(cases.LONG), reply)

        replies = [(protocol, Reply()) for protocol in PROTOCOLS for _ in range(RUSH)]
        async with asyncio.TaskGroup() as group:
            streams = {group.create_task(stream(protocol, reply)): reply for protocol, reply in replies}
            while sum(not (reply.choices or task.done()) for task, reply in streams.items()) > RUSH // 2:
                await asyncio.wait(streams, timeout=0.01)
            yield

    @asynccontextmanager
    async def hushed(self) -> AsyncIterator[None]:
        """No request is in flight during the block, though connections stay open."""
        self._open.clear()
        while self._in_flight:
            await asyncio.wait(self._in_flight)
        try:
            yield
        finally:
            self._open.set()

    def _case(self, protocol: str, manner: str) -> Case:
        if manner == "bad":
            return self._chance.choice([case for case in cases.BAD if protocol == "HTTP" or case.body is None])
        return self._chance.choice(cases.LONG if manner == "leaves" and self._chance.random() < 0.5 else cases.GOOD)

    def _question(self, route: Route, manner: str, case: Case) -> Question:
        chance = self._chance
        # Most share a cache with others. A stranger now and then shows up whatever is kept for each tenant.
        salt = chance.randrange(TENANTS) if chance.random() < 0.9 else chance.getrandbits(64)
        fields = case.fields | {"cache_salt": f"tenant {salt:x}"}
        if route.redacts and "prompt" in fields:
            fields["prompt"] = fields["prompt"].replace(cases.PLACEHOLDER, f"user{chance.getrandbits(32)}@example.org")
        question = Question(fields, case.body, streamed=manner == "rushes" or chance.random() < 0.6)
        if manner == "slow":
            return replace(question, pause=chance.uniform(0.02, 0.15))
        return replace(question, trickles=manner == "leaves" and chance.random() < 0.1)

    async def _send(self, ask: Ask, route: Route, protocol: str, manner: str, case: Case, reply: Reply) -> Ending:
        question, sent = self._question(route, manner, case), time.monotonic()
        # From a millisecond to a second: before the request is read, in the queue, in its prompt or in its answer.
        limit = 10 ** self._chance.uniform(-3, 0) if manner == "leaves" else PATIENCE
        self._in_flight.add(done := asyncio.get_running_loop().create_future())
        with suppress(TimeoutError):
            reply.interrupted = Ending.LEFT if manner == "leaves" else Ending.HUNG
            await asyncio.wait_for(ask(question, reply), limit)
            reply.interrupted = None
        self._in_flight.remove(done)
        done.set_result(None)
        end = ending_of_bad_input(reply, case.refusal) if case.refusal else ending(reply, self._references[case])
        note = "" if end in (Ending.ANSWERED, Ending.REFUSED, Ending.LEFT) else f"{question!s:.400}: {reply!s:.2000}"
        self.outcomes.append(
            Outcome(route.name, protocol, manner, sent, time.monotonic(), end, bool(reply.choices), note)
        )
        return end


async def reference_answers(host: str) -> dict[Case, Reply]:
    """One at a time, each whole, and with no cached prefix."""
    references = {case: Reply() for case in (*cases.GOOD, *cases.LONG)}
    async with clients.over_http(host) as ask:
        for number, (case, reply) in enumerate(references.items()):
            await ask(Question(case.fields | {"cache_salt": f"reference {number}"}, streamed=False), reply)
            if reply.error is not None:
                raise RuntimeError(f"There is no reference answer to {case.fields}: {reply.error}")
    return references
