"""Runs a benchmark inside the sandbox's network, where it can reach Services and pods as a client does."""

import asyncio
import contextlib
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import aiohttp

from harness.report import BenchmarkResult, conclude, print_machine
from specfleet_api.pod import ADMIN_PORT, DEPLOYMENT_LABEL
from specfleet_api.resource import PLURAL
from specfleet_api.stats import PodStats
from specfleet_api.status import Status
from specfleet_operator.kube.client import JsonObject, KubeClient, connect
from specfleet_operator.observe.scraper import POD_STATS
from specfleet_sandbox import sandbox
from specfleet_sandbox.demo import workload
from specfleet_sandbox.demo.watch import current_status, is_condition_true, ready_summary
from specfleet_sandbox.display import Display

INSIDE_FLAG = "--inside"
FIRST_START_SECONDS = 600  # A first start compiles the kernels.


@dataclass(frozen=True)
class BenchDeployment:
    kube: KubeClient
    name: str

    async def patch(self, patch: JsonObject) -> None:
        await self.kube.patch(f"{PLURAL}/{self.name}", patch)

    async def wait_for(self, predicate: Callable[[Status], object], timeout_seconds: float = 180) -> Status:
        """Waits for a status of the latest spec that satisfies the predicate. If none comes, the benchmark fails."""
        last_seen = Status()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while body := await self.kube.get(f"{PLURAL}/{self.name}"):
                    status = current_status(body)
                    if status:
                        last_seen = status
                        if predicate(status):
                            return status
                    await asyncio.sleep(0.25)
        conclude(False, f"{self.name} got no further than {ready_summary(last_seen)}")

    async def status(self) -> Status:
        """Waits until the operator has seen the latest spec."""
        return await self.wait_for(lambda _: True)

    async def pods(self) -> list[JsonObject]:
        return await self.kube.list_objects("pods", f"{DEPLOYMENT_LABEL}={self.name}")


async def fetch_stats(session: aiohttp.ClientSession, pod: JsonObject) -> PodStats:
    async with session.get(f"http://{pod['status']['podIP']}:{ADMIN_PORT}/stats") as response:
        return POD_STATS.validate_json(await response.read())


@contextlib.asynccontextmanager
async def deployed(**spec: Any) -> AsyncIterator[BenchDeployment]:
    async with await connect() as api:
        deployment = BenchDeployment(KubeClient(api, "default"), f"bench-{secrets.token_hex(2)}")
        await deployment.kube.create(PLURAL, workload.deployment(deployment.name, **spec))
        try:
            await deployment.wait_for(lambda status: is_condition_true(status, "Ready"), FIRST_START_SECONDS)
            await asyncio.sleep(3)  # for kube-proxy and DNS to learn of the Service
            yield deployment
        finally:
            await deployment.kube.delete(f"{PLURAL}/{deployment.name}")


def run_in_sandbox(
    module: str,
    measure: Callable[[], Coroutine[None, None, BenchmarkResult]],
    models: Sequence[str] = workload.MODELS,
    num_nodes: int = 1,
) -> NoReturn:
    """Starts the sandbox, and runs `module` again inside its network. That second process calls `measure`."""
    if INSIDE_FLAG in sys.argv:
        result = asyncio.run(measure())
        conclude(result.met, result.figure)

    print_machine()
    with sandbox.running(models, Display(), sandbox.Topology(num_nodes)) as cluster:
        command = [*cluster.prefix, sys.executable, "-uPm", module, *sys.argv[1:], INSIDE_FLAG]
        exit_code = subprocess.run(command, env=cluster.env).returncode
    sys.exit(exit_code)
