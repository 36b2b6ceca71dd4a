"""Which pod a stream moves to, when it stays, and how it ends if it can do neither. The pods are scripted."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import grpc
import openai
import pytest
from aiohttp import web

from gateway_bench.link import Link
from gateways import FakeUpstream, RoutesFileGateway, chat, revision, streamed_text
from serving import until
from specfleet_api.pod import STALLED_HEADER
from specfleet_api.routes import Backend
from specfleet_gateway.proxy.race import HEDGED_POLL_SECONDS, RETRY_PAUSE_SECONDS
from specfleet_gateway.proxy.retries import MAX_ATTEMPTS, MAX_WITHDRAWN_HEDGES
from specfleet_protocol.resume.wire import CONTINUATION_HEADER, FINGERPRINT_HEADER, MarkKind, event_mark, grpc_mark
from specfleet_protocol.v1.inference_pb2 import GenerateReply, GenerateRequest
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub

TEXT = "abcdefghij"
EVENT_STREAM = {"Content-Type": "text/event-stream"}


class ResumablePod(FakeUpstream):
    """It streams `TEXT` a letter at a time. A checkpoint is the number of letters so far."""

    def __init__(self, fingerprint="same"):
        super().__init__()
        self.health_headers = {FINGERPRINT_HEADER: fingerprint}
        self.starts = []  # where each request began
        self.mark_kind = MarkKind.MORE
        self.dies_after = None  # so many letters of each request
        self.padding = b""
        self.is_draining = False

    async def _handle(self, request):
        if self.is_draining:
            request.transport.close()
        if request.method == "GET":
            return await super()._handle(request)
        checkpoints = (await request.read())[: int(request.headers.get(CONTINUATION_HEADER, 0))]
        start = int(checkpoints.split()[-1].rstrip(b"=")) if checkpoints else 0
        self.starts.append(start)
        await self._wait("headers")
        if self.status != 200:
            return web.json_response({"error": {"message": "As told."}}, status=self.status)

        stream = web.StreamResponse(headers=EVENT_STREAM | self.health_headers)
        await stream.prepare(request)
        for count, letter in enumerate(TEXT[start:], start + 1):
            await self._wait(letter)
            await stream.write(f"data: {json.dumps({'choices': [{'delta': {'content': letter}}]})}\n\n".encode())
            if count - start - 1 == self.dies_after:
                return stream  # Its last event has no mark.
            await stream.write(event_mark(self.mark_kind, b"%d%s" % (count, self.padding)))
        await stream.write_eof(b"data: [DONE]\n\n" + event_mark(MarkKind.LAST))
        return stream


class DyingUpstream(FakeUpstream):
    """It sends the start of a response, and dies when the test lets it."""

    def __init__(self, content_type, start):
        super().__init__()
        self._content_type = content_type
        self._start = start

    async def _handle(self, request):
        if request.method == "GET":
            return await super()._handle(request)
        stream = web.StreamResponse(headers={"Content-Type": self._content_type})
        await stream.prepare(request)
        await stream.write(self._start)
        await self._wait("death")
        request.transport.close()
        return stream


@pytest.fixture
def pod(start):
    return start(ResumablePod())


@pytest.fixture
def spare(start):
    return start(ResumablePod())


@pytest.fixture(scope="module")
def wary_gateway(tmp_path_factory):
    with RoutesFileGateway(tmp_path_factory.mktemp("wary"), dead_after="1s", resume_timeout="60s") as gateway:
        yield gateway


class PausedStream:
    """A stream that has begun on `pod`, which pauses before the letter c. Then `others` join its revision."""

    def __init__(self, gateway, start, pod, *others, via=None):
        first = revision(via or pod)
        self.route = gateway.set_routes(first)
        pod.pause_before = "c"
        self._response = start(gateway.open_request(chat(stream=True))).getresponse()
        self._start = b"".join(self._response.readline() for _ in range(4))
        gateway.set_routes(first.model_copy(update={"backends": revision(via or pod, *others).backends}))

    def read(self):
        return (self._start + self._response.read()).decode()


def error_of(events):
    *_, error, done = events.split("data: ")
    assert done == "[DONE]\n\n"
    return json.loads(error)["error"]


def test_a_stream_moves_only_to_a_pod_of_its_revision_and_fingerprint_that_takes_it(gateway, start, pod, spare):
    unlike, refusing = start(ResumablePod("other")), start(ResumablePod())
    refusing.status = 409
    spare.status = 429
    stream = PausedStream(gateway, start, pod, unlike, refusing, spare)
    pod.dies_after = 2
    pod.status = 503
    pod.pause_before = None
    until(lambda: refusing.starts and spare.starts)
    spare.status = 200
    assert streamed_text(stream.read()) == TEXT
    assert unlike.starts == []
    assert set(spare.starts) == {2}
    until(lambda: gateway.metric("held_bytes") == 0)


def test_with_no_such_pod_in_time_the_stream_ends_in_an_error_that_is_counted(gateway, start, pod, spare):
    link = start(Link(pod.url))
    stream = PausedStream(gateway, start, pod, via=link)
    gateway.set_routes(revision(spare), fallbacks=[spare])
    link.cut()
    assert error_of(stream.read())["code"] == "stream_broken"
    assert spare.starts == []
    assert gateway.metric("streams_broken_total", route=stream.route, reason="no_pod") == 1
    until(lambda: '"error":"stream_broken"' in gateway.log)


def test_a_stream_is_given_up_in_time_though_slow_refusals_always_leave_a_pod_to_ask(gateway, start, pod):
    refusing = [start(ResumablePod()) for _ in range(2)]
    links = [start(Link(each.url)) for each in (pod, *refusing)]
    stream = PausedStream(gateway, start, pod, *links[1:], via=links[0])
    for each, link in zip(refusing, links[1:], strict=True):
        each.status = 409
        link.delay = RETRY_PAUSE_SECONDS
    links[0].cut()
    assert error_of(stream.read())["code"] == "stream_broken"
    assert all(each.starts for each in refusing)
    assert gateway.metric("streams_broken_total", route=stream.route, reason="no_pod") == 1


def test_a_request_that_keeps_killing_its_pods_is_given_up(gateway, pod, spare):
    name = gateway.set_routes(revision(pod, spare))
    pod.dies_after = spare.dies_after = 1
    assert error_of(gateway.ask(chat(stream=True)).text)["code"] == "stream_broken"
    assert sorted(pod.starts + spare.starts) == list(range(MAX_ATTEMPTS))
    assert gateway.metric("streams_broken_total", route=name, reason="too_many_failures") == 1


@pytest.mark.parametrize("has_spare", [False, True])
def test_a_pod_that_only_seemed_dead_keeps_its_stream(wary_gateway, start, pod, spare, has_spare):
    link = start(Link(pod.url))
    spare.pause_before = "headers"
    stream = PausedStream(wary_gateway, start, pod, *([spare] if has_spare else []), via=link)
    link.stall()
    until(lambda: f"{link.url} of {stream.route} gives no sign of life" in wary_gateway.log)
    until(lambda: bool(spare.num_waiting) == has_spare)
    pod.pause_before = None
    link.restore()
    assert streamed_text(stream.read()) == TEXT
    assert pod.starts == [0]
    until(lambda: not spare.num_waiting)
    assert wary_gateway.metric("streams_resumed_total", route=stream.route) == 0


def test_a_hedge_is_dropped_when_its_pod_recovers_unless_the_pod_keeps_flapping(wary_gateway, start):
    flapping, steady = start(FakeUpstream()), start(FakeUpstream())
    flapping.pause_before = steady.pause_before = "last token"
    first = revision(flapping)
    wary_gateway.set_routes(first)

    def flap():
        flapping.health_headers = {STALLED_HEADER: "1"}
        until(lambda: steady.num_waiting)
        flapping.health_headers = {}

    with wary_gateway.open_request(chat()) as connection:
        until(lambda: flapping.num_waiting)
        wary_gateway.set_routes(first.model_copy(update={"backends": revision(flapping, steady).backends}))
        for _ in range(MAX_WITHDRAWN_HEDGES):
            flap()
            until(lambda: not steady.num_waiting)
        flap()
        until(lambda: wary_gateway.metric("targets_up", route=first.name) == 2)
        time.sleep(3 * HEDGED_POLL_SECONDS)  # A hedge that was to be dropped would be gone by now.
        steady.pause_before = None
        assert connection.getresponse().status == 200
    assert [request.cancelled for request in steady.requests] == [True] * MAX_WITHDRAWN_HEDGES + [False]
    assert len(flapping.requests) == 1


def test_a_stream_on_a_pod_that_stays_silent_is_given_up_in_the_end(tmp_path, start, pod):
    link = start(Link(pod.url))
    with RoutesFileGateway(tmp_path, dead_after="1s") as gateway:
        stream = PausedStream(gateway, start, pod, via=link)
        link.stall()
        assert error_of(stream.read())["code"] == "stream_broken"


def test_a_request_on_a_stalled_engine_goes_to_the_fallback(wary_gateway, start, pod):
    wary_gateway.set_routes(revision(pod), fallbacks=[start(FakeUpstream())])
    pod.pause_before = "a"
    with wary_gateway.open_request(chat(stream=True)) as connection:
        until(lambda: pod.num_waiting)
        pod.health_headers |= {STALLED_HEADER: "1"}
        assert connection.getresponse().headers["x-specfleet-route"] == "fallback-1"


def test_a_request_leaves_a_draining_pod_whose_engine_stalls(wary_gateway, start, pod):
    """A draining pod has closed its public port, so only its admin port tells of the stall."""
    admin = start(FakeUpstream())
    backend = Backend(url=pod.url, admin_port=int(admin.url.rpartition(":")[2]))
    name = wary_gateway.set_routes(revision(backend), fallbacks=[start(FakeUpstream())])
    pod.pause_before = "a"
    with wary_gateway.open_request(chat(stream=True)) as connection:
        until(lambda: pod.num_waiting)
        pod.is_draining = True
        until(lambda: f"of {name} takes no connections" in wary_gateway.log)
        admin.health_headers = {STALLED_HEADER: "1"}
        assert connection.getresponse().headers["x-specfleet-route"] == "fallback-1"


def test_a_leaving_pod_finishes_a_stream_that_no_other_takes(gateway, start, pod, spare):
    spare.status = 429
    stream = PausedStream(gateway, start, pod, spare)
    pod.mark_kind = MarkKind.LEAVING
    pod.pause_before = "e"
    until(lambda: spare.starts)
    pod.pause_before = None
    assert streamed_text(stream.read()) == TEXT
    assert pod.starts == [0]


def test_a_hand_over_to_a_pod_with_no_room_is_given_up_and_not_tried_again(wary_gateway, start, pod, spare):
    spare.pause_before = "headers"
    stream = PausedStream(wary_gateway, start, pod, spare)
    pod.mark_kind = MarkKind.LEAVING
    pod.pause_before = "d"
    until(lambda: spare.starts)
    until(lambda: not spare.num_waiting)
    pod.pause_before = "e"
    time.sleep(RETRY_PAUSE_SECONDS)  # Another hand-over would begin after the letter d.
    pod.pause_before = None
    assert streamed_text(stream.read()) == TEXT
    assert (pod.starts, spare.starts) == ([0], [3])


def test_a_grpc_stream_goes_on_after_its_pod_has_ended_it_for_lack_of_memory(gateway, start, pod):
    def generate(messages, context):
        _, *checkpoints = messages
        context.send_initial_metadata(tuple(pod.health_headers.items()))
        yield GenerateReply(text="b" if checkpoints else "a").SerializeToString()
        yield grpc_mark(MarkKind.LAST if checkpoints else MarkKind.MORE, b"1")
        if not checkpoints:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The server is full.")

    server = grpc.server(start(ThreadPoolExecutor()))
    server.add_registered_method_handlers(
        "specfleet.v1.Inference", {"Generate": grpc.stream_stream_rpc_method_handler(generate)}
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        name = gateway.set_routes(revision(Backend(url=pod.url, grpc_port=port)))
        stub = InferenceStub(start(grpc.insecure_channel(gateway.grpc)))
        assert [reply.text for reply in stub.Generate(GenerateRequest(prompt="Go"), timeout=60)] == ["a", "b"]
    finally:
        server.stop(None).wait()
    assert gateway.metric("streams_resumed_total", route=name, reason="broken") == 1


def test_checkpoints_count_against_the_budget(gateway, start, pod):
    pod.padding = b"=" * 2**18
    stream = PausedStream(gateway, start, pod)
    assert gateway.metric("held_bytes") > 2 * len(pod.padding)
    pod.pause_before = None
    assert streamed_text(stream.read()) == TEXT
    until(lambda: gateway.metric("held_bytes") == 0)


def test_checkpoints_count_against_the_budget_while_their_stream_waits_for_a_pod(wary_gateway, start, pod):
    pod.padding = b"=" * 2**18
    link = start(Link(pod.url))
    stream = PausedStream(wary_gateway, start, pod, via=link)
    link.cut()
    until(lambda: wary_gateway.metric("targets_up", route=stream.route) == 0)
    until(lambda: wary_gateway.metric("requests_active", route=stream.route) == 0)
    assert wary_gateway.metric("held_bytes") > 2 * len(pod.padding)
    pod.pause_before = None
    link.restore()
    assert streamed_text(stream.read()) == TEXT
    until(lambda: wary_gateway.metric("held_bytes") == 0)


@pytest.mark.parametrize(
    ("content_type", "begun"),
    [
        ("application/json", b'{"choices": [{"mess'),
        ("text/event-stream", b": keep-alive\n\n"),
        ("text/event-stream", b'data: {"choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}\r\n\r\nda'),
        ("text/event-stream", b'event: message_start\ndata: {"type":"message_start"}\n\n'),
    ],
    ids=["half a body", "a comment", "a role", "message_start"],
)
def test_a_response_that_dies_before_its_first_token_is_retried(gateway, start, content_type, begun):
    name = gateway.set_routes(revision(start(DyingUpstream(content_type, begun))), fallbacks=[start(FakeUpstream())])
    response = gateway.ask(chat(stream=True))
    assert (response.route, streamed_text(response.text)) == ("fallback-1", "Hello")
    assert gateway.metric("retries_total", route=name, reason="broken") == 1


def stream_chat(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield from client.chat.completions.create(**chat(stream=True))


def stream_response(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield from client.responses.create(model="", input="Hello", stream=True)


def stream_message(url):
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        yield from client.messages.create(**chat(stream=True, max_tokens=9))


@pytest.mark.parametrize(
    ("ask", "event"),
    [
        (stream_chat, b'data: {"choices":[{"delta":{"content":"a"}}]}'),
        (stream_response, b'event: response.output_text.delta\ndata: {"type":"response.output_text.delta"}'),
        (stream_message, b'event: content_block_delta\ndata: {"type":"content_block_delta"}'),
    ],
)
def test_each_sdk_raises_its_api_error_when_a_fallback_dies_within_an_event(gateway, start, ask, event):
    fallback = start(DyingUpstream("text/event-stream", event + b"\n\n" + event[:-5]))
    fallback.pause_before = "death"
    gateway.set_routes(revision(), fallbacks=[fallback])
    events = ask(gateway.url)
    next(events)
    fallback.pause_before = None
    with pytest.raises((openai.APIError, anthropic.APIError), match="fallback-1 broke off"):
        next(events)
