"""The operator's process: stand by, lead, and exit when anything that it depends on ends."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from specfleet_api.resource import PLURAL
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.kube import ApiError, Kube, connect
from specfleet_operator.lease import Lease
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


async def _elected(lease: Lease) -> bool:
    """False if the process is told to stop first."""
    standing_by = asyncio.create_task(lease.acquire())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, standing_by.cancel)
    await asyncio.wait([standing_by])
    if standing_by.cancelled():
        return False
    standing_by.result()
    return True


async def _lead(kube: Kube, workers: Workers, lease: Lease) -> None:
    watches, stop = Watches(kube, workers), asyncio.Event()
    renewal, audit = asyncio.create_task(lease.keep()), asyncio.create_task(watches.audit())
    watching = asyncio.create_task(watches.run(stop))  # kopf takes over the signals, and returns on one
    done, _ = await asyncio.wait((renewal, audit, watching), return_when=asyncio.FIRST_COMPLETED)
    await workers.stop()
    renewal.cancel()
    audit.cancel()
    stop.set()
    await watching
    for task in done:
        task.result()
    if renewal in done:
        raise Stopped("The Lease was lost.")
    await lease.release()
    if audit in done:
        raise Stopped("The watch on SpeculativeDeployments no longer delivers edits.")


async def run(config: RuntimeConfig, namespace: str, identity: str, host: str, port: int | None) -> None:
    pods = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())
    # The Lease has its own connections, so that a busy operator cannot starve its renewal.
    async with pods, await connect() as api, await connect() as lease_api:
        await _check_access(Kube(api))  # first, so that a broken installation never looks live
        lease = Lease(Kube(lease_api, namespace), identity)
        async with _liveness(host, port):
            if await _elected(lease):
                await _lead(Kube(api), Workers(api, pods, config), lease)
