"""The operator's process: stand by, lead, and exit when anything that it depends on ends."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from specfleet_api.resource import PLURAL
from specfleet_operator import lease
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.kube import ApiError, Kube, connect
from specfleet_operator.watches import Watches
from specfleet_operator.worker import Workers


class Stopped(Exception):
    """The operator cannot go on, for a reason that fits in one sentence."""


@contextlib.asynccontextmanager
async def _liveness(host: str, port: int | None) -> AsyncIterator[None]:
    async def live(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application()
    app.router.add_get("/live", live)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        if port is not None:
            await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()


async def _check_access(kube: Kube) -> None:
    """kopf would start without the CRD, and watch nothing."""
    try:
        await kube.metadata(PLURAL)
    except ApiError as error:
        hint = " Install the CRD: `specfleet manifests --crd | kubectl apply -f -`." if error.status == 404 else ""
        raise Stopped(f"SpeculativeDeployments cannot be listed ({error}).{hint}") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Stopped(f"The API server cannot be reached: {error}") from error


async def _lead(kube: Kube, workers: Workers, election: asyncio.Task[None]) -> None:
    watches, stop = Watches(kube, workers), asyncio.Event()
    audit = asyncio.create_task(watches.audit())
    watching = asyncio.create_task(watches.run(stop))  # kopf takes over the signals, and returns on one
    done, _ = await asyncio.wait((election, audit, watching), return_when=asyncio.FIRST_COMPLETED)
    await workers.stop()
    audit.cancel()
    stop.set()
    await watching
    if election in done:
        raise Stopped("The Lease was lost.") from election.exception()
    if audit in done:
        raise Stopped(str(audit.exception()))


async def run(config: RuntimeConfig, namespace: str, identity: str, host: str, port: int | None) -> None:
    leading, signalled = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signalled.set)
    pods = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())
    # The Lease has its own connections, so that a busy operator cannot starve its renewal.
    async with pods, await connect() as api, await connect() as lease_api, _liveness(host, port):
        await _check_access(Kube(api))
        election = asyncio.create_task(lease.hold(lease_api, namespace, identity, leading))
        standby = [election, *(asyncio.create_task(event.wait()) for event in (leading, signalled))]
        try:
            await asyncio.wait(standby, return_when=asyncio.FIRST_COMPLETED)
            if not signalled.is_set():
                await _lead(Kube(api), Workers(api, pods, config), election)
        finally:
            for task in standby:
                task.cancel()
