"""Two regions, with a link between the gateway and each."""

import json
from contextlib import ExitStack

import pytest

from gateway_bench.link import Link
from gateways import FakeUpstream, Gateway, RoutesFileGateway, chat, revision, streamed_text
from serving import until
from specfleet_api.routes import Fallback

GOOD = {"Authorization": "Bearer sk-good"}
BAD = {"Authorization": "Bearer sk-bad"}


@pytest.fixture
def near(start, pod):
    return start(Link(pod.url))


@pytest.fixture
def far(start, spare):
    return start(Link(spare.url, delay=0.02))


@pytest.mark.parametrize("place", ["headers", "first token"])
def test_a_request_with_no_token_yet_moves_when_its_region_dies(gateway, pod, near, far, place):
    name = gateway.set_routes(revision(near), fallbacks=[far])
    until(lambda: gateway.ask().route == name)
    pod.pause_before = place
    with gateway.open_request(chat(stream=True)) as connection:
        until(lambda: pod.num_waiting)
        near.cut()
        response = connection.getresponse()
        assert response.headers["x-specfleet-route"] == "fallback-1"
        assert streamed_text(response.read().decode()) == "Hello"
    until(lambda: gateway.metric("circuit_open", revision=name))
    pod.pause_before = None
    near.restore()
    until(lambda: gateway.metric("circuit_open", revision=name) == 0)
    assert len(pod.probes) >= 3
    assert gateway.ask().route == name


def test_a_stream_with_no_checkpoints_ends_in_an_error_event_and_is_never_replayed(gateway, pod, spare, near, far):
    name = gateway.set_routes(revision(near), fallbacks=[far])
    pod.pause_before = "second token"
    with gateway.open_request(chat(stream=True)) as connection:
        response = connection.getresponse()
        assert b"Hel" in response.readline()
        near.cut()
        error_event, done = response.read().split(b"data: ")[1:]
    assert json.loads(error_event)["error"]["code"] == "stream_broken"
    assert done == b"[DONE]\n\n"
    assert gateway.metric("streams_broken_total", route=name, reason="not_resumable") == 1
    until(lambda: gateway.metric("requests_active", route=name) == 0)
    assert spare.requests == []


def test_requests_leave_a_region_that_drops_packets_without_a_reset(tmp_path, pod, spare, near, far):
    with RoutesFileGateway(tmp_path, dead_after="1s", resume_timeout="60s") as gateway, ExitStack() as stack:
        name = gateway.set_routes(revision(near), fallbacks=[far])
        until(lambda: gateway.ask().route == name)
        near.stall()
        waiting = [stack.enter_context(gateway.open_request(chat(stream=stream))) for stream in (True, False)]
        assert [one.getresponse().headers["x-specfleet-route"] for one in waiting] == ["fallback-1"] * 2
        near.restore()
        until(lambda: gateway.ask().route == name)


@pytest.mark.parametrize(("text", "stream"), [("Hi", True), ("Hi", False), ("long " * 300, True)], ids=range(3))
def test_late_first_tokens_open_the_circuit_and_probes_close_it(gateway, pod, near, far, text, stream):
    stable = revision(near)
    name = gateway.set_routes(stable, fallbacks=[far], limit=0.1)
    near.delay = 0.1
    until(lambda: gateway.ask(chat(text, stream=stream)).route == "fallback-1")
    asked = len(pod.requests)
    probed = len(pod.probes)
    until(lambda: len(pod.probes) > probed + 3)
    assert gateway.ask().route == "fallback-1"
    assert len(pod.requests) == asked
    near.delay = 0
    gateway.set_routes(stable, fallbacks=[far], limit=60)  # a limit that a busy machine meets too
    until(lambda: gateway.metric("circuit_open", revision=name) == 0)
    assert gateway.ask().route == name
    assert pod.probes[-1].body == chat(max_tokens=1)


@pytest.mark.parametrize(
    ("body", "place"),
    [(chat(), "last token"), (chat("long " * 300, stream=True), "prompt")],
    ids=["a long response", "a long prompt"],
)
def test_a_response_that_is_late_for_its_own_size_triggers_a_probe_and_opens_no_circuit(
    gateway, pod, spare, body, place
):
    stable = revision(pod)
    name = gateway.set_routes(stable, fallbacks=[spare], limit=3)
    pod.pause_before = place
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(gateway.open_request(body))
        until(lambda: gateway.metric("requests_active", route=name) == 3)
        gateway.set_routes(stable, fallbacks=[spare], limit=60)
        until(lambda: pod.probes)
        assert gateway.metric("circuit_open", revision=name) == 0


def test_a_stream_whose_first_event_is_a_server_error_fails_over(gateway, pod, spare):
    gateway.set_routes(revision(pod), fallbacks=[spare])
    pod.crashes = True
    assert streamed_text(gateway.ask(chat(stream=True)).text) == "Hello"


def test_failures_are_retried_and_open_the_circuit(gateway, pod, far):
    name = gateway.set_routes(revision(pod), fallbacks=[far])
    pod.status = 500
    assert [(response.status, response.route) for response in map(gateway.ask, [chat()] * 5)] == [
        (200, "fallback-1")
    ] * 5
    until(lambda: gateway.metric("circuit_open", revision=name))
    assert gateway.ask().route == "fallback-1"
    assert len(pod.requests) == 5


@pytest.mark.parametrize(("status", "moves"), [(429, True), (400, False), (404, False)])
def test_a_429_fails_over_but_other_4xx_responses_reach_the_client(gateway, pod, spare, status, moves):
    name = gateway.set_routes(revision(pod), fallbacks=[spare])
    pod.status = status
    assert {gateway.ask().status for _ in range(6)} == {200 if moves else status}
    assert len(pod.requests) == 6
    assert gateway.metric("circuit_open", revision=name) == 0


def test_a_pod_that_keeps_failing_is_ejected(gateway, pod, spare):
    gateway.set_routes(revision(pod, spare))
    pod.status = 500

    def ejected():
        tries = len(pod.requests)
        assert {gateway.ask(chat(f"{len(spare.requests)}")).status for _ in range(4)} == {200}
        return len(pod.requests) == tries

    until(ejected)
    assert len(pod.requests) >= 5
    assert pod.probes
    pod.status = 200
    until(lambda: not ejected())


def test_when_all_fail_the_client_gets_the_last_response_or_a_503(gateway, pod, spare, near, far):
    gateway.set_routes(revision(near), fallbacks=[far])
    pod.status = 503
    spare.status = 429
    assert gateway.ask().status == 429
    near.cut()
    far.cut()
    response = gateway.ask()
    assert response.status == 503
    assert json.loads(response.text)["error"]["code"] == "no_backend"


def test_a_fallback_gets_its_own_key_model_and_path_and_never_the_clients_key(gateway, pod, spare, start):
    keyed = start(FakeUpstream(key="sk-fallback", host="localhost"))
    own = Fallback(url=f"{keyed.url}/openai/v1/", model="theirs", key_variable="FALLBACK_KEY")
    gateway.set_routes(revision(pod), fallbacks=[spare, own])
    pod.status = spare.status = 503
    headers = dict.fromkeys(("Authorization", "api-key", "x-api-key", "Proxy-Authorization"), "Bearer sk-client")
    assert gateway.ask(headers=headers, path="/v1/chat/completions?key=sk-client").route == "fallback-2"
    assert pod.requests[0].headers["authorization"] == "Bearer sk-client"
    assert "sk-client" not in f"{spare.requests} {keyed.requests}"
    assert "sk-fallback" not in f"{spare.requests} {pod.requests} {gateway.log}"
    assert keyed.requests[0].path == "/openai/v1/chat/completions"
    assert keyed.requests[0].body == chat(model="theirs")


def test_two_gateways_that_are_each_others_fallback_do_not_pass_a_request_to_and_fro(gateway, pod, spare, start):
    other = start(Gateway("--backend", spare.url, "--fallback", gateway.url)).ready()
    gateway.set_routes(revision(pod), fallbacks=[other])
    pod.status = 503
    assert gateway.ask().route == "fallback-1"
    spare.status = 503
    assert gateway.ask().status == 503
    assert len(pod.requests) == 2
    assert len(spare.requests) == 2


def test_a_fallback_that_refuses_the_gateway_is_not_the_clients_fault(gateway, start):
    gateway.set_routes(revision(), fallbacks=[start(FakeUpstream(key="sk-other"))])
    response = gateway.ask()
    assert response.status == 503
    assert "refused the gateway's key" in response.text


def test_without_keys_of_its_own_only_keys_that_a_backend_accepted_may_use_a_fallback(start, spare):
    link = start(Link(start(FakeUpstream(key="sk-good")).url))
    gateway = start(Gateway("--backend", link.url, "--fallback", spare.url)).ready()
    assert gateway.ask(headers=GOOD).route == "primary"
    link.cut()
    assert [gateway.ask(headers=headers).status for headers in (None, BAD, GOOD)] == [503, 503, 200]
    assert len(spare.requests) == 1


def test_a_paid_fallback_is_not_used_before_any_backend_has_said_whether_it_wants_keys(start, near, spare):
    near.cut()
    paid = start(FakeUpstream(key="sk-paid"))
    flags = "--backend", near.url, "--fallback", f"{paid.url},key-variable=PAID", "--fallback", spare.url
    assert start(Gateway(*flags, environment={"PAID": "sk-paid"})).ready().ask().route == "fallback-2"
