"""Real clients, Envoy, redaction and `specfleet serve`, with keys and TLS on both sides."""

import re
import ssl
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import tiny_model
from certificates import issue, mount
from collector import PROMPTLY, Collector
from gateway_bench.link import Link
from gateways import FakeUpstream, RoutesFileGateway, revision
from serving import Server, fetch, until
from specfleet_api.routes import Backend, Fallback
from specfleet_protocol.v1.inference_pb2 import DetokenizeRequest, GenerateRequest, TokenizeRequest
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub

KEY = "sk-client"
OTHER_KEY = "sk-other"
BEARER = [("authorization", f"Bearer {KEY}")]
GREEDY = {"max_tokens": 24, "temperature": 0}
TRACE = "0af7651916cd43dd8448eb211c80319c"
CALLER = "b7ad6b7169203331"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions


def port_of(address):
    return int(address.rpartition(":")[2])


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    secret = issue(folder / "secret")
    tls = "--tls-cert", secret / "tls.crt", "--tls-key", secret / "tls.key"
    with ExitStack() as stack:
        collector = stack.enter_context(Collector())
        shared = PROMPTLY | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        model = tiny_model.write(folder / "model", max_position_embeddings=8192)
        mounted = folder / "mounted"  # The server has the Secret in a volume of its own.
        mount(mounted, secret)
        flags = "--tls-cert", mounted / "tls.crt", "--tls-key", mounted / "tls.key"
        flags += "--served-model-name", "tiny", "--kv-cache-size", "8Mi"
        keys = {"SPECFLEET_API_KEY": f"{KEY},sk-fallback"}
        server = stack.enter_context(Server(folder, model, *flags, environment=shared | keys))
        keys = {"SPECFLEET_API_KEY": f"{KEY},{OTHER_KEY}", "FALLBACK_KEY": "sk-fallback"}
        flags = *tls, "--ca-file", secret / "tls.crt", "--no-names", "--grpc-port", 0
        gateway = stack.enter_context(
            RoutesFileGateway(folder, *flags, redact="personal-data", environment=shared | keys)
        )
        yield SimpleNamespace(
            gateway=gateway, server=server.ready(), collector=collector, ca=secret / "tls.crt", mounted=mounted
        )


@pytest.fixture
def name(fleet):
    """Routes to the server as to a pod."""
    pod = Backend(url=fleet.server.url, grpc_port=port_of(fleet.server.grpc), admin_port=port_of(fleet.server.admin))
    return fleet.gateway.set_routes(revision(pod, certificate=str(fleet.ca)))


def client_of(fleet, server, key=KEY):
    transport = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=fleet.ca), trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, http_client=transport, max_retries=0)


@pytest.fixture
def client(fleet, start):
    return start(client_of(fleet, fleet.gateway))


@pytest.fixture
def channel(fleet, start):
    return start(grpc.secure_channel(fleet.gateway.grpc, grpc.ssl_channel_credentials(fleet.ca.read_bytes())))


def generate(channel, metadata=BEARER, compression=None, **fields):
    replies = InferenceStub(channel).Generate(GenerateRequest(**fields), metadata=metadata, compression=compression)
    return "".join(reply.text for reply in replies)


def test_answers_over_http_and_grpc_are_the_servers_own(fleet, name, client, channel, start):
    request = {"model": "tiny", "prompt": "abc " * 9, **GREEDY}
    direct = start(client_of(fleet, fleet.server)).completions.create(**request).choices[0].text
    assert direct
    assert client.completions.create(**request).choices[0].text == direct
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == direct
    assert generate(channel, **request) == direct
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    assert fleet.gateway.metric("requests_total", route=name, code="200") == 5


def test_no_request_fails_when_a_pod_gets_a_renewed_certificate_first(fleet, name, client, channel, tmp_path):
    def renew(folder):
        num_loaded = fleet.server.log.count("Loaded a new certificate")
        mount(fleet.mounted, folder)
        until(lambda: fleet.server.log.count("Loaded a new certificate") > num_loaded)

    try:
        renew(issue(tmp_path / "renewed"))
        # These are the first requests of this route, so each needs a new connection.
        assert client.completions.create(model="tiny", prompt="abc", **GREEDY).choices[0].text
        assert generate(channel, prompt="abc", **GREEDY)
        assert fleet.gateway.metric("retries_total", route=name) is None
    finally:
        renew(fleet.ca.parent)


def test_one_url_is_enough_for_grpc_too(fleet, channel):
    fleet.gateway.set_routes(revision(fleet.server))
    assert InferenceStub(channel).Tokenize(TokenizeRequest(prompt="abc"), metadata=BEARER).count == 3


def test_the_servers_refusals_come_back_as_they_are(name, client, channel):
    with pytest.raises(openai.NotFoundError, match="not served here"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(grpc.RpcError) as refusal:
        generate(channel, model="other", prompt="a")
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    assert "other" in refusal.value.details()


def test_a_wrong_key_gets_no_further_than_the_gateway(fleet, spare, client, channel):
    fleet.gateway.set_routes(revision(), fallbacks=[spare])
    with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
        client.with_options(api_key="sk-wrong").completions.create(model="", prompt="a")
    with pytest.raises(grpc.RpcError) as refusal:
        generate(channel, metadata=[], prompt="a")
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert spare.requests == []


def test_grpc_health_needs_no_key_and_reflection_does(name, channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    until(lambda: check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING)
    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    listing = [reflection_pb2.ServerReflectionRequest(list_services="")]
    assert "specfleet.v1.Inference" in str(list(reflect(iter(listing), metadata=BEARER)))
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        list(reflect(iter(listing)))


def test_a_grpc_call_fails_over_with_the_fallbacks_key_and_model(fleet, pod, spare, channel, start):
    dead = start(Link(pod.url))
    dead.cut()
    far = Fallback(url=fleet.server.url, model="tiny", key_variable="FALLBACK_KEY")
    fleet.gateway.set_routes(revision(Backend(url=pod.url, grpc_port=dead.port)), fallbacks=[spare, far])
    unknown_there = [("authorization", f"Bearer {OTHER_KEY}")]
    assert generate(channel, unknown_there, model="asked", prompt="abc", **GREEDY)
    assert spare.requests == []


def test_deadlines_and_headers_that_the_server_will_not_meet_open_no_circuit(fleet, spare, client, channel):
    pod = Backend(url=fleet.server.url, grpc_port=port_of(fleet.server.grpc))
    name = fleet.gateway.set_routes(revision(pod, certificate=str(fleet.ca)), fallbacks=[spare])
    textless = GenerateRequest(prompt="a", max_tokens=2000, logit_bias={257: 100})
    for _ in range(8):
        with pytest.raises(grpc.RpcError):
            list(InferenceStub(channel).Generate(textless, metadata=BEARER, timeout=0.05))
    for _ in range(8):
        with suppress(openai.APIStatusError):
            client.completions.create(model="tiny", prompt="a", extra_headers={"User-Agent": "a" * 50_000})
    answer = client.completions.with_raw_response.create(model="tiny", prompt="a", max_tokens=1)
    assert answer.headers["x-specfleet-route"] == name
    assert f"circuit of {name} opened" not in fleet.gateway.log


def test_a_client_that_leaves_frees_the_engine(fleet, name, channel):
    def cancelled():
        return float(re.search(r"requests_cancelled_total\S* (\d\S*)", fetch(f"{fleet.server.admin}/metrics")[1])[1])

    until(fleet.server.idle)
    before = fleet.server.stats().succeeded
    left = cancelled()
    with fleet.server.engine_hung():
        call = InferenceStub(channel).Generate(GenerateRequest(prompt="a", ignore_eos=True), metadata=BEARER)
        until(lambda: fleet.server.stats().longest_wait)
        call.cancel()
        until(lambda: fleet.gateway.metric("requests_active", route=name) == 0)
        until(lambda: cancelled() > left)  # or the engine could finish before the server hears
    until(fleet.server.idle)
    assert fleet.server.stats().succeeded == before


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_the_engine_reads_a_placeholder_and_the_grpc_client_gets_the_value_back(name, channel, compression):
    prompt = "Write to ada.lovelace@example.org" + " now" * 50
    request = GenerateRequest(prompt=prompt, echo=True, max_tokens=1)
    replies = list(InferenceStub(channel).Generate(request, metadata=BEARER, compression=compression))
    assert "".join(reply.text for reply in replies).startswith(prompt)
    assert replies[-1].usage.prompt_tokens == len(prompt.replace("ada.lovelace@example.org", "<EMAIL_1>"))


@pytest.mark.parametrize("stream", [False, True])
def test_neither_a_pod_nor_a_fallback_nor_a_log_sees_personal_data(fleet, pod, spare, client, stream):
    fleet.gateway.set_routes(revision(pod), fallbacks=[Fallback(url=spare.url, model="theirs")])
    pod.status = 503
    text = "Write to ada.lovelace@example.org now"
    answer = client.chat.completions.create(model="", messages=[{"role": "user", "content": text}], stream=stream)
    parts = [chunk.choices[0].delta for chunk in answer] if stream else [answer.choices[0].message]
    assert "".join(part.content or "" for part in parts) == text
    assert [one.requests[0].body["messages"][0]["content"] for one in (pod, spare)] == ["Write to <EMAIL_1> now"] * 2
    assert "lovelace" not in fleet.gateway.log
    assert fleet.gateway.metric("redactions_total", kind="EMAIL")


def test_token_ids_are_refused_under_redaction(name, client, channel):
    with pytest.raises(openai.BadRequestError, match="cannot read token ids"):
        client.completions.create(model="", prompt=[1, 2])
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        InferenceStub(channel).Detokenize(DetokenizeRequest(tokens=[1]), metadata=BEARER)


def test_one_trace_runs_from_the_caller_through_each_attempt_to_the_engine(fleet, client, start):
    failing = start(FakeUpstream())
    failing.status = 503
    fleet.gateway.set_routes(revision(failing), fallbacks=[Fallback(url=fleet.server.url, key_variable="FALLBACK_KEY")])
    headers = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
    client.completions.create(model="", prompt="unmistakable", extra_headers=headers, **GREEDY)

    def chain():
        spans = {span.span_id: span for span in fleet.collector.spans if span.trace_id == TRACE}
        found = [span for span in spans.values() if span.name == "decode"]
        while found and found[-1].parent_id in spans:
            found.append(spans[found[-1].parent_id])
        return found and found[-1].parent_id == CALLER and found

    steps = [(span.service, span.failed) for span in reversed(until(chain))]
    assert steps == [("specfleet-gateway", True), ("specfleet-gateway", False), *[("specfleet-runtime", False)] * 2]
    assert b"unmistakable" not in fleet.collector.raw
