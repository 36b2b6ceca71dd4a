"""A real `specfleet gateway`, and a small server whose answers a test decides."""

import asyncio
import json
import re
import secrets
import signal
import ssl
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from gateway_bench.link import Background, Link
from launcher import SPECFLEET, LaunchedProcess, environment_without_keys
from serving import fetch, until
from specfleet_api.routes import Backend, Fallback, Revision, Routes
from specfleet_protocol.resume.wire import NONCE_HEADER

CHAT = "/v1/chat/completions"
FLOOD_BYTES = 2**28  # far more than the buffers on the way hold


def chat(text="Hello", **options):
    return {"model": "asked", "messages": [{"role": "user", "content": text}], **options}


class Gateway(LaunchedProcess):
    log_timeout_seconds = 120

    def __init__(self, *flags, redact="none", dead_after="60s", resume_timeout="2s", environment=None):
        """A health check gets a minute, so that a busy machine is never taken for a dead pod."""
        own = ["--port", 0, "--admin-port", 0, "--redact", redact, "--dead-after", dead_after, "--drain-timeout", 60]
        own += ["--resume-timeout", resume_timeout]
        super().__init__(
            [SPECFLEET, "gateway", *own, *flags], environment_without_keys() | (environment or {}), own_session=True
        )

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)  # Unlike SIGTERM, this drains with no delay.
        super().__exit__()
        assert "Traceback" not in self.log, self.log

    def metric(self, name, **labels):
        """None if there is no such series."""
        families = text_string_to_metric_families(fetch(f"{self.admin}/metrics")[1])
        names = (name, f"specfleet_gateway_{name}")
        samples = (sample for family in families for sample in family.samples if sample.name in names)
        values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return sum(values) if values else None

    @contextmanager
    def open_request(self, body, headers=None, path=CHAT, method="POST"):
        """Sends a request and yields its connection, without waiting for the response."""
        with closing(HTTPConnection(self.address("HTTP"), timeout=120)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            yield connection

    def ask(self, body=None, headers=None, path=CHAT, method="POST"):
        if not body and method == "POST":
            body = chat()
        with self.open_request(body, headers, path, method) as connection:
            response = connection.getresponse()
            return GatewayResponse(response.status, response.headers["x-specfleet-route"], response.read().decode())


class RoutesFileGateway(Gateway):
    """It takes its routes from a file, as in a pod."""

    def __init__(self, folder, *flags, **options):
        self.file = folder / "routes"
        self.file.write_text("")
        super().__init__("--routes", self.file, *flags, **options)

    def write(self, text):
        self.file.with_suffix(".new").write_text(text)
        self.file.with_suffix(".new").replace(self.file)

    def set_routes(self, *revisions, fallbacks=(), mirror=None, limit=600, up=True):
        """Writes the routes, and waits until they are in force and, if `up`, until every upstream in them is up.

        `limit` is the latency limit in seconds. Returns the name of the first revision.
        """
        # The metric of this extra revision appears only once the gateway has read these routes.
        mark = revision(weight=0)
        fallbacks = [one if isinstance(one, Fallback) else Fallback(url=one.url) for one in fallbacks]
        routes = Routes(revisions=(*revisions, mark), fallbacks=fallbacks, mirror=mirror, latency_limit=limit)
        self.write(routes.model_dump_json())
        self.ready()
        counts = {mark.name: 0}
        if up:
            counts |= {one.name: len(one.backends) for one in revisions}
            counts |= {mirror.revision: 1} if mirror else {}
            counts |= {f"fallback-{number}": 1 for number, _ in enumerate(fallbacks, 1)}
        for route, count in counts.items():
            until(lambda route=route, count=count: self.metric("targets_up", route=route) == count)
        return revisions[0].name if revisions else None


def revision(*servers, weight=1, **fields):
    """Its name is new, so it shares no circuit or metric with another test's."""
    backends = [one if isinstance(one, Backend) else Backend(url=one.url) for one in servers]
    return Revision(name=f"r{secrets.token_hex(4)}", weight=weight, backends=backends, **fields)


@dataclass
class GatewayResponse:
    status: int
    route: str | None
    text: str


@dataclass
class ReceivedRequest:
    path: str
    headers: dict
    body: dict
    cancelled: bool = False


class FakeUpstream(Background):
    """An upstream that echoes the last message. A stream sends it three characters at a time."""

    def __init__(self, key=None, tls=None, host="127.0.0.1"):
        self.requests = []
        self.probes = []
        self.status = 200
        self.gauges = ""
        self.health_headers = {}
        self.crashes = False
        # Requests pause before "headers", "prompt" (which probes skip), "first token", "second token" or "last token".
        self.pause_before = None
        self.num_waiting = 0
        self.flooded_bytes = 0
        self.key = key
        self._tls = tls
        self._host = host

    async def open(self):
        app = web.Application(client_max_size=2**23)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) if self._tls else None
        if context:
            context.load_cert_chain(self._tls / "tls.crt", self._tls / "tls.key")
        address = "::1" if self._host == "[::1]" else "127.0.0.1"
        await web.TCPSite(self._runner, address, 0, ssl_context=context).start()
        self.url = f"{'https' if context else 'http'}://{self._host}:{self._runner.addresses[0][1]}"

    async def close(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        if request.path.endswith(("/health", "/metrics", "/stats")):
            return web.Response(text=self.gauges, headers=self.health_headers)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "Wrong key."}}, status=401)
        if request.method == "GET":
            return web.json_response({"data": []})
        received = ReceivedRequest(
            request.path_qs, {k.lower(): v for k, v in request.headers.items()}, await request.json()
        )
        if received.body.get("max_tokens") == 1:
            self.probes.append(received)
        else:
            self.requests.append(received)
        try:
            return await self._answer(request, received.body)
        except asyncio.CancelledError:
            received.cancelled = True
            raise

    async def _answer(self, request, body):
        text = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        await self._wait("headers")
        if body.get("max_tokens") != 1:
            await self._wait("prompt")
        if self.status != 200:
            return web.json_response({"error": {"message": "As told."}}, status=self.status)
        if body.get("flood"):
            return await self._flood(request)
        if not body.get("stream"):
            await self._wait("first token" if body.get("max_tokens") == 1 else "last token")
            return web.json_response({"choices": [{"index": 0, "message": {"content": text}, "finish_reason": "stop"}]})
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        if self.crashes:
            await stream.write_eof(b'data: {"error":{"message":"The engine died.","type":"server_error"}}\n\n')
            return stream
        for start in range(0, len(text), 3):
            await self._wait("second token" if start else "first token")
            finish = "stop" if start + 3 >= len(text) else None
            choice = {"index": 0, "delta": {"content": text[start : start + 3]}, "finish_reason": finish}
            await stream.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        await stream.write_eof(b"data: [DONE]\n\n")
        return stream

    async def _flood(self, request):
        stream = web.StreamResponse()
        await stream.prepare(request)
        while self.flooded_bytes < FLOOD_BYTES:
            await stream.write(bytes(2**16))
            self.flooded_bytes += 2**16
        return stream

    async def _wait(self, place):
        self.num_waiting += 1
        try:
            while self.pause_before == place:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        finally:
            self.num_waiting -= 1


class BreakingLink(Link):
    """It breaks the connection of an event stream once `allowance` bytes of it have passed."""

    allowance = 0
    num_breaks_left = 0
    nonce = None  # of the latest request

    async def _forward(self, reader, writer):
        num_stream_bytes = None
        with suppress(OSError):
            while data := await reader.read(2**16):
                nonce = re.search(rf"{NONCE_HEADER}: (\w+)", data.decode("latin-1"))
                if nonce:
                    self.nonce = nonce[1]
                if b"text/event-stream" in data and data.startswith(b"HTTP"):
                    num_stream_bytes = 0
                if self.num_breaks_left and num_stream_bytes is not None:
                    if num_stream_bytes + len(data) > self.allowance:
                        self.num_breaks_left -= 1
                        writer.write(data[: self.allowance - num_stream_bytes])
                        break
                    num_stream_bytes += len(data)
                writer.write(data)
        writer.close()


def streamed_text(text):
    events = [line.removeprefix("data: ") for line in text.splitlines() if line]
    assert events.pop() == "[DONE]"
    return "".join(choice["delta"].get("content", "") for event in events for choice in json.loads(event)["choices"])
