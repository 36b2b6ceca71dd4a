"""A real gateway sends a canary copies of requests: first between scripted upstreams, and then between real servers."""

import json
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest

import tiny_model
from certificates import issue
from gateways import CHAT, FakeUpstream, RoutesFileGateway, chat, revision, streamed_text
from serving import Server, fetch, until
from specfleet_api.routes import Backend, Mirror
from specfleet_gateway.mirror.sender import MAX_EXTRA_COPIES
from specfleet_operator.observe.scraper import GATEWAY_STATS
from specfleet_protocol.resume.wire import NONCE_HEADER
from specfleet_protocol.v1.inference_pb2 import GenerateRequest
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub

ADDRESS = "ada.lovelace@example.org"


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with RoutesFileGateway(folder, "--no-names", "--max-held", "64Mi", redact="personal-data") as gateway:
        yield gateway


@pytest.fixture
def canary(start):
    return start(FakeUpstream())


def mirror_to(gateway, canary, *stable, fallbacks=(), **fields):
    """The first stable pod is the source. Returns the stable revision's name."""
    backend = canary if isinstance(canary, Backend) else Backend(url=canary.url)
    mirror = Mirror(revision=revision().name, backend=backend, source=stable[0].url if stable else None, **fields)
    return gateway.set_routes(revision(*stable), mirror=mirror, fallbacks=fallbacks)


def stats(gateway):
    return GATEWAY_STATS.validate_json(fetch(f"{gateway.admin}/stats")[1]).mirror


def outcomes(gateway):
    """Waits until every copy has ended."""
    until(lambda: sum((latest := stats(gateway)).outcomes.values()) == latest.started)
    return stats(gateway).outcomes


@pytest.mark.parametrize("stream", [False, True])
def test_the_canary_gets_the_redacted_request_and_the_client_does_not_wait_for_it(gateway, pod, canary, stream):
    stable = mirror_to(gateway, canary, pod)
    canary.pause_before = "headers"
    headers = {"Authorization": "Bearer sk-client", "x-request-id": "abc"}
    response = gateway.ask(chat(f"Write to {ADDRESS}", stream=stream), headers)
    assert (response.status, response.route) == (200, stable)
    assert ADDRESS in (streamed_text(response.text) if stream else response.text)

    until(lambda: canary.requests and stats(gateway).silent_seconds > 0)
    (original,), (copy,) = pod.requests, canary.requests
    assert copy.body == original.body and "<EMAIL_1>" in json.dumps(copy.body)
    assert all(copy.headers[name] == original.headers[name] for name in (NONCE_HEADER, "authorization"))
    assert copy.headers["x-request-id"] == "mirror-abc"
    assert gateway.metric("held_bytes") == 0  # The copy counts against no caller.

    canary.pause_before = None
    assert outcomes(gateway) == {"same": 1}
    assert gateway.metric("mirrored_requests_total", revision=stats(gateway).revision, outcome="same") == 1


def test_it_gets_exactly_the_sources_requests(gateway, pod, spare, canary, start):
    mirror_to(gateway, canary, pod, spare, start(FakeUpstream()))
    until(lambda: gateway.ask() and pod.requests)
    outcomes(gateway)
    pod.requests.clear()
    canary.requests.clear()
    for number in range(12):
        gateway.ask(chat(f"{number} is the question"))
    outcomes(gateway)
    assert 0 < len(pod.requests) < 12
    assert Counter(str(copy.body) for copy in canary.requests) == Counter(str(one.body) for one in pod.requests)


def test_while_the_source_is_idle_it_gets_the_others_requests_one_at_a_time(gateway, pod, canary):
    mirror = Mirror(revision=revision().name, backend=Backend(url=canary.url))
    gateway.set_routes(revision(pod), mirror=mirror)
    canary.pause_before = "headers"
    assert [gateway.ask().status for _ in range(3)] == [200] * 3
    assert stats(gateway).started == 1


@pytest.mark.parametrize(
    ("stable_status", "canary_status", "outcome"),
    [
        (200, 400, "refused"),
        (200, 404, "not_found"),
        (200, 429, "shed"),
        (200, 500, "failed"),
        (200, 401, "uncompared"),
        (400, 400, "uncompared"),
        (429, 200, "stable_shed"),
        (500, 200, "stable_failed"),
    ],
)
def test_the_client_gets_stables_status_and_the_pair_is_counted(
    gateway, pod, canary, stable_status, canary_status, outcome
):
    stable = mirror_to(gateway, canary, pod)
    pod.status = stable_status
    canary.status = canary_status
    response = gateway.ask()
    assert (response.status, response.route) == (stable_status, stable)
    assert outcomes(gateway) == {outcome: 1}


def test_a_canary_that_takes_no_connections_fails(gateway, pod):
    with FakeUpstream() as canary:
        mirror_to(gateway, canary, pod)
    until(lambda: gateway.metric("targets_up", route=stats(gateway).revision) == 0)
    assert gateway.ask().status == 200
    assert outcomes(gateway) == {"failed": 1}


def test_a_stream_that_ends_in_an_error_has_failed(gateway, pod, canary):
    mirror_to(gateway, canary, pod)
    canary.crashes = True
    assert streamed_text(gateway.ask(chat(stream=True)).text) == "Hello"
    assert outcomes(gateway) == {"failed": 1}


@pytest.mark.parametrize(("stream", "place"), [(False, "last token"), (True, "second token")])
def test_a_copy_that_falls_silent_has_hung(gateway, pod, canary, stream, place):
    mirror_to(gateway, canary, pod, hang_seconds=0.2)
    canary.pause_before = place
    assert gateway.ask(chat(stream=stream)).status == 200
    assert outcomes(gateway) == {"hung": 1}


def test_a_copy_ends_when_its_client_leaves(gateway, pod, canary):
    mirror_to(gateway, canary, pod)
    pod.pause_before = canary.pause_before = "second token"
    with gateway.open_request(chat(stream=True)) as connection:
        connection.getresponse().close()
        until(lambda: canary.requests)
    until(lambda: canary.requests[0].cancelled)
    assert outcomes(gateway) == {"uncompared": 1}


def test_a_canary_that_falls_behind_gets_no_more_and_is_freed_when_the_mirror_ends(gateway, pod, canary):
    mirror_to(gateway, canary, pod, hang_seconds=600)
    canary.pause_before = "headers"
    assert {gateway.ask().status for _ in range(MAX_EXTRA_COPIES + 5)} == {200}
    until(lambda: len(canary.requests) == MAX_EXTRA_COPIES)
    assert gateway.metric("mirrored_requests_total", revision=stats(gateway).revision, outcome="skipped") == 5

    gateway.set_routes(revision(pod))
    until(lambda: all(copy.cancelled for copy in canary.requests))
    assert stats(gateway) is None


def test_copies_have_little_memory_and_their_lack_of_it_reaches_no_client(gateway, pod, canary):
    mirror_to(gateway, canary, pod, hang_seconds=600)
    canary.pause_before = "headers"
    large = chat("word " * 300_000)
    assert {gateway.ask(large).status for _ in range(7)} == {200}
    held = stats(gateway)
    assert 0 < held.started - sum(held.outcomes.values()) <= 5  # An eighth of --max-held has room for five.


def test_the_canary_never_stands_in_and_a_fallbacks_requests_are_not_copied(gateway, spare, canary):
    mirror_to(gateway, canary)
    assert gateway.ask().status == 503 and fetch(f"{gateway.url}/health")[0] == 503
    mirror_to(gateway, canary, fallbacks=[spare])
    assert gateway.ask().route == "fallback-1"
    assert canary.requests == [] and stats(gateway).started == 0


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Two serve the same model, one of them under TLS. The third has other weights and a shorter context."""
    folder = tmp_path_factory.mktemp("models")
    secret = issue(folder / "secret")
    tls = "--tls-cert", secret / "tls.crt", "--tls-key", secret / "tls.key"
    model = tiny_model.write(folder / "stable", max_position_embeddings=2048)
    other_model = tiny_model.write(folder / "other", 1, max_position_embeddings=512)
    with ExitStack() as stack:

        def serve(model, *flags):
            flags = "--served-model-name", "tiny", "--kv-cache-size", "8Mi", *flags
            return stack.enter_context(Server(tmp_path_factory.mktemp("pod"), model, *flags))

        stable, same, other = (server.ready() for server in [serve(model), serve(model, *tls), serve(other_model)])
        yield SimpleNamespace(stable=stable, same=same, other=other, certificate=str(secret / "tls.crt"))


def backend(server):
    return Backend(url=server.url, admin_port=int(server.admin.rpartition(":")[2]))


def sample_in_every_api(gateway):
    """No request has a seed. Returns how many were sent."""
    messages = [{"role": "user", "content": f"Write to {ADDRESS}"}]
    bodies = {
        "/v1/completions": {"prompt": "Once", "max_tokens": 40, "n": 2},
        CHAT: {"messages": messages, "max_tokens": 40},
        "/v1/messages": {"messages": messages, "max_tokens": 40},
        "/v1/responses": {"input": messages, "max_output_tokens": 40},
    }
    for path, body in bodies.items():
        for stream in (False, True):
            response = gateway.ask(body | {"model": "tiny", "temperature": 1, "stream": stream}, path=path)
            assert response.status == 200, response.text
    with grpc.insecure_channel(gateway.address("HTTP")) as channel:
        assert list(InferenceStub(channel).Generate(GenerateRequest(prompt="Once", max_tokens=40, temperature=1)))
    return 2 * len(bodies) + 1


@pytest.mark.slow
def test_the_same_model_gives_the_same_sampled_answers_in_every_api_at_another_k(gateway, servers):
    servers.same.set_k(0)
    mirror_to(gateway, backend(servers.same), backend(servers.stable), certificate=servers.certificate)
    num_requests = sample_in_every_api(gateway)
    assert outcomes(gateway) == {"same": num_requests}


@pytest.mark.slow
def test_another_model_differs_in_every_api_and_its_refusals_reach_no_client(gateway, servers):
    mirror_to(gateway, backend(servers.other), backend(servers.stable))
    num_requests = sample_in_every_api(gateway)
    long_prompt = "x" * 600
    assert gateway.ask({"prompt": long_prompt, "max_tokens": 2}, path="/v1/completions").status == 200
    with grpc.insecure_channel(gateway.address("HTTP")) as channel:
        assert list(InferenceStub(channel).Generate(GenerateRequest(prompt=long_prompt, max_tokens=2)))
    assert outcomes(gateway) == {"different": num_requests, "refused": 2}
    assert ADDRESS not in gateway.log
