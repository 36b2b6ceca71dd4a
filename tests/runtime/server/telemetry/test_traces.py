"""A real server, whose OTLP goes to a collector on loopback."""

import json
import math
import secrets
import signal
import subprocess
from http import HTTPStatus
from http.client import HTTPConnection

import grpc
import pytest

from collector import PROMPTLY, Collector, broken
from serving import SPECFLEET, Server, fetch, until
from specfleet_protocol.errors import RequestError
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub
from specfleet_runtime.server.outputs.collector import OutputCollector
from specfleet_runtime.server.outputs.risk_score import RiskScore
from specfleet_runtime.server.telemetry.request_record import RequestRecord
from specfleet_runtime.server.telemetry.spans import MAX_TRACED_COMPLETIONS

RISK = "specfleet.hallucination_risk"
CALLER = "b7ad6b7169203331"
FLAGS = ("--served-model-name=tiny", "--kv-cache-size=32Mi", "--force-k")
REPEATING = {"prompt": "one two three " * 4, "max_tokens": 200, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def traced(tmp_path_factory, model, collector):
    folder = tmp_path_factory.mktemp("traced")
    with Server(folder, model, *FLAGS, f"--otlp-endpoint={collector.url}", environment=PROMPTLY) as server:
        yield server.ready()
        assert "Traceback" not in server.log


class ClientTrace:
    def __init__(self, server, collector):
        self._server = server
        self._collector = collector
        self.id = secrets.token_hex(16)
        self.headers = {"traceparent": f"00-{self.id}-{CALLER}-01", "x-request-id": self.id}

    def send(self, body, path="/v1/completions"):
        connection = HTTPConnection(self._server.address("HTTP"), timeout=120)
        connection.request("POST", path, json.dumps(body), self.headers)
        return connection

    def post(self, body, path="/v1/completions"):
        return json.load(self.send(body, path).getresponse())

    @property
    def request(self):
        """Its span ends last, so the phases have come too."""
        return until(lambda: [s for s in self._collector.spans if (s.trace_id, s.parent_id) == (self.id, CALLER)])[0]

    @property
    def phases(self):
        parent = self.request.span_id
        return [span for span in self._collector.spans if (span.trace_id, span.parent_id) == (self.id, parent)]


@pytest.fixture
def trace(traced, collector):
    return lambda: ClientTrace(traced, collector)


def risk_of(logprobs):
    return 1 - math.exp(sum(logprobs) / len(logprobs))


def test_a_chat_joins_its_callers_trace_with_a_span_for_each_phase(trace):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9, "ignore_eos": True, "temperature": 0.5}
    sent = trace()
    reply = sent.post(body | {"logprobs": True}, "/v1/chat/completions")
    assert (sent.request.name, sent.request.service, sent.request.failed) == ("chat tiny", "specfleet-runtime", False)
    assert sent.request.attributes == {
        "specfleet.request_id": sent.id,
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "specfleet",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.choice.count": 1,
        "gen_ai.response.id": reply["id"],
        "gen_ai.response.model": "tiny",
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 9,
        "gen_ai.usage.cache_read.input_tokens": 0,
        RISK: pytest.approx(risk_of([token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]])),
    }
    queue, prefill, decode = sent.phases
    assert [span.name for span in sent.phases] == ["queue", "prefill", "decode"]
    assert sent.request.start < queue.start < queue.end == prefill.start < prefill.end == decode.start
    assert decode.start <= decode.end == sent.request.end


def test_grpc_joins_the_trace_in_its_metadata_and_gets_the_same_score(traced, trace):
    over_http = trace()
    over_http.post(REPEATING)
    with grpc.insecure_channel(traced.grpc) as channel:
        sent = trace()
        metadata = list(sent.headers.items())
        assert list(InferenceStub(channel).Generate(pb.GenerateRequest(**REPEATING), metadata=metadata))
    assert sent.request.name == "text_completion tiny"
    assert [span.name for span in sent.phases] == ["queue", "prefill", "decode"]
    assert sent.request.attributes[RISK] == over_http.request.attributes[RISK]


def test_the_score_has_the_same_bits_at_every_k_wherever_a_stop_string_falls(traced, trace):
    def scores():
        text = trace().post(REPEATING)["choices"][0]["text"]
        cuts = [{}, {"temperature": 0.02, "seed": 1}, *({"stop": text[4 : len(text) - back]} for back in range(9, 13))]
        traces = [trace() for _ in cuts]
        for sent, cut in zip(traces, cuts, strict=True):
            assert sent.post(REPEATING | cut)["choices"][0]["logprobs"] is None
        return [sent.request.attributes[RISK] for sent in traces]

    traced.set_k(0)
    plain = scores()
    traced.set_k(5)
    with traced.accepting_drafts(at_least=20):
        assert scores() == plain
    assert len(set(plain)) > 1


def test_prometheus_and_otlp_get_the_same_figures(traced, collector, trace):
    sent = trace()
    sent.post(REPEATING | {"n": 20, "max_tokens": 4, "temperature": 1})
    assert len(sent.phases) == 3 * MAX_TRACED_COMPLETIONS
    assert sent.request.attributes[RISK] >= max(span.attributes.get(RISK, 0) for span in sent.phases)
    for name, scraped in {
        "gen_ai.server.request.duration": "gen_ai_server_request_duration_seconds",
        "gen_ai.server.time_to_first_token": "gen_ai_server_time_to_first_token_seconds",
        "gen_ai.server.time_per_output_token": "gen_ai_server_time_per_output_token_seconds",
        "gen_ai.client.token.usage": "gen_ai_client_token_usage",
        RISK: "specfleet_hallucination_risk",
    }.items():
        count = traced.metric(f"{scraped}_count")
        until(lambda name=name, count=count: sum(point.count for point in collector.points(name)) == count)
        assert sum(point.sum for point in collector.points(name)) == pytest.approx(traced.metric(f"{scraped}_sum"))
    assert traced.metric("specfleet_hallucination_risk_count") == traced.metric("vllm:request_success_total")
    used = collector.points("gen_ai.client.token.usage")
    written = sum(point.sum for point in used if point.attributes["gen_ai.token.type"] == "output")
    assert written == traced.metric("vllm:generation_tokens_total")


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"model": "zebra"}, "model_not_found"),
        ({"n": "zebra"}, "400"),
        ({"max_tokens": 10**30}, "context_length_exceeded"),
    ],
)
def test_a_refusal_has_its_kind_but_not_its_message(traced, collector, trace, fields, error):
    sent = trace()
    assert "error" in sent.post({"prompt": "a"} | fields)
    assert (sent.request.attributes["error.type"], sent.request.failed, sent.phases) == (error, True, [])
    assert any(sample.labels.get("error_type") == error for sample in traced.samples())
    assert b"zebra" not in collector.raw


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_no_failure_and_gets_no_score(traced, trace, stream):
    until(traced.idle)
    with traced.engine_hung():
        sent = trace()
        connection = sent.send(REPEATING | {"stream": stream})
        until(lambda: traced.stats().longest_wait)
        connection.close()
        assert (sent.request.attributes["error.type"], sent.request.failed) == ("cancelled", False)
    assert [span.name for span in sent.phases] == ["queue"]
    assert RISK not in sent.request.attributes


def test_no_text_of_a_request_is_exported(traced, collector, trace):
    texts = {"prompt": "giraffe", "stop": "giraffes", "user": "giraffe", "cache_salt": "giraffe", "echo": True}
    sent = trace()
    assert "giraffe" in sent.post(texts)["choices"][0]["text"]
    assert sent.phases
    assert b"giraffe" not in collector.raw
    assert "giraffe" not in fetch(f"{traced.url}/metrics")[1]


def test_with_no_score_and_a_hung_collector_answers_are_the_same_and_the_server_exits(tmp_path, model, traced):
    environment = PROMPTLY | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
    with broken("hung") as url:
        flags = *FLAGS, "--no-risk-score", f"--otlp-endpoint={url}"
        with Server(tmp_path, model, *flags, environment=environment) as server:
            for body in (REPEATING, REPEATING | {"temperature": 1, "seed": 7}):
                replies = (fetch(f"{each.ready().url}/v1/completions", body)[1] for each in (server, traced))
                unscored, scored = (json.loads(reply)["choices"] for reply in replies)
                assert unscored == scored
            assert not any("risk" in sample.name for sample in server.samples())
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(120) == 0


def test_an_error_that_a_stream_sends_as_an_event_is_recorded():
    record = RequestRecord(is_chat=True, headers={}, arrived=0, collector=OutputCollector([]))
    record.collector.fail(RequestError("The engine stopped.", HTTPStatus.INTERNAL_SERVER_ERROR))
    record.end(1, raised=None)
    assert (record.error, record.ended) == ("500", 1)


@pytest.mark.parametrize(
    "flag", ["--otlp-endpoint=collector:4318", "--otlp-endpoint=http://me:hunter2@127.0.0.1", "--trace-ratio=nan"]
)
def test_a_wrong_flag_is_refused(flag):
    result = subprocess.run([SPECFLEET, "serve", "/no/such/model", flag], capture_output=True, text=True)
    assert result.returncode == 2
    assert "Invalid value" in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("logprobs", "score"),
    [([], None), ([0, 1e-7], 0), ([math.log(0.5)] * 3, 0.5), ([-1, -math.inf], 1), ([-1, math.nan], 1)],
)
def test_the_score_stays_between_0_and_1(logprobs, score):
    risk = RiskScore()
    risk.add(logprobs)
    assert risk.score == pytest.approx(score)
