"""No text of /v1/responses or /v1/messages gets round the redactor, and every text of their answers is restored."""

import json
import random
from dataclasses import asdict, replace

import pytest

from agent_requests import REQUESTS, USAGE, delta
from redacting import CHAT, preprocess, redact
from specfleet_gateway.redaction import Restorer
from specfleet_protocol.endpoints import GENERATION_ENDPOINTS
from specfleet_protocol.errors import RequestError

ADDRESS = "ann@corp.io"
PLACEHOLDER = "<EMAIL_1>"
RESPONSES, MESSAGES = REQUESTS
COUNTING_PATHS = {RESPONSES: "/v1/responses/input_tokens", MESSAGES: "/v1/messages/count_tokens"}


@pytest.fixture(params=REQUESTS)
def path(request):
    return request.param


def with_one_string_changed(value, text):
    """Yields a copy of some JSON for each of its strings and keys, in which that one also holds the text."""
    if isinstance(value, str):
        yield f"{value} {text}"
    elif isinstance(value, list):
        for index, item in enumerate(value):
            for changed in with_one_string_changed(item, text):
                yield [*value[:index], changed, *value[index + 1 :]]
    elif isinstance(value, dict):
        yield value | {text: 1}
        yield value | {"unknown": text}
        for key, member in value.items():
            for changed in with_one_string_changed(member, text):
                yield value | {key: changed}


async def test_the_server_reads_a_redacted_request_as_it_would_with_placeholders_in_it(redactor, path):
    parse = GENERATION_ENDPOINTS[path].parse_request
    redacted = await redact(redactor, REQUESTS[path](ADDRESS), path)
    expected = parse(REQUESTS[path](PLACEHOLDER))
    # The options for resuming come from no body, and are made up anew for each request.
    assert asdict(replace(parse(json.loads(redacted.body)), resume=expected.resume)) == asdict(expected)
    for body in (redacted.body, (await redact(redactor, REQUESTS[path](ADDRESS), COUNTING_PATHS[path])).body):
        assert ADDRESS.encode() not in body


async def test_a_value_in_any_string_or_key_is_replaced_or_the_request_refused(redactor, path):
    num_replaced = 0
    for request in with_one_string_changed(REQUESTS[path]("x"), ADDRESS):
        try:
            body = (await redact(redactor, request, path)).body
        except RequestError as refusal:
            assert refusal.code == "cannot_redact"
        else:
            assert ADDRESS.encode() not in body
            num_replaced += 1
    assert num_replaced > 80


def split_address(part_type):
    return [{"type": part_type, "text": "Write to ann@co"}, {"type": part_type, "text": "rp.io"}]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"input": [{"role": "user", "content": split_address("input_text")}]}),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": split_address("input_text")}]}),
        (MESSAGES, {"system": split_address("text")}),
        (MESSAGES, {"messages": [{"content": [{"type": "tool_result", "content": split_address("text")}]}]}),
    ],
)
async def test_a_value_that_is_split_between_parts_is_found(redactor, path, fields):
    assert b"ann@" not in (await redact(redactor, fields, path)).body


CUT_OFF = '{"user": "x", "password": "hunter2hunter'


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": CUT_OFF}}]}]}),
        (RESPONSES, {"input": [{"type": "function_call", "arguments": CUT_OFF}]}),
        (MESSAGES, {"messages": [{"content": [{"type": "tool_use", "input": CUT_OFF}]}]}),
    ],
)
async def test_a_secret_at_the_end_of_a_call_that_was_cut_off_is_found(redactor, path, fields):
    body = (await redact(redactor, fields, path)).body
    assert json.dumps('{"user": "x", "password": "<SECRET_1>"}').encode() in body


IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_file", "file_data": "AAAA"}]}]}),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": [{"type": "input_image"}]}]}),
        (RESPONSES, {"input": [{"type": "image_generation_call", "result": "AAAA"}]}),
        (RESPONSES, {"input": [{"type": "input_image", "image_url": "data:AAAA"}]}),
        (RESPONSES, {"input": [{"type": "shell_call", "action": {"env": {"PASSWORD": "hunter2hunter"}}}]}),
        (RESPONSES, {"instructions": [{"role": "user", "content": [{"type": "input_image"}]}]}),
        (RESPONSES, {"tools": [{"type": "image_generation", "input_image_mask": {"image_url": "data:AAAA"}}]}),
        (MESSAGES, {"system": [IMAGE]}),
        (MESSAGES, {"messages": [{"content": [IMAGE | {"type": "document"}]}]}),
        (MESSAGES, {"messages": [{"content": [{"type": "tool_result", "content": [IMAGE]}]}]}),
    ],
)
async def test_media_is_refused_since_it_cannot_be_read(redactor, path, fields):
    with pytest.raises(RequestError, match="cannot read token ids or media"):
        await redact(redactor, fields, path)


async def test_a_later_turn_goes_to_the_pod_that_has_the_earlier_one(path):
    request = REQUESTS[path]("x" * 500)
    history = "input" if path == RESPONSES else "messages"

    async def prefixes(fields, key="a"):
        return (await preprocess(None, path, {"x-api-key": key}, json.dumps(fields).encode())).prefixes

    earlier = await prefixes(request | {history: request[history][:2]})
    assert set(earlier) & set(await prefixes(request))
    assert not set(earlier) & set(await prefixes(request, key="b"))


async def test_claude_codes_billing_block_does_not_send_a_request_to_another_pod():
    body = json.dumps(REQUESTS[MESSAGES]("x"))
    first = await preprocess(None, MESSAGES, {}, body.encode())
    second = await preprocess(None, MESSAGES, {}, body.replace("cch=12345", "cch=67890").encode())
    assert first.body != second.body
    assert first.prefixes == second.prefixes


def encoded(path, value, is_streamed):
    """An answer in which each text ends with a value, or with what could be the start of a placeholder."""
    endpoint = GENERATION_ENDPOINTS[path]
    encoder = endpoint.make_encoder(endpoint.parse_request(REQUESTS[path](value)), "m", bytes)
    reasoning, text, arguments = f"{value} <EM", f"{value} <", json.dumps({"to": value, value: 1})
    if not is_streamed:
        return encoder.encode_response([delta(text, reasoning, ("mail", arguments), "stop", stop_reason=value)], USAGE)
    deltas = [delta(reasoning=piece) for piece in reasoning] + [delta(text=piece) for piece in text]
    deltas += [delta(call=("mail", "")), *(delta(call=("", piece)) for piece in arguments)]
    return encoder.encode_events([*deltas, delta(finish_reason="stop", stop_reason=value)], USAGE)


def as_client_sees(stream):
    """Joins each run of deltas, and leaves out the ids and times that differ between responses."""
    seen = []
    for number, event in enumerate(stream.decode().strip().split("\n\n")):
        name, data = event.split("\n")
        body = json.loads(data.removeprefix("data: "), object_hook=without_ids)
        assert name == f"event: {body['type']}"
        assert body.pop("sequence_number", number) == number
        piece = body.get("delta")
        if isinstance(piece, dict):
            piece = next((piece[name] for name in ("text", "thinking", "partial_json") if name in piece), None)
        if piece is None:
            seen.append(body)
        elif isinstance(seen[-1], str):
            seen[-1] += piece
        else:
            seen.append(piece)
    return seen


def without_ids(members):
    return {key: value for key, value in members.items() if key not in ("id", "item_id", "created_at")}


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_is_restored_however_it_is_cut(path, seed):
    restorer = Restorer(path, {PLACEHOLDER: ADDRESS}, {"content-type": "text/event-stream"})
    stream = encoded(path, PLACEHOLDER, is_streamed=True)
    cuts = sorted(random.Random(seed).sample(range(len(stream)), 200))
    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    restored = b"".join(restorer.feed(piece, last=False) for piece in pieces) + restorer.feed(b"", last=True)
    assert as_client_sees(restored) == as_client_sees(encoded(path, ADDRESS, is_streamed=True))


def test_a_whole_response_is_restored(path):
    restorer = Restorer(path, {PLACEHOLDER: ADDRESS}, {"content-type": "application/json"})
    restored = restorer.feed(encoded(path, PLACEHOLDER, is_streamed=False), last=True)
    expected = encoded(path, ADDRESS, is_streamed=False)
    assert json.loads(restored, object_hook=without_ids) == json.loads(expected, object_hook=without_ids)
