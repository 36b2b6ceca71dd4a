"""The operator's process. It serves /live and /metrics, waits to be elected, and then runs the watches.

When leadership or a watch is lost it exits, and Kubernetes restarts it.
"""

import asyncio
import contextlib
import gc
import signal
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus

import aiohttp
from aiohttp import web
from kubernetes.aio.client import ApiClient
from prometheus_client import CONTENT_TYPE_LATEST, disable_created_metrics

from specfleet_operator import metrics
from specfleet_operator.config import OperatorConfig
from specfleet_operator.controller.leader_election import LeaderElector
from specfleet_operator.controller.platform import with_detected_settings
from specfleet_operator.controller.watches import Watches, list_resources
from specfleet_operator.controller.work_queue import WorkQueue
from specfleet_operator.kube.client import API_FAILURES, KubeApiError, KubeClient, connect

GC_PERIOD_SECONDS = 300.0


class ManagerError(Exception):
    """The operator cannot go on. The message is one sentence for the user, who is shown no traceback."""


async def run(
    config: OperatorConfig,
    lease_namespace: str,
    identity: str,
    host: str,
    port: int | None,
    namespaces: Sequence[str] = (),
) -> None:
    """Reconciles the given namespaces or, if there are none, the whole cluster."""
    # A full garbage collection stops everything while it visits every object, so it is made smaller and rarer.
    gc.freeze()
    gc.set_threshold(10_000, 20, 20)

    pod_session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())
    # The Lease has its own connections, so that a busy operator cannot starve its renewal.
    async with pod_session, await connect() as api, await connect() as lease_api:
        await _check_access(api, namespaces)  # This comes first, so that a broken installation never looks live.
        try:
            config = await with_detected_settings(config, KubeClient(api))
        except API_FAILURES as error:
            raise ManagerError(f"The cluster's APIs cannot be listed: {error!r}") from error
        elector = LeaderElector(KubeClient(lease_api, lease_namespace), identity)

        async with _serve_health_and_metrics(host, port):
            if await _wait_for_election(elector):
                queue = WorkQueue(api, pod_session, config)
                await _run_as_leader(Watches(api, queue, namespaces), queue, elector)


async def _check_access(api: ApiClient, namespaces: Sequence[str]) -> None:
    """Without the CRD, kopf would start as usual and watch nothing."""
    try:
        await list_resources(api, namespaces)
    except KubeApiError as error:
        message = f"SpeculativeDeployments cannot be listed ({error})."
        if error.status == HTTPStatus.NOT_FOUND:
            message += " Install the CRD: `specfleet manifests --crd | kubectl apply -f -`."
        raise ManagerError(message) from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ManagerError(f"The API server cannot be reached: {error}") from error


async def _wait_for_election(elector: LeaderElector) -> bool:
    """Returns False if the process gets SIGTERM first."""
    acquiring = asyncio.create_task(elector.acquire())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, acquiring.cancel)
    await asyncio.wait([acquiring])
    if acquiring.cancelled():
        return False
    acquiring.result()
    return True


async def _run_as_leader(watches: Watches, queue: WorkQueue, elector: LeaderElector) -> None:
    metrics.LEADER.set(1)
    stop_watching = asyncio.Event()
    renewing = asyncio.create_task(elector.renew_until_lost())
    auditing = asyncio.create_task(watches.audit_until_stale())
    watching = asyncio.create_task(watches.run(stop_watching))  # kopf takes over the signals, and returns on one.
    collecting = asyncio.create_task(collect_garbage_periodically())
    finished, _ = await asyncio.wait((renewing, auditing, watching), return_when=asyncio.FIRST_COMPLETED)

    # Reconciles stop before anything else, because another replica may be about to lead.
    await queue.shut_down()
    metrics.LEADER.set(0)
    for task in (renewing, auditing, collecting):
        task.cancel()
    stop_watching.set()
    await watching

    for task in finished:
        task.result()
    if renewing in finished:
        raise ManagerError("The Lease was lost.")
    await elector.release()
    if auditing in finished:
        raise ManagerError("The watch on SpeculativeDeployments no longer delivers edits.")


async def collect_garbage_periodically(period_seconds: float = GC_PERIOD_SECONDS) -> None:
    """Frees closed TLS connections.

    Each is a reference cycle of a few objects that holds a large buffer. The collector counts objects and not bytes,
    so it would leave them for hours.
    """
    while True:
        await asyncio.sleep(period_seconds)
        gc.collect()


async def _handle_live(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _handle_metrics(_: web.Request) -> web.Response:
    return web.Response(body=await metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    try:
        # asyncio takes :: to mean IPv6 alone. With no host, it binds whichever families the machine has.
        await web.TCPSite(runner, None if host == "::" else host, port).start()
    except OSError as error:
        raise ManagerError(f"/live and /metrics cannot be served on {host}:{port}: {error.strerror}.") from error


@contextlib.asynccontextmanager
async def _serve_health_and_metrics(host: str, port: int | None) -> AsyncIterator[None]:
    disable_created_metrics()
    app = web.Application()
    app.router.add_get("/metrics", _handle_metrics)
    app.router.add_get("/live", _handle_live)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()

    measuring_lag = asyncio.create_task(metrics.measure_loop_lag())
    try:
        if port is not None:
            await _listen(runner, host, port)
        yield
    finally:
        measuring_lag.cancel()
        await runner.cleanup()
