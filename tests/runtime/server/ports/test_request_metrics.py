"""The timings that --enable-per-request-metrics adds to responses. No test depends on how long anything takes."""

import json

import pytest

import tiny_model
from access_logs import line_of, new_id, send
from serving import Server

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "ignore_eos": True}
STREAMED = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@pytest.fixture(scope="module")
def timed_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed")
    model = tiny_model.write(folder / "model")
    with Server(folder, model, "--kv-cache-size=8Mi", "--enable-per-request-metrics") as server:
        server.ready()
        yield server


def events(server, path, body):
    lines = send(server, path, body).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, HELLO),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 8, "ignore_eos": True}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16, "temperature": 0}),
    ],
)
def test_the_metrics_agree_with_each_other_and_with_the_access_log(timed_server, path, body):
    request_id = new_id()
    metrics = json.loads(send(timed_server, path, body, {"x-request-id": request_id}).text)["metrics"]
    line = line_of(timed_server, request_id)

    num_tokens = line["completion_tokens"]
    busy_ms = metrics["time_to_first_token_ms"] + metrics["generation_time_ms"]
    assert metrics["mean_itl_ms"] * (num_tokens - 1) == pytest.approx(metrics["generation_time_ms"])
    assert metrics["tokens_per_second"] * busy_ms / 1000 == pytest.approx(num_tokens)
    assert metrics["time_to_first_content_token_ms"] is None

    # The log rounds to a tenth of a millisecond.
    assert metrics["queue_time_ms"] == pytest.approx(line["queue_ms"], abs=0.1)
    assert 0 < metrics["queue_time_ms"] + metrics["time_to_first_token_ms"] < line["first_token_ms"] + 0.1
    assert busy_ms < line["duration_ms"] + 0.1


def test_a_stream_has_them_only_at_its_end_with_the_time_of_its_first_text(timed_server):
    body = HELLO | STREAMED | {"ignore_eos": False, "structured_outputs": {"regex": "[a-z]{500}"}}
    *chunks, last = events(timed_server, CHAT, body)
    assert not any("metrics" in chunk for chunk in chunks)
    assert last["metrics"]["time_to_first_content_token_ms"] == last["metrics"]["time_to_first_token_ms"]

    *_, last = events(timed_server, "/v1/responses", {"input": "Hi", "max_output_tokens": 16, "stream": True})
    assert last["response"]["metrics"]["time_to_first_token_ms"] > 0


def test_what_a_response_lacks_is_null_and_a_chunk_leaves_it_out(timed_server):
    [end] = json.loads(send(timed_server, "/tokenize", {"prompt": tiny_model.END}).text)["tokens"][-1:]
    body = HELLO | {"max_tokens": 1, "allowed_token_ids": [end]}
    assert json.loads(send(timed_server, CHAT, body).text)["metrics"]["mean_itl_ms"] is None

    *_, last = events(timed_server, CHAT, body | STREAMED)
    assert set(last["metrics"]) == {
        "queue_time_ms",
        "time_to_first_token_ms",
        "generation_time_ms",
        "tokens_per_second",
    }


def test_several_completions_get_none(timed_server):
    response = json.loads(send(timed_server, CHAT, HELLO | {"n": 2}).text)
    assert len(response["choices"]) == 2
    assert "metrics" not in response
