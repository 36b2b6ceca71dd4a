"""A gateway from start to exit: start Envoy and the router, learn the routes, serve, and drain on a signal."""

import asyncio
import gc
import logging
import ssl
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import certifi
import grpc

from specfleet_api.pod import StartError
from specfleet_api.routes import Routes
from specfleet_gateway.envoy.access_log import Outcomes
from specfleet_gateway.envoy.config import certificate_secret, upstream_clusters
from specfleet_gateway.envoy.process import EnvoyProcess, ListenPort, create_private_folder
from specfleet_gateway.health.checker import HealthChecker
from specfleet_gateway.health.client import ProbeTemplate, UpstreamClient
from specfleet_gateway.health.prober import UpstreamProber
from specfleet_gateway.limits import GatewayLimits
from specfleet_gateway.metrics import GatewayMetrics
from specfleet_gateway.mirror.sender import MirrorSender
from specfleet_gateway.options import REMOTE_TIMEOUT_FACTOR, GatewayOptions
from specfleet_gateway.ports.grpc import create_grpc_server
from specfleet_gateway.ports.http import serve_http
from specfleet_gateway.proxy.egress import Egress
from specfleet_gateway.proxy.outlier_detection import OutlierDetector
from specfleet_gateway.proxy.preprocessor import RequestPreprocessor
from specfleet_gateway.proxy.retries import Upstreams
from specfleet_gateway.proxy.router import Router
from specfleet_gateway.redaction import NameModelError, Redactor
from specfleet_gateway.routing.access import AccessControl
from specfleet_gateway.routing.route_table import RouteTable, read_fallback_key
from specfleet_gateway.routing.routes_file import RoutesFile
from specfleet_gateway.services import LocalServices
from specfleet_serving import process
from specfleet_serving.auth import api_keys
from specfleet_serving.observability.access_log import AccessLog
from specfleet_serving.observability.otlp import Telemetry
from specfleet_serving.resources.memory_budget import MemoryBudget
from specfleet_serving.transport.connections import ConnectionAcceptor, app_runner
from specfleet_serving.transport.tls import TlsCertificate

SYNC_INTERVAL_SECONDS = 0.1
RENEWAL_SECONDS = 120  # The kubelet has given a renewed Secret to every pod within this time.

Watched = TypeVar("Watched")

log = logging.getLogger(__name__)


def serve(options: GatewayOptions, routes: Routes | Path) -> int:
    """`routes` are either fixed, or in a file that is followed. Returns the exit code."""

    async def run() -> None:
        async with AsyncExitStack() as cleanup:
            await _GatewayServer(options, routes, cleanup).run()

    return process.run_server(run(), options.termination_log)


class _GatewayServer:
    def __init__(self, options: GatewayOptions, routes: Routes | Path, cleanup: AsyncExitStack) -> None:
        self._options = options
        self._cleanup = cleanup
        self._folder = Path(cleanup.enter_context(create_private_folder()))
        self._ca_bundle = self._folder / "roots.pem"

        self._route_table = RouteTable()
        self._routes_file = RoutesFile(routes) if isinstance(routes, Path) else None
        if isinstance(routes, Routes):
            _check_fallback_keys(routes)
            self._route_table.apply(routes, {})

        # The operator, which writes the routes file, gives a gateway the keys of its pods. So if such a gateway has no
        # keys, its pods require none.
        keys = api_keys.from_environment()
        self._access = AccessControl(keys, backends_require_key=False if self._routes_file else None)
        self._probe_template = ProbeTemplate(keys.authorization if keys else "")
        self._certificate = TlsCertificate(*options.tls) if options.tls else None

        self._limits = GatewayLimits.for_this_process(options.max_held)
        self._budget = MemoryBudget(options.max_held, "gateway")
        self._metrics = GatewayMetrics(self._route_table, self._budget)
        self._mirror = MirrorSender(self._route_table, self._metrics, options.max_held, self._limits.min_lease_bytes)
        self._access_log = AccessLog(options.access_log)
        cleanup.callback(self._access_log.close)
        self._outcomes = Outcomes()
        self._envoy = EnvoyProcess(self._folder)
        cleanup.push_async_callback(self._envoy.close)
        self._services = LocalServices(self._route_table, self._metrics, self._envoy, self._mirror)
        self._watchers: dict[object, asyncio.Task[None]] = {}  # by upstream or revision
        self._signals = process.ShutdownSignals()

    async def run(self) -> None:
        started_at = time.monotonic()
        self._signals.listen()
        trusted = _write_ca_bundle(self._ca_bundle, self._options.ca_file)
        self._start_envoy()

        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())
        await self._cleanup.enter_async_context(session)
        self._cleanup.callback(self._cancel_watchers)
        client = UpstreamClient(session, trusted, self._probe_template)
        checker = HealthChecker(
            self._route_table, self._access, client, self._options.dead_after, self._publish_clusters
        )
        prober = UpstreamProber(self._route_table, client)

        # Only `_serve_and_drain` ever returns. The others run until it does, or end the gateway by raising.
        loops = [
            self._envoy.raise_on_exit(),
            self._envoy.log_closed_connections(),
            self._sync_routes(checker, prober),
            self._access.keys.watch_file() if self._access.keys else checker.recheck_keys(),
            self._serve_and_drain(started_at),
        ]
        if self._certificate:
            loops.append(self._certificate.watch_files())
        await process.first_completed(*loops)

    def _start_envoy(self) -> None:
        ports = [ListenPort("HTTP", "--port", self._options.port)]
        if self._options.grpc_port is not None:
            ports.append(ListenPort("gRPC", "--grpc-port", self._options.grpc_port))
        self._write_envoy_files()
        self._envoy.start(
            self._options.host, ports, bool(self._certificate), self._limits, self._options.allowed_origins
        )
        self._envoy.relay_access_log(self._access_log, self._outcomes)

    async def _serve_and_drain(self, started_at: float) -> None:
        signal_during_start = await process.first_completed(self._start_serving(), self._signals.get())
        if signal_during_start:
            return
        log.info("Ready in %.1f s, with redaction of %s", time.monotonic() - started_at, self._options.redact)

        signal_number = await self._signals.get()
        self._services.status = "stopping"
        await self._signals.drain(signal_number, self._envoy.drain, self._options.drain_timeout)

    async def _start_serving(self) -> None:
        options = self._options
        if options.admin_port is not None:
            await self._open_admin_port(options.admin_port)

        router = await self._create_router()
        await self._cleanup.enter_async_context(serve_http(self._folder / "router", router.process))
        await self._serve_on_unix_socket("router-grpc", create_grpc_server(router.process))
        await self._serve_on_unix_socket("services", self._services.grpc_server(self._access.keys, self._budget))

        ports = await self._envoy.wait_until_listening()
        self._services.http_port = ports[0]
        with_tls = " with TLS" if options.tls else ""
        for protocol, port in (("HTTP", ports[0]), ("gRPC", ports[-1])):
            log.info("Listening%s for %s on %s", with_tls, protocol, process.format_address(options.host, port))

        while not self._has_checked_every_upstream():  # noqa: ASYNC110
            await asyncio.sleep(SYNC_INTERVAL_SECONDS)
        await self._wait_for_renewal()
        gc.freeze()  # A full collection over the libraries' objects would pause every stream.
        self._services.status = "ok"
        await self._services.publish_grpc_health()

    def _has_checked_every_upstream(self) -> bool:
        has_routes = self._routes_file is None or self._routes_file.routes is not None
        return has_routes and all(upstream.is_checked for upstream in self._route_table.upstreams)

    async def _wait_for_renewal(self) -> None:
        """A new gateway may have a renewed certificate that no pod shows yet. The older gateways serve meanwhile."""
        deadline = time.monotonic() + RENEWAL_SECONDS
        while time.monotonic() < deadline:
            pods = [
                pod for revision in self._route_table.revisions.values() if revision.weight for pod in revision.pods
            ]
            if any(pod.is_up for pod in pods) or not any(pod.pins and pod.is_untrusted for pod in pods):
                return
            await asyncio.sleep(SYNC_INTERVAL_SECONDS)

    async def _create_router(self) -> Router:
        telemetry = Telemetry("specfleet-gateway", self._options.otlp_endpoint, self._options.trace_ratio)
        self._cleanup.callback(telemetry.close)
        redactor = await self._start_redactor()
        outliers = OutlierDetector(self._route_table, self._probe_template)
        egress = Egress(self._folder / "egress")
        self._cleanup.push_async_callback(egress.close)
        self._cleanup.callback(self._mirror.cancel)
        return Router(
            upstreams=Upstreams(
                self._route_table,
                self._access,
                outliers,
                egress,
                self._mirror,
                self._metrics,
                timeout_seconds=self._options.resume_timeout,
                dead_after_seconds=self._options.dead_after,
            ),
            preprocessor=RequestPreprocessor(redactor, self._metrics),
            budget=self._budget,
            min_lease_bytes=self._limits.min_lease_bytes,
            outcomes=self._outcomes,
            tracer=telemetry.tracer,
            local_handlers=self._services.client_port_handlers(),
        )

    async def _start_redactor(self) -> Redactor | None:
        if self._options.redact == "none":
            return None
        try:
            redactor = Redactor(personal_data=self._options.redact == "personal-data", names=self._options.names)
            return await self._cleanup.enter_async_context(redactor)
        except NameModelError as error:
            raise StartError(str(error)) from None

    async def _open_admin_port(self, port: int) -> None:
        host = self._options.host
        acceptor = ConnectionAcceptor("admin", is_admin=True)
        runner = app_runner(self._services.admin_app(acceptor.track, self._access.keys), shutdown_seconds=1)
        self._cleanup.push_async_callback(runner.cleanup)
        self._cleanup.callback(acceptor.stop)
        try:
            bound_port = await acceptor.open(runner, host, port)
        except OSError as error:
            raise process.cannot_listen(host, port, "admin", "--admin-port", error) from None
        log.info("Listening for admin on %s", process.format_address(host, bound_port))

    async def _serve_on_unix_socket(self, name: str, server: grpc.aio.Server) -> None:
        server.add_insecure_port(f"unix:{self._folder / name}")
        await server.start()
        self._cleanup.push_async_callback(server.stop, None)

    async def _sync_routes(self, checker: HealthChecker, prober: UpstreamProber) -> None:
        """Keeps Envoy's files, and a watcher for each upstream and revision, in step with the routes."""
        while True:
            self._reload_routes()
            self._reload_outgoing_keys()
            self._write_envoy_files()
            self._ensure_watchers(self._route_table.upstreams, checker.watch)
            self._ensure_watchers(self._route_table.revisions.values(), prober.watch)
            await self._services.publish_grpc_health()
            await asyncio.sleep(SYNC_INTERVAL_SECONDS)

    def _reload_routes(self) -> None:
        file = self._routes_file
        if not (file and file.refresh() and file.routes):
            return
        self._route_table.apply(file.routes, file.pins_by_file)
        self._mirror.follow_routes()

        summaries = [
            f"{revision.name} weighs {revision.weight:g} with {len(revision.backends)} pods"
            for revision in file.routes.revisions
        ]
        if self._route_table.mirror:
            summaries.append(f"{self._route_table.mirror.spec.revision} gets copies")
        summaries.append(f"{len(self._route_table.fallbacks)} fallbacks")
        log.info("Routes: %s", "; ".join(summaries))

    def _reload_outgoing_keys(self) -> None:
        """These are the keys that the gateway itself sends: to fallbacks, and to backends with its probes."""
        self._route_table.reload_fallback_keys()
        keys = self._access.keys
        if keys and not keys.caller(self._probe_template.authorization):  # The probes' key has been revoked.
            self._probe_template.authorization = keys.authorization

    def _ensure_watchers(
        self, subjects: Iterable[Watched], watch: Callable[[Watched], Coroutine[Any, Any, None]]
    ) -> None:
        finished = [subject for subject, task in self._watchers.items() if task.done()]
        for key in finished:
            self._watchers.pop(key).result()  # This raises the watcher's exception, if it had one.
        for subject in subjects:
            if subject not in self._watchers:
                self._watchers[subject] = asyncio.create_task(watch(subject))

    def _cancel_watchers(self) -> None:
        for task in self._watchers.values():
            task.cancel()

    async def _publish_clusters(self) -> None:
        self._write_envoy_files()
        await self._envoy.wait_for_clusters()

    def _write_envoy_files(self) -> None:
        upstreams = self._route_table.upstreams
        connect_seconds = REMOTE_TIMEOUT_FACTOR * self._options.dead_after
        version = [(one.upstream_id, one.grpc_port, one.pins and one.pins.digests) for one in upstreams]
        self._envoy.write_clusters(version, lambda: upstream_clusters(upstreams, self._ca_bundle, connect_seconds))

        if self._certificate:
            key, chain = self._certificate.pair
            self._envoy.write_config("certificate", (key, chain), lambda: certificate_secret(key, chain))


def _check_fallback_keys(routes: Routes) -> None:
    try:
        for fallback in routes.fallbacks:
            read_fallback_key(fallback)
    except ValueError as error:
        raise StartError(f"{error}.") from None


def _write_ca_bundle(bundle: Path, ca_file: Path | None) -> ssl.SSLContext:
    """Joins the system's certificates and --ca-file, since Envoy takes one file. Returns a context that trusts them."""
    files = [Path(ssl.get_default_verify_paths().cafile or certifi.where())]
    try:
        if ca_file:
            ssl.create_default_context(cafile=ca_file)  # This raises if the file holds no certificate.
            files.append(ca_file)
        bundle.write_bytes(b"\n".join(file.read_bytes() for file in files))
    except OSError:
        raise StartError(f"{ca_file} holds no PEM certificate that can be read; check --ca-file.") from None

    context = ssl.create_default_context(cafile=bundle)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Envoy also trusts a chain that ends before a root.
    return context
