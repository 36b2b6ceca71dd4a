"""A real server's stream is cut at its checkpoints, and continued on another real server."""

import asyncio
import json
import os
import random
import shutil

import aiohttp
import grpc
import pytest

from resuming import Cut, ResumableRequest
from serving import Server, fetch, until
from specfleet_api.pod import NOTICE_PATH, STALLED_HEADER
from specfleet_protocol.grpc import GENERATE_PATH
from specfleet_protocol.resume.wire import CONTINUATION_HEADER, FINGERPRINT_HEADER, NONCE_HEADER, CheckpointReader
from thinking_model import PLACE, SUM, TOOLS, asking

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
FLAGS = "--served-model-name", "taught", "--kv-cache-size", "8Mi", "--force-k"
USAGE = {"stream_options": {"include_usage": True}}
PENALTIES = {"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.2}
# At this temperature the model writes bytes at random, so characters are cut and stop strings are begun.
WILD = {"temperature": 2, "logit_bias": dict.fromkeys(range(0, 256, 3), 6), "max_tokens": 24, "min_tokens": 20}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SUM}}
REQUESTS = {
    "chat with a thought and a call": (
        CHAT,
        {"messages": asking("Rain?"), "tools": TOOLS, "temperature": 0, "logprobs": True, "top_logprobs": 2} | USAGE,
    ),
    "chat in a grammar": (
        CHAT,
        {"messages": asking("6+7"), "response_format": JSON_FORMAT, "n": 2, "temperature": 1.2, "max_tokens": 50},
    ),
    "chat with penalties and a seed": (
        CHAT,
        {"messages": asking("Go"), "n": 3, "seed": 5, "return_token_ids": True} | WILD | PENALTIES | USAGE,
    ),
    "completions with an echo": (
        COMPLETIONS,
        {"prompt": ["Once", "é"], "n": 2, "echo": True, "logprobs": 2, "stop": ["e>x", "\n"]} | WILD | USAGE,
    ),
    "completions in a regex": (
        COMPLETIONS,
        {"prompt": "Go", "structured_outputs": {"regex": "[é-ü]{6}-[a-c]{5}"}, "max_tokens": 30},
    ),
    "responses with a call": (
        RESPONSES,
        {"input": "Rain?", "tools": [{"type": "function", "name": "sky", "parameters": PLACE}], "temperature": 0},
    ),
    "responses with log-probabilities": (
        RESPONSES,
        {"input": "6+7", "include": ["message.output_text.logprobs"], "top_logprobs": 2, "temperature": 0},
    ),
    "messages": (
        MESSAGES,
        {"messages": asking("Rain?"), "tools": [{"name": "sky", "input_schema": PLACE}], "max_tokens": 200}
        | {"model": "taught", "temperature": 0},
    ),
    "grpc with a call": (
        GENERATE_PATH,
        {"messages": asking("Rain?"), "tools": [{"name": "sky", "parameters": json.dumps(PLACE)}], "temperature": 0},
    ),
    "grpc with penalties": (
        GENERATE_PATH,
        {"prompt": "Once", "n": 2, "logprobs": 1, "prompt_logprobs": 1} | WILD | PENALTIES,
    ),
}
LONG = {"prompt": "Once", "max_tokens": 400, "ignore_eos": True, "n": 8}
SMALL_BATCH = "--max-num-seqs", 3  # With this, three requests for `LONG` take thousands of steps.
STORY = ResumableRequest(COMPLETIONS, {"prompt": "Once", "max_tokens": 60, "ignore_eos": True}, "0" * 32)


@pytest.fixture(scope="module")
def pods(thinking_server, thinking_folder, tmp_path_factory):
    """The second has its own copy of the model, and differs in settings that must not change a bit."""
    copy = shutil.copytree(thinking_folder, tmp_path_factory.mktemp("copy") / "model")
    flags = *FLAGS, "--max-num-batched-tokens", 32, "--max-num-seqs", 8, "--max-queue", 24
    with Server(tmp_path_factory.mktemp("second"), copy, *flags) as second:
        yield thinking_server, second.ready()
        assert second.stats().failed == 0
        assert "Traceback" not in second.log


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


async def continue_each(request, http, server, cuts):
    limit = asyncio.Semaphore(4)

    async def finish(cut):
        async with limit:
            return await request.cuts(http, server, after=cut)

    return await asyncio.gather(*map(finish, cuts))


@pytest.mark.parametrize("name", REQUESTS)
async def test_a_stream_goes_on_identically_from_every_checkpoint(pods, http, name):
    first, second = pods
    rng = random.Random(name)
    request = ResumableRequest(*REQUESTS[name], nonce=rng.randbytes(16).hex())
    *cuts, whole = await request.cuts(http, first)
    expected = request.answer(whole.sent)
    assert cuts

    continued = await continue_each(request, http, second, cuts)
    for later_cuts in continued:
        assert request.answer(later_cuts[-1].sent) == expected

    # A continuation's own checkpoints follow the earlier ones, so the stream can move back.
    second_cuts = [rng.choice(later_cuts[:-1]) for later_cuts in continued[:3] if len(later_cuts) > 1]
    for last_cuts in await continue_each(request, http, first, second_cuts):
        assert request.answer(last_cuts[-1].sent) == expected


async def test_a_continuation_accepts_drafts_and_reports_the_first_pods_cached_tokens(pods, http):
    first, second = pods
    fields = {"prompt": "No. " * 20, "max_tokens": 60, "temperature": 0, "logit_bias": {70: 100}, "logprobs": 3}
    request = ResumableRequest(COMPLETIONS, fields | USAGE, "1" * 32)
    await request.cuts(http, first)
    cut, *_, whole = await request.cuts(http, first)
    before = second.stats()
    with second.accepting_drafts():
        *_, continued = await request.cuts(http, second, after=cut)

    answer = request.answer(continued.sent)
    assert answer == request.answer(whole.sent)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert second.stats().engine.prefix_hits == before.engine.prefix_hits
    assert second.stats().time_to_first_token == before.time_to_first_token
    assert second.metric("specfleet_requests_continued_total") > 0


async def test_an_answer_that_is_not_streamed_is_the_same_for_the_same_nonce(pods, http):
    async def answer(server, headers):
        async with http.post(server.url + COMPLETIONS, json={"prompt": "Go"} | WILD, headers=headers) as response:
            body = await response.json()
            return body["id"], body["choices"][0]["text"]

    first, second = pods
    same, other = ({NONCE_HEADER: digit * 32} for digit in "ab")
    assert await answer(first, same) == await answer(second, same)
    answers = [await answer(first, headers) for headers in (same, other, {}, {})]
    assert [len(set(values)) for values in zip(*answers, strict=True)] == [4, 4]


async def refusal(http, server, request, checkpoints, **more_headers):
    headers, body = request.headers_and_body(checkpoints)
    async with http.post(server.url + request.path, data=body, headers=headers | more_headers) as response:
        return response.status, (await response.json())["error"]["message"]


async def test_a_continuation_that_would_not_give_the_same_answer_is_refused(pods, http):
    first, second = pods
    checkpoints = (await STORY.cuts(http, first))[0].checkpoints
    async with http.get(second.url + "/health") as health:
        fingerprint = health.headers[FINGERPRINT_HEADER].encode()
    refused_before = second.metric("specfleet_requests_refused_total")

    foreign = checkpoints.replace(fingerprint, b"0" * len(fingerprint))
    other_prompt = ResumableRequest(COMPLETIONS, STORY.fields | {"prompt": "Twice"}, STORY.nonce)
    for request, data, reason in [
        (STORY, foreign, "other weights"),
        (other_prompt, checkpoints, "is not as it was"),
        (STORY, checkpoints + b"[[[0,[9999999]]]]\n", "do not fit"),
        (STORY, checkpoints + b"[[[0,[-1]]]]\n", "damaged"),
        (STORY, checkpoints + b"[[[0,[1]]]]\n" * 60, "do not fit"),
        (STORY, checkpoints + b"[[[1,[1]]]]\n", "do not fit"),
        (STORY, checkpoints + b"[[[0,[]]]]\n", "do not fit"),
        (STORY, checkpoints[:-1], "cut short"),
    ]:
        status, message = await refusal(http, second, request, data)
        assert (status, reason in message) == (409, True), message
    assert second.metric("specfleet_requests_refused_total") == refused_before

    for header in (CONTINUATION_HEADER, NONCE_HEADER):
        status, message = await refusal(http, second, STORY, checkpoints, **{header: "99999999"})
        assert (status, header in message) == (400, True)
    with pytest.raises(grpc.RpcError) as error:
        await anext(ResumableRequest(GENERATE_PATH, STORY.fields, STORY.nonce).parts(http, second, foreign))
    assert error.value.code() == grpc.StatusCode.FAILED_PRECONDITION


async def test_tokens_that_a_grammar_forbids_end_only_their_own_stream(pods, http):
    first, second = pods
    request = ResumableRequest(*REQUESTS["completions in a regex"], nonce="2" * 32)
    cut = (await request.cuts(http, first))[0]
    cut.checkpoints += b"[[[0,[70]]]]\n"
    *_, last = await request.cuts(http, second, after=cut)
    assert b"grammar_failed" in last.sent
    until(second.idle)


async def test_a_continuation_passes_a_full_queue_only_behind_a_gateway(pods, http):
    first, second = pods
    cut, *_, whole = await STORY.cuts(http, first)
    filler = {"model": "taught", "prompt": "Go", "max_tokens": 1}
    second.annotate(k=4, behind_gateway="false")
    until(lambda: second.stats().engine.k == 4)
    num_taken = second.named_requests()

    with second.engine_hung():
        queued = [asyncio.ensure_future(http.post(second.url + COMPLETIONS, json=filler)) for _ in range(24)]
        await second.has_taken(num_taken + 24)
        assert (await refusal(http, second, STORY, cut.checkpoints))[0] == 429

        second.annotate(k=3, behind_gateway="true")
        second.wait_for_log("Annotations: K=(3)")
        num_continued = second.metric("specfleet_requests_continued_total")
        continued = asyncio.create_task(STORY.cuts(http, second, after=cut))
        await asyncio.to_thread(until, lambda: second.metric("specfleet_requests_continued_total") > num_continued)

    assert STORY.answer((await continued)[-1].sent) == STORY.answer(whole.sent)
    for response in await asyncio.gather(*queued):
        response.release()


async def is_stalled(http, server):
    async with http.get(server.admin + "/stats") as stats, http.get(server.url + "/health") as health:
        assert health.status == 200
        return STALLED_HEADER in stats.headers and STALLED_HEADER in health.headers


async def test_a_stopped_engine_shows_at_once_and_keeps_its_streams(pods, http):
    first, second = pods
    *_, whole = await STORY.cuts(http, first)
    with second.engine_hung():
        stream = asyncio.create_task(STORY.cuts(http, second))
        while not await is_stalled(http, second):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    assert STORY.answer((await stream)[-1].sent)["choices"] == STORY.answer(whole.sent)["choices"]
    while await is_stalled(http, second):  # noqa: ASYNC110
        await asyncio.sleep(0.05)


async def read_until_cut(request, http, server, reader):
    sent = b""
    try:
        async for part in request.parts(http, server):
            sent += reader.feed(part)
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.UNAVAILABLE
    return sent


async def begin_long_streams(http, server):
    """Returns over HTTP and over gRPC: the request, its reader, and the task that reads it."""
    streams = []
    for path in (COMPLETIONS, GENERATE_PATH):
        request = ResumableRequest(path, LONG, "3" * 32)
        reader = CheckpointReader(request.is_grpc)
        streams.append((request, reader, asyncio.create_task(read_until_cut(request, http, server, reader))))
    await asyncio.to_thread(until, lambda: all(reader.checkpoints for _, reader, _ in streams))
    return streams


async def assert_handed_over(streams, http, other_server, reason):
    for request, reader, reading in streams:
        sent = await reading
        assert not reader.is_complete
        assert request.is_grpc or reason in reader.restart()
        *_, continued = await request.cuts(http, other_server, after=Cut(sent, bytes(reader.checkpoints)))
        *_, whole = await request.cuts(http, other_server)
        any_time = {"created": 0}  # The two began at different times.
        assert request.answer(continued.sent) | any_time == request.answer(whole.sent) | any_time


async def test_a_pod_with_short_notice_hands_its_streams_over_before_it_is_killed(
    pods, http, thinking_folder, tmp_path
):
    with Server(tmp_path, thinking_folder, *FLAGS, *SMALL_BATCH) as leaving:
        leaving.annotate(owner="uid", k=0)
        until(lambda: leaving.ready().stats().engine.k == 0)

        async def give_notice(token, seconds):
            url = f"{leaving.admin}{NOTICE_PATH}?seconds={seconds}"
            async with http.post(url, headers={"Authorization": f"Bearer {token}"}) as response:
                return response.status

        assert [await give_notice(*notice) for notice in [("other", 0), ("uid", "nan")]] == [403, 400]
        direct = await http.post(leaving.url + COMPLETIONS, json=LONG | {"stream": True})
        streams = await begin_long_streams(http, leaving)
        leaving.process.terminate()
        await asyncio.to_thread(until, lambda: all(reader.is_leaving for _, reader, _ in streams))
        with leaving.engine_hung():  # Otherwise the streams might end by themselves.
            assert await give_notice("uid", 1) == 204
            assert "stopped before the completion was finished" in await direct.text()
        await assert_handed_over(streams, http, pods[0], b"stopped before")
        assert leaving.process.wait(60) == 0


@pytest.mark.skipif(not os.environ.get("SPECFLEET_SLOW_TESTS"), reason="`make test-slow` runs it")
async def test_a_frozen_engine_fails_its_probes_and_its_requests_until_it_thaws(pods, http, thinking_folder, tmp_path):
    with Server(tmp_path, thinking_folder, *FLAGS, *SMALL_BATCH) as frozen:
        streams = await begin_long_streams(http, frozen.ready())
        with frozen.engine_hung():
            await assert_handed_over(streams, http, pods[0], b"stopped responding")
            assert [fetch(frozen.admin + path)[0] for path in ("/live", "/health")] == [503, 503]
            assert fetch(frozen.url + COMPLETIONS, STORY.fields)[0] == 503
            assert frozen.metric("specfleet_requests_failed_total") == 3
        until(lambda: fetch(frozen.admin + "/health")[0] == 200)
        assert fetch(frozen.url + COMPLETIONS, STORY.fields)[0] == 200
        until(frozen.idle)
