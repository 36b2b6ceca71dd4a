import json

import pytest

from specfleet_protocol.errors import RequestError
from specfleet_protocol.limits import MAX_MESSAGES
from specfleet_protocol.openai.requests import parse_chat_request, parse_completion_request
from specfleet_protocol.validation.json_text import parse_json_body

HELLO = {"role": "user", "content": "Hello"}
SCHEMA = "response_format.json_schema.schema"
TOOL = {"type": "function", "function": {"name": "f"}}


def schema(**keywords):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": keywords}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def chat(**fields):
    return parse_chat_request(parse_json_body(json.dumps({"messages": [HELLO], **fields}).encode()))


def completion(**fields):
    return parse_completion_request(parse_json_body(json.dumps({"prompt": "Hello", **fields}).encode()))


@pytest.mark.parametrize(
    ("parse", "fields", "param", "says"),
    [
        (chat, {"temprature": 1}, "temprature", "did you mean 'temperature'?"),
        (chat, {"prompt": "Hello"}, "prompt", "send it to /v1/completions"),
        (chat, {"stream_options": {"include_usag": True}}, "stream_options.include_usag", "'include_usage'"),
        (chat, {"stream_options": True}, "stream_options", "must be an object"),
        (chat, {"best_of": 2}, "best_of", "not supported; leave it out or send 1"),
        (chat, {"guided_json": {}}, "guided_json", "not supported"),
        (chat, {"echo": True, "max_tokens": 0}, "max_tokens", "at least 1"),
        (chat, {"prompt_logprobs": -1}, "prompt_logprobs", "greater than or equal to 0"),
        (chat, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "'stream'"),
        (chat, {"logprob_token_ids": [1]}, "logprob_token_ids", "needs 'logprobs'"),
        (chat, {"truncation_side": "middle"}, "truncation_side", "'left' or 'right'"),
        (chat, {"allowed_token_ids": []}, "allowed_token_ids", "at least 1"),
        (chat, {"allowed_token_ids": [0] * (2**18 + 1)}, "allowed_token_ids", "at most 262144"),
        (chat, {"bad_words": [""]}, "bad_words[0]", "at least 1"),
        (chat, {"bad_words": ["a"] * 129}, "bad_words", "at most 128"),
        (chat, {"n": 129}, "n", "128"),
        (chat, {"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias", "at most 1024"),
        (chat, {"logit_bias": {"one": 1, "2": 1, "three": 1}}, "logit_bias", "not 'one', 'three'"),
        (chat, {"stop_token_ids": [1] * 1025}, "stop_token_ids", "at most 1024"),
        (chat, {"top_logprobs": 2}, "top_logprobs", "needs 'logprobs'"),
        (completion, {"logprobs": 21}, "logprobs", "20"),
        (chat, {"tools": [{"type": "function"}]}, "tools[0].function", "is required"),
        (chat, {"tools": [TOOL, TOOL]}, "tools", "one name"),
        (chat, {"tools": [TOOL] * 129}, "tools", "at most 128"),
        (chat, {"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name", "pattern"),
        (chat, {"tool_choice": "required"}, "tool_choice", "not in 'tools'"),
        (chat, {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice", "not in 'tools'"),
        (chat, {"tools": [TOOL], "tool_choice": "f"}, "tool_choice", "names a function"),
        (chat, {"tools": [TOOL], "tool_choice": {"type": "function"}}, "tool_choice.function", "is required"),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "needs it"),
        (chat, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "exactly one"),
        (chat, {"structured_outputs": {"grammar": ""}}, "structured_outputs.grammar", "at least 1"),
        (chat, {"structured_outputs": {"json": "{"}}, "structured_outputs.json", "not valid JSON"),
        (chat, {"structured_outputs": {"regex": "a" * 4097}}, "structured_outputs.regex", "4096"),
        (chat, schema(**nested(65)), SCHEMA, "64 deep"),
        (chat, schema(const="a" * 2**17), SCHEMA, "limit is 131072"),
        (chat, schema(properties=dict.fromkeys(range(4096), True)), SCHEMA, "4096 keys"),
        (chat, schema(anyOf=[{"$ref": f"#/{i}"} for i in range(700)]), SCHEMA, "2048 deep"),
        (chat, schema(pattern="a" * 4097), SCHEMA, "4096 characters"),
        (chat, {"messages": [{"role": "user"}]}, "messages[0].content", "is required"),
        (chat, {"temperature": -0.1}, "temperature", "greater than or equal to 0"),
        (chat, {"temperature": float("nan")}, "temperature", "finite"),
        (chat, {"top_p": 1.1}, "top_p", "less than or equal to 1"),
        (chat, {"max_tokens": 0}, "max_tokens", "at least 1"),
        (completion, {"max_tokens": 0}, "max_tokens", "'echo'"),
        (chat, {"max_tokens": 1.5}, "max_tokens", "integer"),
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
        (completion, {"prompt": ["a"] * 257}, "prompt", "at most 256"),
        (completion, {"prompt": ["a"] * 3, "n": 100}, "n", "at most 256"),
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
        parse_json_body(body)


def test_neutral_values_and_nulls_ask_for_nothing():
    neutral = {"best_of": 1, "length_penalty": 1.0, "priority": 0, "store": False, "functions": []}
    nulls = dict.fromkeys(["stop", "seed", "temperature", "stream_options", "response_format", "model", "unheard_of"])
    assert chat(**neutral, **nulls) == chat()


def test_an_answer_can_be_sent_back_as_the_client_received_it():
    answer = {"role": "assistant", "content": "Hi", "refusal": None, "tool_calls": None, "annotations": []}
    assert chat(messages=[HELLO, answer, HELLO]).conversation.messages[1].content == "Hi"


def test_alternative_spellings_mean_the_same():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert chat(messages=[{"role": "user", "content": parts}]).conversation.messages[0].content == "a\nb"
    assert chat(stop="x") == chat(stop=["x"])
    assert chat(max_completion_tokens=3).sampling.max_tokens == chat(max_tokens=3).sampling.max_tokens == 3
    assert completion(prompt=["Hello"]) == completion()
    assert completion(prompt=[[1, 2]]).prompts == completion(prompt=[1, 2]).prompts == [[1, 2]]
    assert chat(max_tokens="3", temperature="0.5", n=2.0) == chat(max_tokens=3, temperature=0.5, n=2)
    assert chat(logit_bias={"7": -1e9}).sampling.logit_bias == {7: -100}
    assert chat(structured_outputs={"json": '{"type": "null"}'}) == chat(structured_outputs={"json": {"type": "null"}})
    assert parse_json_body(b'\xef\xbb\xbf{"n": 1}') == {"n": 1}


def test_a_request_knows_what_its_client_calls_the_constraint():
    assert chat(**schema()).field_names.constraint == "response_format"
    assert chat(structured_outputs={"regex": "a"}).field_names.constraint == "structured_outputs"
    assert chat(response_format={"type": "text"}).constraint is None


def test_a_request_records_which_options_its_client_set():
    assert chat(temperature=1, top_p=None, user="u", stream=False).explicit_options == {"temperature", "stream"}


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [("none", []), ("auto", ["f", "g"]), ("required", ["f", "g"]), ({"function": {"name": "g"}}, ["g"])],
)
def test_the_tool_choice_decides_which_tools_may_be_called(tool_choice, names):
    conversation = chat(tools=[TOOL, {"function": {"name": "g"}}], tool_choice=tool_choice).conversation
    assert [tool.name for tool in conversation.callable_tools] == names
    assert len(conversation.tools) == 2


def test_a_schema_at_the_limit_of_depth_is_taken():
    assert chat(**schema(**nested(64))).constraint.json_schema == nested(64)


def test_an_error_does_not_echo_a_huge_name():
    with pytest.raises(RequestError) as refusal:
        chat(**{f"{index}" + "x" * 10_000: 1 for index in range(257)})
    assert "256 such names" in refusal.value.message
    assert len(refusal.value.message) < 200
