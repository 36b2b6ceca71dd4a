"""The soak itself, which is a series of rounds.

A round kills something, waits for recovery with a new K, lets traffic run undisturbed for a while, and then pauses the
traffic to audit that every pod has freed its pages.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from soak import kills, processes
from soak.deployments import DIRECT, VIA_GATEWAY, SoakedDeployment, eventually, first_revisions
from soak.kills import Kill
from soak.processes import Histories
from soak.references import fetch_references
from soak.traffic import PROTOCOLS, SoakOutcome, SoakTraffic
from specfleet_api.stats import PodStats
from specfleet_api.status import Status
from specfleet_operator.kube.client import KubeClient, connect
from specfleet_sandbox.sandbox import OPERATOR_NAMESPACE

NUM_CLIENTS = 3  # for each route and protocol
CALM_SECONDS = 12
ALLOWED_K_BY_ROUND = ([5], [0], [3], [1], [8], [2], [0, 1, 3, 5])  # With the last, the operator chooses.

StatsByRoute = dict[str, dict[str, PodStats]]  # and then by pod


@dataclass
class SoakRound:
    kill: Kill
    killed_at: float
    recovered_at: float | None = None
    num_resumed: int = 0  # streams that the gateways moved to another pod
    after_recovery: StatsByRoute = field(default_factory=dict)
    audit: StatsByRoute = field(default_factory=dict)


@dataclass(frozen=True)
class SoakRecord:
    seconds: float
    outcomes: list[SoakOutcome]
    rounds: list[SoakRound]
    histories: Histories
    final_statuses: dict[str, Status]  # by route
    warnings: list[str]


@dataclass(frozen=True)
class _Soak:
    deployments: Mapping[str, SoakedDeployment]
    operator_kube: KubeClient
    traffic: SoakTraffic

    async def run(self, seconds: float) -> SoakRecord:
        histories = Histories()
        started = time.monotonic()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(processes.sample_forever(histories))]
            for soaked, protocol, _ in itertools.product(self.deployments.values(), PROTOCOLS, range(NUM_CLIENTS)):
                tasks.append(group.create_task(self.traffic.run_client(soaked.route, protocol)))
            rounds = await self._run_rounds(started, seconds)
            async with self.traffic.paused():
                for task in tasks:
                    task.cancel()

        statuses = {route: await soaked.status() for route, soaked in self.deployments.items()}
        warnings = [warning for soaked in self.deployments.values() for warning in await soaked.warning_events()]
        return SoakRecord(time.monotonic() - started, self.traffic.outcomes, rounds, histories, statuses, warnings)

    async def set_k_and_check_ready(self, allowed_k: list[int]) -> bool:
        are_ready = [await soaked.set_k_and_check_ready(allowed_k) for soaked in self.deployments.values()]
        return all(are_ready)

    async def _run_rounds(self, started: float, seconds: float) -> list[SoakRound]:
        rounds = []
        schedule = kills.schedule(progress=lambda: (time.monotonic() - started) / seconds)
        for kill, allowed_k in zip(schedule, itertools.cycle(ALLOWED_K_BY_ROUND)):
            num_earlier_outcomes = len(self.traffic.outcomes)
            soak_round = await self._run_round(kill, allowed_k)
            rounds.append(soak_round)
            _print_round(soak_round, started, self.traffic.outcomes[num_earlier_outcomes:])
            if soak_round.recovered_at is None:
                break
        return rounds

    async def _run_round(self, kill: Kill, allowed_k: list[int]) -> SoakRound:
        prepared = await eventually(partial(kills.prepare, kill, self.deployments, self.operator_kube))
        if prepared is None:
            return SoakRound(kill, killed_at=time.monotonic())
        count_resumed = self.deployments[VIA_GATEWAY].count_resumed_streams
        resumed_before = await count_resumed() if kill.tests_resuming else Counter()
        async with self.traffic.long_streams(self.deployments[kill.route].route):
            soak_round = SoakRound(kill, killed_at=time.monotonic())
            await prepared.execute()

        if not await eventually(prepared.has_recovered):
            return soak_round
        if not await eventually(partial(self.set_k_and_check_ready, allowed_k)):
            return soak_round
        soak_round.recovered_at = time.monotonic()
        if kill.tests_resuming:
            soak_round.num_resumed = (await count_resumed() - resumed_before).total()
        soak_round.after_recovery = await self._read_stats(SoakedDeployment.stats)

        await asyncio.sleep(CALM_SECONDS)
        async with self.traffic.paused():
            await self.traffic.score_unseeded(self.deployments[DIRECT].route.host)
            soak_round.audit = await self._read_stats(SoakedDeployment.stats_once_idle)
        return soak_round

    async def _read_stats(self, read: Callable[[SoakedDeployment], Awaitable[dict[str, PodStats]]]) -> StatsByRoute:
        return {route: await eventually(partial(read, soaked)) or {} for route, soaked in self.deployments.items()}


def _print_round(soak_round: SoakRound, started: float, outcomes: list[SoakOutcome]) -> None:
    if soak_round.recovered_at is None:
        recovery = "never Ready again"
    else:
        recovery = f"Ready after {soak_round.recovered_at - soak_round.killed_at:.0f} s"
    counts = Counter(outcome.ending for outcome in outcomes)
    endings = ", ".join(f"{count} {ending}" for ending, count in counts.most_common())
    resumed = f"{soak_round.num_resumed} streams resumed; " if soak_round.kill.tests_resuming else ""
    print(f"{soak_round.killed_at - started:5.0f} s  {soak_round.kill}. {recovery}; {resumed}{endings}")


async def run_soak(seconds: float, seed: int) -> SoakRecord:
    async with first_revisions() as deployments, await connect() as api:
        references = await fetch_references(deployments[DIRECT].route.host)
        print(f"Took {len(references)} reference answers. Rolling out the revisions under test.")
        await asyncio.gather(*(soaked.roll_out_second_revision() for soaked in deployments.values()))

        soak = _Soak(deployments, KubeClient(api, OPERATOR_NAMESPACE), SoakTraffic(references, seed))
        if not await eventually(partial(soak.set_k_and_check_ready, ALLOWED_K_BY_ROUND[-1])):
            raise RuntimeError("The deployments never came to their full size.")
        return await soak.run(seconds)
