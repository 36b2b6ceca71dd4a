"""Each limit of the gateway, from both sides."""

import gzip
import json
from contextlib import ExitStack

import pytest

from fuzzing import capped
from gateways import FakeUpstream, Gateway, chat, revision
from redacting import redact, redacted_texts
from serving import until
from specfleet_gateway.limits import MIN_REQUEST_BYTES
from specfleet_gateway.proxy.retries import MAX_ATTEMPTS
from specfleet_gateway.redaction import Redactor, Restorer
from specfleet_gateway.redaction.entities import MAX_CHECKS
from specfleet_gateway.redaction.normalization import MAX_ESCAPE_DEPTH
from specfleet_gateway.redaction.placeholders import MAX_VALUE_CHARS
from specfleet_gateway.redaction.restorer import MAX_HELD_BYTES, ResponseTooLarge
from specfleet_protocol.errors import RequestError
from specfleet_protocol.limits import MAX_BODY_BYTES
from specfleet_protocol.texts import MAX_DEPTH

GZIP = {"Content-Encoding": "gzip"}


def body_of(size, **options):
    return json.dumps(chat(**options)).encode().ljust(size)


@pytest.fixture
async def redactor():
    async with Redactor(personal_data=True, names=False) as redactor:
        yield redactor


@pytest.mark.parametrize(("over", "status"), [(0, 200), (1, 413)])
def test_a_body_may_have_4_mib_once_decompressed(gateway, pod, over, status):
    gateway.set_routes(revision(pod))
    assert gateway.ask(gzip.compress(body_of(MAX_BODY_BYTES + over)), GZIP).status == status
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (MAX_BODY_BYTES + over, body_of(MAX_BODY_BYTES + over))
    assert gateway.ask(chunked, {"Transfer-Encoding": "chunked"}).status == status


def test_bodies_add_up_to_max_held_and_small_ones_still_pass(start, pod, spare):
    gateway = start(
        Gateway("--backend", pod.url, "--fallback", spare.url, "--max-held", "16Mi", "--latency-limit", "1h")
    )
    until(lambda: gateway.ready().ask().route == "primary")
    large = gzip.compress(body_of(MAX_BODY_BYTES, stream=True))
    pod.pause_before = "second token"
    with ExitStack() as stack:
        for _ in range(3):
            response = stack.enter_context(gateway.open_request(large, GZIP)).getresponse()
            assert stack.enter_context(response).status == 200
        until(lambda: gateway.metric("held_bytes") == 3 * MAX_BODY_BYTES)
        refused = gateway.ask(large, GZIP)
        assert refused.status == 429
        assert json.loads(refused.text)["error"]["code"] == "gateway_full"
        assert gateway.ask(body_of(MAX_BODY_BYTES // 4)).status == 200
    pod.pause_before = "headers"
    with gateway.open_request(chat()):  # a client that leaves before its answer
        until(
            lambda: (
                pod.requests[-1].body == chat()
                and pod.num_waiting == 1
                and gateway.metric("held_bytes") == MIN_REQUEST_BYTES
            )
        )
    pod.pause_before = None
    pod.status = 503
    assert [gateway.ask(b"{").status, gateway.ask(large, GZIP).route] == [400, "fallback-1"]
    until(lambda: gateway.metric("held_bytes") == 0)


@pytest.mark.parametrize(("failing", "status"), [(MAX_ATTEMPTS - 1, 200), (MAX_ATTEMPTS, 503)])
def test_a_request_makes_at_most_six_attempts(gateway, start, failing, status):
    servers = [start(FakeUpstream()) for _ in range(failing + 1)]
    gateway.set_routes(revision(), fallbacks=servers)
    for server in servers[:failing]:
        server.status = 503
    assert gateway.ask().status == status
    assert sum(len(server.requests) for server in servers) == MAX_ATTEMPTS


def nested(depth):
    return {"a": json.loads("[" * depth + "]" * depth)}


@pytest.mark.parametrize(
    ("inside", "outside", "says"),
    [
        (lambda: nested(MAX_DEPTH), lambda: nested(MAX_DEPTH + 1), "128 deep"),
        (lambda: {"prompt": "%20" * (4 * MAX_CHECKS - 4)}, lambda: {"prompt": "%20" * 4 * MAX_CHECKS}, "100000"),
        (lambda: {"stop": ["a"] * MAX_CHECKS}, lambda: {"stop": ["a"] * (MAX_CHECKS + 1)}, "100000"),
    ],
    ids=["depth", "escapes", "strings"],
)
async def test_redaction_takes_a_request_up_to_its_limits(redactor, inside, outside, says):
    with capped(memory=False):
        await redact(redactor, inside())
        with pytest.raises(RequestError, match=says):
            await redact(redactor, outside())


async def test_escapes_are_undone_four_layers_deep(redactor):
    within, beyond = (f"ada%{'25' * layers}40example.com" for layers in (MAX_ESCAPE_DEPTH - 1, MAX_ESCAPE_DEPTH))
    assert await redacted_texts(redactor, within, beyond) == ["<EMAIL_1>", beyond]


@pytest.mark.parametrize(("over", "restored"), [(0, True), (1, False)])
async def test_a_value_is_put_back_unless_it_is_too_long_to_be_one(redactor, over, restored):
    redacted = await redact(redactor, {"prompt": "@example.com".rjust(MAX_VALUE_CHARS + over, "a")})
    assert redacted.request["prompt"] == "<EMAIL_1>"
    assert bool(redacted.values) == restored


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
def test_an_answer_that_never_ends_is_cut(content_type):
    restorer = Restorer("/v1/completions", {"<EMAIL_1>": "ada@example.com"}, {"content-type": content_type})
    with capped():
        assert not any(restorer.feed(b"x" * 2**14, False) for _ in range(MAX_HELD_BYTES >> 14))
        with pytest.raises(ResponseTooLarge):
            restorer.feed(b"x", False)
