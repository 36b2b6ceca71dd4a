"""The clients: most behave well, and the rest disconnect early, read slowly or send bad input."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from soak import cases, clients, references
from soak.cases import SoakCase
from soak.clients import Send, SoakRequest
from soak.responses import ReceivedResponse, RequestEnding, classify, classify_bad_input

PROTOCOLS = {"HTTP": clients.http_connection, "gRPC": clients.grpc_connection}
BEHAVIOR_WEIGHTS = {"normal": 60, "disconnects": 15, "slow": 10, "bad input": 15}
LONG_STREAM = "long stream"
UNSEEDED_STREAM = "long stream with no seed"
HANG_SECONDS = 120  # A request that has had neither a response nor an error for this long counts as hung.
MEAN_THINK_SECONDS = 0.8  # between one client's requests
NUM_LONG_STREAMS = 4  # over each protocol, during a kill
NUM_TENANTS = 4
EXPECTED_ENDINGS = (RequestEnding.ANSWERED, RequestEnding.REFUSED, RequestEnding.ABANDONED)


@dataclass(frozen=True)
class SoakRoute:
    """The way in to one of the deployments."""

    name: str
    host: str
    has_gateway: bool


@dataclass(frozen=True)
class SoakOutcome:
    route: str
    protocol: str
    behavior: str
    sent_at: float
    ended_at: float
    ending: RequestEnding
    had_output: bool
    details: str = ""  # of an unexpected ending


@dataclass(frozen=True)
class _Unscored:
    case: SoakCase
    response: ReceivedResponse
    record: Callable[[RequestEnding], None]


class SoakTraffic:
    def __init__(self, reference_by_case: Mapping[SoakCase, ReceivedResponse], seed: int) -> None:
        self.outcomes: list[SoakOutcome] = []
        self._references = reference_by_case
        self._unscored: list[_Unscored] = []
        self._rng = random.Random(seed)
        self._in_flight: set[asyncio.Future[None]] = set()
        self._may_send = asyncio.Event()
        self._may_send.set()

    async def run_client(self, route: SoakRoute, protocol: str) -> None:
        """Keeps each connection for some requests and, like most libraries, drops one on which a request failed."""
        while True:
            async with PROTOCOLS[protocol](route.host) as send:
                for _ in range(self._rng.randint(1, 20)):
                    await asyncio.sleep(self._rng.expovariate(1 / MEAN_THINK_SECONDS))
                    await self._may_send.wait()
                    (behavior,) = self._rng.choices(list(BEHAVIOR_WEIGHTS), list(BEHAVIOR_WEIGHTS.values()))
                    case = self._choose_case(protocol, behavior)
                    response = ReceivedResponse()
                    await self._send(send, route, protocol, behavior, case, response)
                    if response.error is not None and (response.status is None or response.status >= 500):
                        break

    @asynccontextmanager
    async def long_streams(self, route: SoakRoute) -> AsyncIterator[None]:
        """Overfills the KV caches. The block is entered once most streams have begun, and left once all have ended."""

        async def stream(protocol: str, response: ReceivedResponse) -> None:
            case = self._rng.choice(cases.LONG + cases.UNSEEDED)
            behavior = UNSEEDED_STREAM if case in cases.UNSEEDED else LONG_STREAM
            async with PROTOCOLS[protocol](route.host) as send:
                await self._send(send, route, protocol, behavior, case, response)

        responses: dict[asyncio.Task[None], ReceivedResponse] = {}

        def num_not_begun() -> int:
            return sum(not response.choices and not task.done() for task, response in responses.items())

        async with asyncio.TaskGroup() as group:
            for protocol in PROTOCOLS:
                for _ in range(NUM_LONG_STREAMS):
                    response = ReceivedResponse()
                    responses[group.create_task(stream(protocol, response))] = response
            while num_not_begun() > NUM_LONG_STREAMS // 2:
                await asyncio.wait(responses, timeout=0.01)
            yield

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """No request is in flight during the block, though connections stay open."""
        self._may_send.clear()
        while self._in_flight:
            await asyncio.wait(self._in_flight)
        try:
            yield
        finally:
            self._may_send.set()

    async def score_unseeded(self, host: str) -> None:
        """Gives their outcomes to the streams that had no seed."""
        while self._unscored:
            unscored = self._unscored.pop()
            reference = await references.score(host, unscored.case, unscored.response.token_ids)
            unscored.record(classify(unscored.response, reference))

    def _choose_case(self, protocol: str, behavior: str) -> SoakCase:
        if behavior == "bad input":
            return self._rng.choice([case for case in cases.BAD if protocol == "HTTP" or case.raw_body is None])
        if behavior == "disconnects" and self._rng.random() < 0.5:
            return self._rng.choice(cases.LONG)
        return self._rng.choice(cases.GOOD)

    def _make_request(self, route: SoakRoute, behavior: str, case: SoakCase) -> SoakRequest:
        rng = self._rng
        # Most requests share a prefix cache with others. An occasional new tenant shows any leak of per-tenant state.
        tenant = rng.randrange(NUM_TENANTS) if rng.random() < 0.9 else rng.getrandbits(64)
        fields = case.fields | {"cache_salt": f"tenant {tenant:x}"}
        if route.has_gateway and "prompt" in fields:
            fields["prompt"] = fields["prompt"].replace(cases.PLACEHOLDER, f"user{rng.getrandbits(32)}@example.org")

        is_long = behavior in (LONG_STREAM, UNSEEDED_STREAM)
        request = SoakRequest(fields, case.raw_body, is_streamed=is_long or rng.random() < 0.6)
        if behavior == "slow":
            return replace(request, read_pause_seconds=rng.uniform(0.02, 0.15))
        return replace(request, stalls_upload=behavior == "disconnects" and rng.random() < 0.1)

    async def _send(
        self, send: Send, route: SoakRoute, protocol: str, behavior: str, case: SoakCase, response: ReceivedResponse
    ) -> None:
        request = self._make_request(route, behavior, case)
        sent_at = time.monotonic()
        disconnects = behavior == "disconnects"
        # A disconnection comes after a millisecond to a second: before the request is read, in the queue, in prefill or
        # in decoding.
        timeout = 10 ** self._rng.uniform(-3, 0) if disconnects else HANG_SECONDS

        done = asyncio.get_running_loop().create_future()
        self._in_flight.add(done)
        try:
            await asyncio.wait_for(send(request, response), timeout)
        except TimeoutError:
            response.interrupted = RequestEnding.ABANDONED if disconnects else RequestEnding.HUNG
        self._in_flight.remove(done)
        done.set_result(None)

        ended_at = time.monotonic()

        def record(ending: RequestEnding) -> None:
            details = "" if ending in EXPECTED_ENDINGS else f"{request!s:.400}: {response.error}: {response!s:.2000}"
            had_output = bool(response.choices)
            outcome = SoakOutcome(route.name, protocol, behavior, sent_at, ended_at, ending, had_output, details)
            self.outcomes.append(outcome)

        if case.expected_status:
            record(classify_bad_input(response, case.expected_status))
        elif case in cases.UNSEEDED:
            self._unscored.append(_Unscored(case, response, record))
        else:
            record(classify(response, self._references[case]))
