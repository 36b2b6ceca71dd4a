"""The operator's process: stand by, lead, and exit when anything that it depends on ends."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import AsyncIterator, Sequence

import aiohttp
from aiohttp import web
from kubernetes.aio.client import ApiClient
from prometheus_client import CONTENT_TYPE_LATEST, disable_created_metrics

from specfleet_operator import metrics
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.kube import ApiError, Kube, connect
from specfleet_operator.lease import Lease
from specfleet_operator.watches import Watches, resources
from specfleet_operator.worker import Workers

SWEEP = 300.0  # seconds


class Stopped(Exception):
    """The operator cannot go on, for a reason that fits in one sentence."""


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise Stopped(f"/live and /metrics cannot be served on {host}:{port}: {error.strerror}.") from error


@contextlib.asynccontextmanager
async def _serving(host: str, port: int | None) -> AsyncIterator[None]:
    async def live(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def exposition(_: web.Request) -> web.Response:
        return web.Response(body=await metrics.exposition(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    disable_created_metrics()
    app = web.Application()
    app.router.add_get("/metrics", exposition)
    app.router.add_get("/live", live)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    lag = asyncio.create_task(metrics.measure_lag())
    try:
        if port is not None:
            await _listen(runner, host, port)
        yield
    finally:
        lag.cancel()
        await runner.cleanup()


async def _check_access(api: ApiClient, namespaces: Sequence[str]) -> None:
    """kopf would start without the CRD, and watch nothing."""
    try:
        await resources(api, namespaces)
    except ApiError as error:
        hint = " Install the CRD: `specfleet manifests --crd | kubectl apply -f -`." if error.status == 404 else ""
        raise Stopped(f"SpeculativeDeployments cannot be listed ({error}).{hint}") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Stopped(f"The API server cannot be reached: {error}") from error


async def _elected(lease: Lease) -> bool:
    """False if the process is told to stop first."""
    standing_by = asyncio.create_task(lease.acquire())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, standing_by.cancel)
    await asyncio.wait([standing_by])
    if standing_by.cancelled():
        return False
    standing_by.result()
    return True


async def sweep(period: float = SWEEP) -> None:
    """A closed TLS connection is a cycle of few objects and a large buffer, which would wait hours for a collection."""
    while True:
        await asyncio.sleep(period)
        gc.collect()


async def _lead(watches: Watches, workers: Workers, lease: Lease) -> None:
    metrics.LEADER.set(1)
    stop = asyncio.Event()
    renewal, audit = asyncio.create_task(lease.keep()), asyncio.create_task(watches.audit())
    watching = asyncio.create_task(watches.run(stop))  # kopf takes over the signals, and returns on one
    sweeping = asyncio.create_task(sweep())
    done, _ = await asyncio.wait((renewal, audit, watching), return_when=asyncio.FIRST_COMPLETED)
    await workers.stop()
    metrics.LEADER.set(0)
    renewal.cancel()
    audit.cancel()
    sweeping.cancel()
    stop.set()
    await watching
    for task in done:
        task.result()
    if renewal in done:
        raise Stopped("The Lease was lost.")
    await lease.release()
    if audit in done:
        raise Stopped("The watch on SpeculativeDeployments no longer delivers edits.")


async def run(
    config: RuntimeConfig,
    lease_namespace: str,
    identity: str,
    host: str,
    port: int | None,
    namespaces: Sequence[str] = (),
) -> None:
    """With no `namespaces`, it reconciles the whole cluster."""
    # A full collection stops everything for as long as it takes to visit every object.
    gc.freeze()
    gc.set_threshold(10_000, 20, 20)
    pods = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())
    # The Lease has its own connections, so that a busy operator cannot starve its renewal.
    async with pods, await connect() as api, await connect() as lease_api:
        await _check_access(api, namespaces)  # first, so that a broken installation never looks live
        lease = Lease(Kube(lease_api, lease_namespace), identity)
        async with _serving(host, port):
            if await _elected(lease):
                workers = Workers(api, pods, config)
                await _lead(Watches(api, workers, namespaces), workers, lease)
