"""Through Envoy, to scripted servers."""

import gzip
import itertools
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from gateways import CHAT, FLOOD_BYTES, FakeUpstream, RoutesFileGateway, chat, revision, streamed_text
from serving import fetch, until
from specfleet_protocol.limits import MAX_BODY_BYTES
from specfleet_protocol.resume.wire import (
    CHECKPOINTS_HEADER,
    CONTINUATION_HEADER,
    NONCE_HEADER,
)


def test_a_canary_gets_its_weight_whatever_the_replica_count(gateway, start):
    pods = [start(FakeUpstream()) for _ in range(5)]
    stable = revision(pods[0], weight=93)
    canary = revision(*pods[1:4], weight=7)
    retired = revision(pods[4], weight=0)
    gateway.set_routes(stable, canary, retired)
    with ThreadPoolExecutor(8) as threads:
        responses = threads.map(lambda number: gateway.ask(chat(f"{number}")), range(100))
        assert Counter(response.route for response in responses) == {stable.name: 93, canary.name: 7}
    assert len(pods[0].requests) == 93
    assert len(pods[4].requests) == 0


def test_each_chat_keeps_its_pod_and_chats_spread_over_all(gateway, start):
    pods = [start(FakeUpstream()) for _ in range(4)]
    gateway.set_routes(revision(*pods))
    for turns in range(1, 4):
        for number in range(5):
            messages = [{"role": "user", "content": f"Turn {turn} of chat {number}. " * 20} for turn in range(turns)]
            assert gateway.ask({"messages": messages, "user": str(number)}).status == 200
    chats = [{received.body["user"] for received in pod.requests} for pod in pods]
    assert sorted(map(len, chats)) == [1, 1, 1, 2]


@pytest.mark.parametrize("gauge", ['num_requests_waiting{model_name="m"} 9.0', "kv_cache_usage_perc 0.99"])
def test_a_pod_with_a_queue_or_no_free_pages_is_passed_over(gateway, pod, spare, gauge):
    gateway.set_routes(revision(pod, spare))
    numbers = itertools.count()

    def passed_over(busy):
        busy.requests.clear()
        assert all(gateway.ask(chat(str(next(numbers)))).status == 200 for _ in range(6))
        return not busy.requests

    for busy, idle in ((pod, spare), (spare, pod)):
        busy.gauges = f"vllm:{gauge}\n"
        idle.gauges = ""
        until(partial(passed_over, busy))


def test_a_pod_that_leaves_the_routes_finishes_its_stream_and_gets_no_more(gateway, pod, spare):
    gateway.set_routes(revision(pod))
    pod.pause_before = "second token"
    with gateway.open_request(chat(stream=True)) as connection:
        response = connection.getresponse()
        name = gateway.set_routes(revision(spare))
        assert gateway.ask().route == name
        pod.pause_before = None
        assert streamed_text(response.read().decode()) == "Hello"


@pytest.mark.parametrize("bad", ["{", '{"revisions": [{"name": "r", "weight": -1}]}'])
def test_bad_routes_are_logged_and_the_last_good_ones_stay(gateway, pod, bad):
    name = gateway.set_routes(revision(pod))
    before = gateway.log.count("Ignoring")
    gateway.write(bad)
    until(lambda: gateway.log.count("Ignoring") > before)
    assert gateway.ask().route == name


def test_it_is_ready_once_it_has_routes_even_if_they_are_empty(tmp_path):
    with RoutesFileGateway(tmp_path) as gateway:
        gateway.address("HTTP")
        assert [fetch(f"{gateway.admin}/{page}")[0] for page in ("live", "health")] == [200, 503]
        gateway.set_routes()
        assert [fetch(f"{root}/health")[0] for root in (gateway.admin, gateway.url)] == [200, 503]
        response = gateway.ask()
        assert response.status == 503
        assert json.loads(response.text)["error"]["code"] == "no_backend"


@pytest.mark.parametrize("proxied", [{}, {"x-forwarded-for": "10.0.0.1"}])  # Envoy trusts no request that has it
def test_a_client_cannot_steer_by_header_and_its_headers_go_no_further(gateway, pod, spare, proxied):
    name = gateway.set_routes(revision(pod), fallbacks=[spare])
    steering = proxied | {
        "Host": spare.url.removeprefix("http://"),
        "x-specfleet-target": "router",
        NONCE_HEADER: "0" * 32,
        CHECKPOINTS_HEADER: "0",
        CONTINUATION_HEADER: "1",
        "x-request-id": "the same",
        "x-envoy-original-dst-host": spare.url.removeprefix("http://"),
        "x-envoy-upstream-rq-timeout-ms": "1",
        "x-envoy-max-retries": "0",
        "Cookie": "a=b",
    }
    pod.pause_before = "headers"
    with (
        gateway.open_request(chat("one"), steering, f"{CHAT}?key=1") as first,
        gateway.open_request(chat("two"), steering) as second,
    ):
        until(lambda: pod.num_waiting == 2)
        pod.pause_before = None
        assert [one.getresponse().headers["x-specfleet-route"] for one in (first, second)] == [name, name]
    assert {received.body["messages"][0]["content"] for received in pod.requests} == {"one", "two"}
    for received in pod.requests:
        assert received.path == CHAT
        assert f"http://{received.headers['host']}" == pod.url
        assert received.headers.keys() == {
            "host",
            "content-type",
            "content-length",
            "x-forwarded-proto",
            "x-request-id",
            NONCE_HEADER,
            CHECKPOINTS_HEADER,
        }
        assert received.headers[CHECKPOINTS_HEADER] == "1"
    assert len({steering[NONCE_HEADER], *(received.headers[NONCE_HEADER] for received in pod.requests)}) == 3
    pod.status = 503
    assert gateway.ask(headers=steering).route == "fallback-1"
    assert spare.requests[0].headers.keys().isdisjoint((NONCE_HEADER, CHECKPOINTS_HEADER, CONTINUATION_HEADER))


@pytest.mark.parametrize("place", ["headers", "first token", "second token"])
def test_a_client_that_leaves_is_noticed_by_the_pod_and_not_retried(gateway, pod, spare, place):
    name = gateway.set_routes(revision(pod), fallbacks=[spare])
    pod.pause_before = place
    with gateway.open_request(chat(stream=True)):
        until(lambda: pod.num_waiting)
    until(lambda: pod.requests[0].cancelled and gateway.metric("requests_active", route=name) == 0)
    assert len(pod.requests) == 1
    assert spare.requests == []


def test_a_body_at_the_limit_passes_whole_and_can_be_retried(gateway, pod, spare):
    gateway.set_routes(revision(pod), fallbacks=[spare])
    pod.status = 503
    text = "x" * (MAX_BODY_BYTES - 100)
    assert json.loads(gateway.ask(chat(text)).text)["choices"][0]["message"]["content"] == text
    assert pod.requests[0].body == spare.requests[0].body == chat(text)


def test_a_client_that_stops_reading_holds_up_its_pod_and_nobody_else(gateway, pod):
    gateway.set_routes(revision(pod))
    with gateway.open_request(chat(flood=True)) as connection:
        response = connection.getresponse()
        written = [-1]

        def stalled():
            assert gateway.ask().status == 200
            written.append(pod.flooded_bytes)
            return written[-10:] == [pod.flooded_bytes] * 10

        until(stalled)
        assert pod.flooded_bytes < FLOOD_BYTES
        assert sum(map(len, iter(lambda: response.read(2**20), b""))) == FLOOD_BYTES


def test_compressed_and_chunked_bodies_arrive_plain(gateway, pod):
    gateway.set_routes(revision(pod))
    body = json.dumps(chat()).encode()
    assert gateway.ask(gzip.compress(body), {"Content-Encoding": "gzip"}).status == 200
    assert gateway.ask(iter([body[:9], body[9:]])).status == 200
    assert [(received.body, "content-length" in received.headers) for received in pod.requests] == [(chat(), True)] * 2


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"path": "/v1/embeddings"}, 404),
        ({"path": "/v1/models/..%2F..%2Fstats", "method": "GET"}, 404),
        ({"method": "GET"}, 405),
        ({"body": b"{"}, 400),
        ({"body": b"{}", "headers": {"Content-Encoding": "br"}}, 415),
        ({"body": b" ", "headers": {"Content-Length": str(MAX_BODY_BYTES + 1)}}, 413),
        ({"body": gzip.compress(b" " * 2**23), "headers": {"Content-Encoding": "gzip"}}, 413),
    ],
)
def test_what_it_cannot_read_is_refused_in_openais_shape(gateway, pod, request_, status):
    gateway.set_routes(revision(pod))
    response = gateway.ask(**request_)
    assert response.status == status
    assert pod.requests == []
    assert json.loads(response.text)["error"]["message"]
