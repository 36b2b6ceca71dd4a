"""The connections between Envoy and the router, in bursts and under resets."""

import json
import time

import psutil
import pytest

from crowds import crowd, is_ended, upload
from gateways import chat, revision, streamed_text
from serving import until
from specfleet_serving.transport.connections import raise_descriptor_limit

BURST = 1500  # This is far more than a socket lets wait by default.


def test_a_burst_is_taken_whole_and_its_resets_end_no_other_stream(gateway, pod):
    if raise_descriptor_limit() < 10 * BURST:
        pytest.skip("The limit on descriptors is too low for the burst.")
    gateway.set_routes(revision(pod))
    pod.pause_before = "second token"
    router = psutil.Process(gateway.process.pid)
    with gateway.open_request(chat("Still here", stream=True)) as connection:
        response = connection.getresponse()
        held = gateway.metric("held_bytes")  # Every small request counts as this much.
        router.suspend()  # The calls pile up, as they do behind a busy router.
        try:
            with crowd(gateway.address("HTTP"), BURST, upload(1)) as uploads:
                router.resume()
                until(lambda: gateway.metric("held_bytes") == (1 + BURST) * held)
                assert not any(map(is_ended, uploads))
        finally:
            router.resume()
        until(lambda: gateway.metric("held_bytes") == held)
        pod.pause_before = None
        assert streamed_text(response.read().decode()) == "Still here"


def test_clients_that_leave_while_their_requests_are_forwarded_log_no_error(gateway, pod):
    gateway.set_routes(revision(pod))
    body = json.dumps(chat(stream=True)).encode().ljust(2**19)
    for number in range(100):
        with gateway.open_request(body):
            time.sleep(number / 20_000)  # Each leaves at a later point of its request.
    until(lambda: gateway.metric("held_bytes") == 0)
    assert gateway.ask().status == 200
    assert "ERROR" not in gateway.log
