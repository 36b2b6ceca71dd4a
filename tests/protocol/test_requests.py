import json

import pytest

from specfleet_protocol.errors import RequestError
from specfleet_protocol.requests import MAX_MESSAGES, ChatRequest, CompletionRequest

HELLO = {"role": "user", "content": "Hello"}


def chat(**fields):
    return ChatRequest.from_json(json.dumps({"messages": [HELLO], **fields}).encode())


def completion(**fields):
    return CompletionRequest.from_json(json.dumps({"prompt": "Hello", **fields}).encode())


@pytest.mark.parametrize(
    ("parse", "fields", "param", "says"),
    [
        (chat, {"temprature": 1}, "temprature", "did you mean 'temperature'?"),
        (chat, {"prompt": "Hello"}, "prompt", "not a known field"),
        (chat, {"stream_options": {"include_usag": True}}, "stream_options.include_usag", "'include_usage'"),
        (chat, {"stream_options": True}, "stream_options", "must be an object"),
        (chat, {"n": 2}, "n", "not supported; leave it out or send 1"),
        (chat, {"frequency_penalty": 0.5}, "frequency_penalty", "not supported"),
        (chat, {"tools": [{"type": "function"}]}, "tools", "not supported"),
        (chat, {"response_format": {"type": "json_object"}}, "response_format", "not supported"),
        (completion, {"logprobs": 0}, "logprobs", "not supported"),
        (chat, {"temperature": -0.1}, "temperature", "greater than or equal to 0"),
        (chat, {"temperature": float("nan")}, "temperature", "finite"),
        (chat, {"top_p": 1.1}, "top_p", "less than or equal to 1"),
        (chat, {"max_tokens": 0}, "max_tokens", "greater than or equal to 1"),
        (chat, {"max_tokens": True}, "max_tokens", "integer"),
        (chat, {"seed": 2**63}, "seed", "less than"),
        (chat, {"stop": ["a", ""]}, "stop[1]", "at least 1 character"),
        (chat, {"messages": None}, "messages", "is required"),
        (chat, {"messages": []}, "messages", "at least 1 item"),
        (chat, {"messages": [HELLO] * (MAX_MESSAGES + 1)}, "messages", f"at most {MAX_MESSAGES}"),
        (chat, {"messages": [HELLO, {"role": "usr", "content": ""}]}, "messages[1].role", "'user'"),
        (chat, {"messages": [{"role": "user", "contnet": ""}]}, "messages[0].contnet", "'content'"),
        (
            chat,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
            "image_url",
        ),
        (completion, {"prompt": ["a", "b"]}, "prompt", "several prompts"),
        (completion, {"prompt": [1, 2.5]}, "prompt", "token ids"),
    ],
)
def test_a_bad_field_is_refused_by_name(parse, fields, param, says):
    with pytest.raises(RequestError) as refusal:
        parse(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)
    assert param in refusal.value.message
    assert says in refusal.value.message


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', rb'{"prompt": "\ud800"}', b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_refused(body):
    with pytest.raises(RequestError, match="JSON"):
        CompletionRequest.from_json(body)


def test_neutral_values_and_nulls_ask_for_nothing():
    neutral = {"n": 1, "frequency_penalty": 0.0, "logit_bias": {}, "logprobs": False, "tools": [], "top_k": -1}
    nulls = dict.fromkeys(["stop", "seed", "temperature", "stream_options", "response_format", "model"])
    assert chat(**neutral, **nulls) == chat()


def test_an_answer_can_be_sent_back_as_the_client_received_it():
    answer = {"role": "assistant", "content": "Hi", "refusal": None, "tool_calls": None, "annotations": []}
    assert chat(messages=[HELLO, answer, HELLO]).messages[1].content == "Hi"


def test_alternative_spellings_mean_the_same():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert chat(messages=[{"role": "user", "content": parts}]).messages[0].content == "a\nb"
    assert chat(stop="x") == chat(stop=["x"])
    assert chat(max_completion_tokens=3).token_limit == chat(max_tokens=3).token_limit == 3
    assert completion(prompt=["Hello"]) == completion()
    assert completion(prompt=[[1, 2]]).prompt == [1, 2]


def test_an_error_does_not_echo_a_huge_name():
    with pytest.raises(RequestError) as refusal:
        chat(**{"x" * 100_000: 1})
    assert len(refusal.value.message) < 200
