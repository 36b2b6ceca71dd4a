"""The converters of /v1/responses and /v1/messages. What they write is checked against the official SDKs' own types."""

import json
import tracemalloc
from http import HTTPStatus

import anthropic.types
import openai.types.chat
import openai.types.responses
import pydantic
import pytest

from agent_requests import REQUESTS, USAGE, delta, messages_request, responses_request
from specfleet_protocol.conversation import ChatMessage, FunctionCall, ToolPolicy
from specfleet_protocol.endpoints import GENERATION_ENDPOINTS
from specfleet_protocol.errors import RequestError
from specfleet_protocol.history import HistoryBuilder
from specfleet_protocol.limits import MAX_MESSAGES, MAX_TOOLS
from specfleet_protocol.openai.requests import ChatRequest
from specfleet_protocol.outputs import OutputToken
from specfleet_protocol.validation.body import MAX_UNKNOWN_NAMES
from specfleet_protocol.wire import starts_with_server_error

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
SMALLEST = {CHAT: HELLO, RESPONSES: {"input": "Hi"}, MESSAGES: HELLO}
EVENT_TYPES = {RESPONSES: openai.types.responses.ResponseStreamEvent, MESSAGES: anthropic.types.RawMessageStreamEvent}


def parse(path, fields):
    return GENERATION_ENDPOINTS[path].parse_request(fields)


def encoder_for(path):
    return GENERATION_ENDPOINTS[path].make_encoder(parse(path, REQUESTS[path]("x")), "m", lambda token: b"%d" % token)


def stream(path, *deltas):
    encoder = encoder_for(path)
    encoded = b"".join(encoder.encode_events([one], USAGE if one.finish_reason else None) for one in deltas)
    events = []
    for text in encoded.decode().strip().split("\n\n"):
        name, data = text.split("\n")
        events.append(pydantic.TypeAdapter(EVENT_TYPES[path]).validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    return events


def test_the_items_of_a_turn_become_one_message():
    conversation = parse(RESPONSES, responses_request("x")).conversation
    calls = [
        FunctionCall("mail", {"to": "x"}, "a"),
        FunctionCall("crm.find", {"to": "x"}, "b"),
        FunctionCall("patch", {"input": "patch x"}, "c"),
    ]
    assert conversation.messages == [
        ChatMessage("system", "instructions x\ndeveloper x"),
        ChatMessage("user", "user x"),
        ChatMessage("assistant", "said x\nrefused x", reasoning="summary x\nthought x", tool_calls=calls),
        ChatMessage("tool", "result x", tool_call_id="a"),
        ChatMessage("tool", "x", tool_call_id="b"),
        ChatMessage("tool", "patched x", tool_call_id="c"),
    ]
    assert [tool.name for tool in conversation.tools] == ["mail", "crm.find", "patch"]
    assert conversation.reasoning_effort == "low"


def test_the_blocks_of_a_turn_become_one_message():
    request = parse(MESSAGES, messages_request("x"))
    calls = [FunctionCall("mail", {"to": "x", "x": ["x"]}, "a"), FunctionCall("mail", {}, "b")]
    assert request.conversation.messages == [
        ChatMessage("system", "system x"),
        ChatMessage("user", "user x\ntitle x\npage x"),
        ChatMessage("assistant", "said x", reasoning="thought x", tool_calls=calls),
        ChatMessage("tool", "result x", tool_call_id="a"),
        ChatMessage("tool", "Error: title x\npage x", tool_call_id="b"),
        ChatMessage("user", "more x"),
    ]
    assert (request.sampling.stop, "stop" in request.explicit_options) == (["x"], True)
    assert not request.conversation.continue_final_message


def test_a_reference_to_earlier_reasoning_is_passed_over():
    response = json.loads(encoder_for(RESPONSES).encode_response([delta(reasoning="Hm", finish_reason="stop")], USAGE))
    reference = {"type": "item_reference", "id": response["output"][0]["id"]}
    conversation = parse(RESPONSES, {"input": [*HELLO["messages"], reference]}).conversation
    assert conversation.messages == [ChatMessage("user", "Hi")]


def test_a_last_message_of_the_assistants_is_continued():
    messages = [*HELLO["messages"], {"role": "assistant", "content": "{"}]
    assert parse(MESSAGES, {"messages": messages}).conversation.continue_final_message


@pytest.mark.parametrize(
    ("path", "choice", "policy"),
    [
        (RESPONSES, "required", ToolPolicy("required")),
        (
            RESPONSES,
            {"type": "function", "namespace": "crm", "name": "find"},
            ToolPolicy("required", "crm.find", False),
        ),
        (MESSAGES, {"type": "any", "disable_parallel_tool_use": True}, ToolPolicy("required", None, False)),
        (MESSAGES, {"type": "tool", "name": "mail"}, ToolPolicy("required", "mail", False)),
        (MESSAGES, {"type": "none"}, ToolPolicy("none")),
    ],
)
def test_tool_choices(path, choice, policy):
    assert parse(path, REQUESTS[path]("x") | {"tool_choice": choice}).conversation.tool_policy == policy


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "fields", "param", "says"),
    [
        (RESPONSES, {"previous_response_id": "r"}, "previous_response_id", "set 'store' to false"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "m"}]}, "input[0]", "set 'store' to false"),
        (RESPONSES, {"input": user({"type": "input_image"})}, "input[0].content", "'input_image', and only text"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "is required"),
        (RESPONSES, {"input": [{"type": "reasoning"}]}, "input", "has no content"),
        (RESPONSES, {"tools": [{"type": "mcp"}]}, "tools[0]", "'mcp', which is not supported"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "not in 'tools'"),
        (RESPONSES, {"background": True}, "background", "not supported"),
        (RESPONSES, {"max_output_token": 5}, "max_output_token", "did you mean 'max_output_tokens'"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type", "'function' or 'custom'"),
        (RESPONSES, {"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input[0].tool_calls", "'function_call'"),
        (RESPONSES, {"max_completion_tokens": 5}, "max_completion_tokens", "use 'max_output_tokens'"),
        (MESSAGES, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls", "'tool_use'"),
        (MESSAGES, {"parallel_tool_calls": False}, "parallel_tool_calls", "disable_parallel_tool_use"),
        (CHAT, {"messages": [{"role": "assistant", "prefix": True}]}, "messages[0].prefix", "continue_final_message"),
        (CHAT, {"tools": [{"function": {"inputSchema": {}}}]}, "tools[0].function.inputSchema", "did you mean"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema", "put it inside"),
        (CHAT, {"stop_token_id": [1]}, "stop_token_id", "did you mean 'stop_token_ids'"),
        (RESPONSES, {"n": 2}, "n", "less than or equal to 1"),
        (MESSAGES, {"messages": user({"type": "image"})}, "messages[0].content[0]", "only text"),
        (MESSAGES, {"messages": user({"type": "thinking"})}, "messages[0].content", "not for this role"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]", "'bash_20250124'"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice", "not in 'tools'"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers", "not supported"),
        (CHAT, {"topP": 0.5}, "topP", "did you mean 'top_p'"),
        (CHAT, {"stpo": "x"}, "stpo", "did you mean 'stop'"),
        (CHAT, {"mirostat": 2}, "mirostat", "not supported"),
        (CHAT, {"messages": [{"role": "assistant", "contents": "x"}]}, "messages[0].contents", "did you mean"),
        (CHAT, {f"x{index}": 1 for index in range(999)}, f"x{MAX_UNKNOWN_NAMES}", "may have 256 such names"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(path, fields, param, says):
    with pytest.raises(RequestError, match=says) as refusal:
        parse(path, SMALLEST[path] | fields)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("item", "limit"),
    [
        ({"type": "function_call", "call_id": "a", "name": "f"}, MAX_TOOLS),
        ({"type": "function_call_output", "call_id": "a", "output": ""}, MAX_MESSAGES),
    ],
)
def test_items_have_the_limits_of_a_chats_messages(item, limit):
    assert parse(RESPONSES, {"input": [item] * limit})
    with pytest.raises(RequestError, match=f"more than {limit}"):
        parse(RESPONSES, {"input": [item] * (limit + 1)})


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        (CHAT, openai.types.chat.completion_create_params.CompletionCreateParamsBase),
        (RESPONSES, openai.types.responses.response_create_params.ResponseCreateParamsBase),
        (MESSAGES, anthropic.types.beta.message_create_params.MessageCreateParamsBase),
    ],
)
def test_no_parameter_of_an_official_sdk_is_taken_for_a_misspelling(path, parameters):
    for name in parameters.__annotations__:
        try:
            parse(path, {name: "x"} | SMALLEST[path])
        except RequestError as refusal:
            assert "did you mean" not in refusal.message


@pytest.mark.parametrize("path", SMALLEST)
def test_the_fields_of_proxies_and_chat_interfaces_are_ignored(path):
    names = "models provider usage mode team reasoning_format tool_ids model_id message_id thread_id conversation_id"
    extra = dict.fromkeys(names.split(), "x") | {"stream_options": {"include_obfuscation": False}}
    assert parse(path, SMALLEST[path] | extra).conversation == parse(path, SMALLEST[path]).conversation


@pytest.mark.parametrize("path", REQUESTS)
def test_no_option_of_a_chat_is_silently_ignored_by_another_api(path):
    for name in ChatRequest.model_fields.keys() - {"stream_options"}:
        with pytest.raises(RequestError) as refusal:
            parse(path, SMALLEST[path] | {name: [[]]})
        assert refusal.value.param.startswith(name)
    assert parse(path, SMALLEST[path] | {"logprobs": False, "documents": [], "skip_special_tokens": True})


@pytest.mark.parametrize("path", SMALLEST)
def test_every_api_takes_a_priority(path):
    assert parse(path, SMALLEST[path] | {"priority": -3}).priority == -3


@pytest.mark.parametrize(
    ("reasoning", "effort"),
    [
        ({}, None),
        ({"effort": "high", "exclude": False}, "high"),
        ({"enabled": True}, "medium"),
        ({"enabled": False}, "none"),
    ],
)
def test_a_chat_takes_reasoning_as_openrouters_clients_send_it(reasoning, effort):
    assert parse(CHAT, HELLO | {"reasoning": reasoning}).conversation.reasoning_effort == effort


def test_tools_may_be_listed_in_the_input_and_the_latest_of_a_name_wins():
    def tools(description, *names):
        return [{"type": "function", "name": name, "description": description} for name in names]

    item = {"type": "additional_tools", "role": "developer", "tools": tools("new", "b", "c")}
    request = parse(RESPONSES, {"input": [item, *HELLO["messages"]], "tools": tools("old", "a", "b")})
    offered = {tool.name: tool.description for tool in request.conversation.tools}
    assert offered == {"a": "old", "b": "new", "c": "new"}
    assert set(request.tools) == set(offered)
    assert request.conversation.messages == [ChatMessage("user", "Hi")]


def test_a_history_may_hold_a_fallbacks_search_and_the_result_of_a_search_for_tools():
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "x"}}
    assert len(parse(RESPONSES, {"input": [*HELLO["messages"], search]}).conversation.messages) == 1
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "mail"}]}
    assert parse(MESSAGES, {"messages": user(result)}).conversation.messages[0].content == "mail"


def test_a_long_text_is_not_copied_for_each_piece_that_joins_it():
    long_text = "x" * 2**20
    history = HistoryBuilder("messages")
    history.add_text("user", long_text)
    tracemalloc.start()
    for _ in range(100):
        history.add_text("user", "y")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < len(long_text) / 2
    assert history.to_messages() == [ChatMessage("user", long_text + "\ny" * 100)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [('{"to": "An', {"to": "An"}), ('{"a": 1, "b', {"a": 1}), ("", {}), ("ls -l", {"arguments": "ls -l"})],
)
def test_a_call_that_was_cut_off_can_be_sent_back(written, meant):
    call = {"id": "c", "index": 0, "function": {"name": "f", "arguments": written}}
    message = {"role": "assistant", "tool_calls": [call], "id": 7, "cache_control": {}, "annotations": [{}]}
    [parsed] = parse(CHAT, {"messages": [message], "store": True, "service_tier": "flex"}).conversation.messages
    assert parsed.tool_calls == [FunctionCall("f", meant, "c")]


CUT_OFF = [
    delta(reasoning="Hm"),
    delta(text="\n"),
    delta(call=("mail", '{"to": ')),
    delta(call=("", '"An'), finish_reason="length"),
]


def test_a_response_that_was_cut_off_says_so_and_can_be_sent_back():
    response = stream(RESPONSES, *CUT_OFF)[-1].response
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in response.output] == [
        ("reasoning", "completed"),
        ("function_call", "incomplete"),
    ]
    [message] = parse(RESPONSES, {"input": [item.model_dump() for item in response.output]}).conversation.messages
    assert message == ChatMessage(
        "assistant", reasoning="Hm", tool_calls=[FunctionCall("mail", {"to": "An"}, "call_1")]
    )


def test_a_message_that_was_cut_off_says_so():
    assert stream(MESSAGES, *CUT_OFF)[-2].delta.stop_reason == "max_tokens"
    whole = delta(text=" Hi", call=("mail", '{"to": "An'), finish_reason="length")
    message = anthropic.types.Message.model_validate_json(encoder_for(MESSAGES).encode_response([whole], USAGE))
    assert (message.content[0].text, message.content[1].input) == (" Hi", {"to": "An"})
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (6, 64)


def test_a_message_names_its_stop_sequence_and_keeps_blank_text():
    events = stream(MESSAGES, delta(text=" "), delta(finish_reason="stop", stop_reason="x"))
    assert (events[2].delta.text, events[-2].delta.stop_reason, events[-2].delta.stop_sequence) == (
        " ",
        "stop_sequence",
        "x",
    )


def test_calls_are_reported_as_the_kind_of_tool_that_the_client_listed():
    calls = [delta(call=("crm.find", "{}")), delta(call=("patch", '{"input": "a\\nb"}'), finish_reason="tool_calls")]
    events = stream(RESPONSES, *calls)
    found, patch = events[-1].response.output
    assert (found.type, found.namespace, found.name) == ("function_call", "crm", "find")
    assert (patch.type, patch.input) == ("custom_tool_call", "a\nb")
    assert [event.delta for event in events if event.type.endswith(".delta")] == ["{}", "a\nb"]
    assert [event.item for event in events if event.type == "response.output_item.done"] == [found, patch]


def test_only_the_tokens_of_text_have_log_probabilities():
    def tokens(*places):
        return [OutputToken(token, offset, -1.0, ()) for token, offset in places]

    events = stream(
        RESPONSES,
        delta(reasoning="Hm", tokens=tokens((1, 0), (2, 0))),
        delta(text="ab", tokens=tokens((3, 0), (4, 1), (5, 2))),
        delta(text="c", call=("mail", "{}"), tokens=tokens((6, 3), (7, 5)), finish_reason="tool_calls"),
    )
    streamed = [[one.token for one in event.logprobs] for event in events if event.type == "response.output_text.delta"]
    assert streamed == [["3", "4"], ["5"]]
    assert [one.token for one in events[-1].response.output[1].content[0].logprobs] == ["3", "4", "5"]


@pytest.mark.parametrize("path", REQUESTS)
def test_a_gateway_can_tell_a_stream_that_starts_with_the_servers_failure(path):
    def first_event(status):
        return encoder_for(path).encode_error_events(RequestError("No.", status))

    assert starts_with_server_error(first_event(HTTPStatus.INTERNAL_SERVER_ERROR))
    assert starts_with_server_error(first_event(HTTPStatus.SERVICE_UNAVAILABLE))
    assert not starts_with_server_error(first_event(HTTPStatus.BAD_REQUEST))
    imitation = json.dumps({"error": {"type": "server_error"}})
    assert not starts_with_server_error(encoder_for(path).encode_events([delta(text=imitation)], None))
