"""One request is followed through real Envoy and a real server: in headers, access logs and spans."""

import json
import signal
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tiny_model
from access_logs import access_lines, line_of, new_id, open_request, send
from collector import PROMPTLY, Collector
from gateways import CHAT, FakeUpstream, Gateway, RoutesFileGateway, chat, revision
from serving import Server, until
from specfleet_protocol.v1.inference_pb2 import GenerateRequest
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub

KEY = "sk-client"
COMPLETIONS = "/v1/completions"
PRIVATE = "quokka"
SHORT = {"prompt": f"a {PRIVATE}", "max_tokens": 4, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 8000}


def headers_of(request_id, key=KEY):
    return {"authorization": f"Bearer {key}", "x-request-id": request_id}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with ExitStack() as stack:
        collector = stack.enter_context(Collector())
        environment = PROMPTLY | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "SPECFLEET_API_KEY": KEY}
        model = tiny_model.write(folder / "model", max_position_embeddings=8192)
        flags = "--served-model-name=tiny", "--kv-cache-size=32Mi"
        server = stack.enter_context(Server(folder, model, *flags, environment=environment))
        gateway = stack.enter_context(
            RoutesFileGateway(folder, "--no-names", redact="personal-data", environment=environment)
        )
        yield SimpleNamespace(gateway=gateway, server=server.ready(), collector=collector)
        assert "Traceback" not in server.log
        assert PRIVATE not in server.log + gateway.log


@pytest.fixture(params=["server", "gateway"])
def door(request, fleet):
    """What the client talks to."""
    fleet.gateway.set_routes(revision(fleet.server))
    return getattr(fleet, request.param)


@pytest.mark.parametrize("stream", [False, True])
def test_an_id_is_returned_and_is_in_each_log_and_span(fleet, stream):
    route = fleet.gateway.set_routes(revision(fleet.server))
    request_id = str(uuid.uuid1())  # Envoy can rewrite the version digit of what looks like a UUID.
    response = send(fleet.gateway, COMPLETIONS, SHORT | {"stream": stream}, headers_of(request_id))
    assert response.headers.get_all("x-request-id") == response.headers.get_all("request-id") == [request_id]

    outer = line_of(fleet.gateway, request_id)
    assert outer.items() >= {"method": "POST", "path": COMPLETIONS, "status": 200, "route": route}.items()
    assert (outer["attempts"], outer["bytes_sent"]) == (1, len(response.text.encode()))
    assert 0 <= outer["first_byte_ms"] <= outer["duration_ms"] + 1

    inner = line_of(fleet.server, request_id)
    assert inner.items() >= {"status": 200, "model": "tiny", "completion_tokens": 4, "finish_reason": "length"}.items()
    assert inner["response_id"] in response.text
    assert inner["prompt_tokens"] > 0
    assert inner["queue_ms"] <= inner["first_token_ms"] <= inner["duration_ms"]
    assert "error" not in inner | outer

    def span_names():
        return {
            span.name for span in fleet.collector.spans if span.attributes.get("specfleet.request_id") == request_id
        }

    until(lambda: span_names() == {"route", "text_completion tiny"})


def test_both_sdks_show_the_id_of_a_response_and_of_an_error(fleet, door):
    request = {"model": "tiny", "max_tokens": 2, "messages": [{"role": "user", "content": "a"}]}
    with (
        openai.OpenAI(base_url=f"{door.url}/v1", api_key=KEY) as openai_client,
        anthropic.Anthropic(base_url=door.url, api_key=KEY) as anthropic_client,
    ):
        for create in (openai_client.chat.completions.create, anthropic_client.messages.create):
            assert line_of(fleet.server, create(**request)._request_id)["status"] == 200
            with pytest.raises((openai.NotFoundError, anthropic.NotFoundError)) as refusal:
                create(**request | {"model": PRIVATE})
            assert line_of(fleet.server, refusal.value.request_id)["error"] == "model_not_found"


@pytest.mark.parametrize(
    ("method", "path", "body", "key", "status", "logged_path"),
    [
        ("POST", COMPLETIONS, SHORT, "wrong", 401, COMPLETIONS),
        ("POST", f"{COMPLETIONS}?q={PRIVATE}", SHORT | {"n": PRIVATE}, KEY, 400, COMPLETIONS),
        ("GET", f"/{PRIVATE}", None, KEY, 404, "other"),
        ("GET", f"/v1/models/{PRIVATE}", None, KEY, 404, "/v1/models/{model}"),
        ("PUT", COMPLETIONS, SHORT, KEY, 405, COMPLETIONS),
    ],
)
def test_a_refusal_has_its_id_and_its_line(door, method, path, body, key, status, logged_path):
    request_id = new_id()
    response = send(door, path, body, headers_of(request_id, key), method)
    assert response.status == status
    assert response.headers["x-request-id"] == response.headers["request-id"] == request_id
    line = line_of(door, request_id)
    assert (line["method"], line["path"], line["status"]) == (method, logged_path, status)
    assert line["error"]


def test_an_id_stays_text_or_is_replaced(door):
    for kept in ('a","status":"\\n{x}%s', "%REQ(authorization)%", "x" * 128):
        assert send(door, COMPLETIONS, SHORT, headers_of(kept)).headers["x-request-id"] == kept
        assert line_of(door, kept)["status"] == 200

    for replaced in ("", "x" * 129, f"my {PRIVATE}", "a\tb", b"\xff\xfe", "\u2028".encode()):
        made = send(door, COMPLETIONS, SHORT, headers_of(replaced)).headers["x-request-id"]
        assert uuid.UUID(made)
        assert line_of(door, made)["status"] == 200


@pytest.mark.parametrize(("stream", "status"), [(False, 499), (True, 200)])
def test_an_abandoned_request_has_its_line(fleet, door, stream, status):
    request_id = new_id()
    until(fleet.server.idle)
    with open_request(door, COMPLETIONS, LONG | {"stream": stream}, headers_of(request_id)) as connection:
        until(lambda: fleet.server.stats().engine.running)
        if stream:
            connection.getresponse().close()
    for process in (door, fleet.server):
        line = line_of(process, request_id)
        assert (line["status"], line["error"]) == (status, "cancelled")


def test_a_grpc_call_has_its_id_and_its_line_however_it_ends(fleet, door):
    with grpc.insecure_channel(door.grpc) as channel:

        def generate(key=KEY, **fields):
            request_id = new_id()
            metadata = list(headers_of(request_id, key).items())
            return request_id, InferenceStub(channel).Generate(GenerateRequest(**fields), metadata=metadata)

        request_id, call = generate(**SHORT)
        assert list(call)
        assert dict(call.initial_metadata())["x-request-id"] == request_id
        assert line_of(door, request_id)["status"] == 200
        assert line_of(fleet.server, request_id)["completion_tokens"] == 4

        for fields, status in (({"key": "wrong"}, 401), ({"model": PRIVATE}, 404)):
            request_id, call = generate(**SHORT, **fields)
            with pytest.raises(grpc.RpcError):
                list(call)
            assert dict(call.trailing_metadata())["x-request-id"] == request_id
            assert line_of(door, request_id)["status"] == status

        request_id, call = generate(**LONG)
        next(call)
        call.cancel()
        assert line_of(door, request_id)["error"] == line_of(fleet.server, request_id)["error"] == "cancelled"


def test_probes_leave_no_line_and_real_work_cannot_pass_for_one(fleet, door):
    quiet_id = f"probe-{new_id()}"
    for path in ("/health", "/metrics", "/v1/models"):
        assert send(door, path, None, headers_of(quiet_id)).status == 200
    with grpc.insecure_channel(door.grpc) as channel:
        metadata = list(headers_of(quiet_id).items())
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), metadata=metadata)
    assert send(fleet.server, COMPLETIONS, SHORT | {"max_tokens": 1}, headers_of(quiet_id)).status == 200

    loud_id = f"probe-{new_id()}"
    send(door, COMPLETIONS, SHORT, headers_of(loud_id))
    assert line_of(door, loud_id) and line_of(fleet.server, loud_id)
    assert quiet_id not in fleet.server.log + fleet.gateway.log


def test_clients_with_one_id_get_their_own_bodies_and_placeholders_across_a_retry(fleet, start):
    pod = start(FakeUpstream())
    spare = start(FakeUpstream())
    fleet.gateway.set_routes(revision(pod), fallbacks=[spare])
    pod.pause_before = "prompt"
    pod.status = 500
    request_id = new_id()
    headers = headers_of(request_id) | {"x-specfleet-request-key": "chosen"}
    texts = [f"Write to user{number}@example.org about order {number}." for number in range(4)]

    with ThreadPoolExecutor(len(texts)) as threads:
        responses = [threads.submit(fleet.gateway.ask, chat(text), headers) for text in texts]
        until(lambda: len(pod.requests) == len(texts))
        pod.pause_before = None
    assert [json.loads(response.result().text)["choices"][0]["message"]["content"] for response in responses] == texts

    for received in pod.requests + spare.requests:
        assert received.headers["x-request-id"] == request_id
        assert "x-specfleet-request-key" not in received.headers
        assert "example.org" not in str(received.body)

    def attempts():
        lines = access_lines(fleet.gateway)
        return [(line["route"], line["attempts"]) for line in lines if line["request_id"] == request_id]

    until(lambda: attempts() == [("fallback-1", 2)] * len(texts))
    fleet.gateway.set_routes()


def test_the_gateway_logs_what_no_pod_sees(fleet):
    fleet.gateway.set_routes()
    request_id = new_id()
    assert send(fleet.gateway, CHAT, chat(), headers_of(request_id)).headers["x-request-id"] == request_id
    assert line_of(fleet.gateway, request_id)["status"] == 503

    host, port = fleet.gateway.address("HTTP").split(":")
    with socket.create_connection((host, port)) as connection:
        connection.sendall(f"{PRIVATE} is not HTTP\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 400")
    until(lambda: any(line.get("error") == "DownstreamProtocolError" for line in access_lines(fleet.gateway)))


def test_a_gateway_that_stops_logs_its_last_requests_and_those_that_it_cuts(pod):
    last_id = new_id()
    cut_id = new_id()
    with Gateway("--backend", pod.url, "--drain-timeout", 0).ready() as gateway:
        pod.pause_before = "second token"
        with gateway.open_request(chat(stream=True), headers_of(cut_id)) as connection:
            stream = connection.getresponse()
            assert gateway.ask(chat(), headers_of(last_id)).status == stream.status == 200
            gateway.process.send_signal(signal.SIGINT)
            assert gateway.process.wait(60) == 0
    errors = {line["request_id"]: line.get("error") for line in access_lines(gateway)}
    assert errors.keys() == {last_id, cut_id}
    assert errors[cut_id] and not errors[last_id]
