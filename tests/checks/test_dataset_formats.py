"""ShareGPT, OpenAI batch and fine-tuning files give the same requests as our own format."""

import json

import pytest
from pydantic_core import to_jsonable_python

from specfleet_checks import workload
from specfleet_checks.files import BadPrompts
from specfleet_checks.golden import cases
from specfleet_checks.workload import Prompt
from specfleet_protocol.openai.requests import parse_chat_request
from specfleet_protocol.openai_responses.requests import parse_responses_request

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Is it warm in Oslo?"}
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]

SHAREGPT = {
    "id": "a",
    "system": SYSTEM["content"],
    "tools": json.dumps([FUNCTION]),
    "conversations": [{"from": "human", "value": QUESTION["content"]}, {"from": "gpt", "value": "No."}],
}
BATCH = {
    "custom_id": "a",
    "method": "POST",
    "url": "/v1/chat/completions",
    "body": {"model": "theirs", "messages": [SYSTEM, QUESTION], "tools": TOOLS},
}
FINE_TUNING = {
    "id": "a",
    "messages": [SYSTEM, QUESTION | {"weight": 0}, {"role": "assistant", "content": "No.", "weight": 1}],
    "tools": TOOLS,
}
RESPONSES_BATCH = {
    "custom_id": "a",
    "url": "/v1/responses",
    "body": {
        "instructions": SYSTEM["content"],
        "input": [{"role": "user", "content": [{"type": "input_text", "text": QUESTION["content"]}]}],
        "tools": [{"type": "function", **FUNCTION}],
    },
}
AZURE_BATCH = BATCH | {"url": "/chat/completions", "body": BATCH["body"] | {"n": 1, "stop": None}}
OLD_FINE_TUNING = FINE_TUNING | {"tools": None, "functions": [FUNCTION]}
PREFERENCES = {
    "id": "a",
    "input": {"messages": [SYSTEM, QUESTION], "tools": TOOLS},
    "preferred_output": [{"role": "assistant", "content": "No."}],
    "non_preferred_output": [{"role": "assistant", "content": "Yes."}],
}
OURS = {"id": "a", "system": SYSTEM["content"], "prompt": QUESTION["content"], "options": {"tools": TOOLS}}


def saved(folder, *records):
    path = folder / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize(
    "record", [SHAREGPT, BATCH, RESPONSES_BATCH, AZURE_BATCH, FINE_TUNING, OLD_FINE_TUNING, PREFERENCES, OURS]
)
def test_every_format_gives_the_same_request(tmp_path, record):
    path = saved(tmp_path, record)
    assert workload.read(path, pytest.fail) == [Prompt("uncategorised", [SYSTEM, QUESTION], {"tools": TOOLS})]

    (case,) = cases.read(path, pytest.fail)
    assert (case.id, case.content, case.options) == ("a", [SYSTEM, QUESTION], {"tools": TOOLS})


def test_a_sharegpt_observation_answers_the_call_before_it(tmp_path):
    turns = [
        {"from": "human", "value": QUESTION["content"]},
        {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
        {"from": "observation", "value": "-3"},
    ]
    (prompt,) = workload.read(saved(tmp_path, {"conversations": turns}))
    _, assistant, result = prompt.content
    (call,) = assistant["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert result == {"role": "tool", "tool_call_id": call["id"], "content": "-3"}


def test_whatever_a_benchmark_does_not_send_is_named(tmp_path):
    with_sampling = BATCH | {"body": BATCH["body"] | {"max_tokens": 9, "temperature": 1}}
    warnings = []
    prompts = workload.read(saved(tmp_path, {"conversations": []}, with_sampling), warnings.append)
    assert [prompt.options for prompt in prompts] == [{"tools": TOOLS}]
    assert "no user's turn: 1." in warnings[0]
    assert "not used: max_tokens, temperature" in warnings[1]


def test_parallel_calls_each_get_their_result(tmp_path):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
    turns = [
        {"from": "Human", "value": "Where is it warmer?"},
        {"from": "function_call", "value": json.dumps(calls)},
        {"from": "observation", "value": '[{"degrees": -3}, "mild"]'},
    ]
    (prompt,) = workload.read(saved(tmp_path, {"conversations": turns}))
    _, assistant, *results = prompt.content
    assert [result["content"] for result in results] == ['{"degrees": -3}', "mild"]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in assistant["tool_calls"]]


def test_a_result_does_not_go_to_an_earlier_call_that_had_none(tmp_path):
    turns = [
        {"from": "human", "value": "What time is it?"},
        {"from": "function_call", "value": '{"name": "clock", "arguments": {}}'},
        {"from": "human", "value": "Never mind. Is it cold?"},
        {"from": "function_call", "value": '{"name": "weather", "arguments": {}}'},
        {"from": "observation", "value": "-3"},
    ]
    (prompt,) = workload.read(saved(tmp_path, {"conversations": turns}))
    *_, assistant, result = prompt.content
    assert result["tool_call_id"] == assistant["tool_calls"][0]["id"]


def test_an_old_function_call_and_its_result_become_a_tools(tmp_path):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [QUESTION, {"role": "assistant", "function_call": call}, {"role": "function", "content": "-3"}]
    (prompt,) = workload.read(saved(tmp_path, {"messages": messages}))
    _, assistant, result = parse_chat_request({"messages": prompt.content}).conversation.messages
    assert assistant.tool_calls[0].arguments == {"city": "Oslo"}
    assert (result.role, result.tool_call_id) == ("tool", assistant.tool_calls[0].call_id)


def test_a_responses_line_becomes_the_chat_that_the_server_would_make_of_it(tmp_path):
    body = {
        "instructions": "Be brief.",
        "input": [
            QUESTION,
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "I must look."}]},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city": "Oslo"}'},
            {"type": "function_call_output", "call_id": "c1", "output": "-3"},
        ],
        "tools": [{"type": "function", "strict": True, "description": "Looks.", **FUNCTION}, {"type": "web_search"}],
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}, "strict": True}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 9,
        "temperature": 0.5,
        "store": False,
    }
    warnings = []
    (case,) = cases.read(saved(tmp_path, RESPONSES_BATCH | {"body": body}), warnings.append)
    chat = parse_chat_request({"messages": case.content, **case.options})
    original = parse_responses_request(body)
    assert to_jsonable_python(chat.conversation) == to_jsonable_python(original.conversation)
    assert (chat.constraint, chat.sampling) == (original.constraint, original.sampling)
    assert warnings[0].endswith("not used: body.store, body.tools.web_search.")


@pytest.mark.parametrize("read", [workload.read, cases.read])
def test_a_closing_message_that_belongs_to_the_request_is_kept(tmp_path, read):
    messages = [QUESTION, {"role": "assistant", "content": "In short,"}]
    continued = {"messages": messages, "options": {"continue_final_message": True}}
    prompts = read(saved(tmp_path, BATCH | {"body": {"messages": messages}}, continued), pytest.fail)
    assert [prompt.content for prompt in prompts] == [messages, messages]
    assert prompts[1].options == continued["options"]


@pytest.mark.parametrize("read", [workload.read, cases.read])
def test_every_command_names_what_it_leaves_out(tmp_path, read):
    records = [
        {"conversations": [{"from": "gpt", "value": "Hello"}]},
        {"turns": ["One", "Two"]},
        {"messages": [QUESTION], "prompt": "Hello", "images": ["cat.png"]},
    ]
    warnings = []
    assert len(read(saved(tmp_path, *records), warnings.append)) == 2
    assert [warning.rpartition(": ")[2] for warning in warnings] == ["1.", "1.", "images, prompt."]


def test_a_batch_of_completions_is_not_taken_for_chats(tmp_path):
    path = saved(tmp_path, BATCH | {"url": "/v1/completions", "body": {"prompt": "Once"}})
    assert workload.read(path) == [Prompt("uncategorised", "Once", is_completion=True)]
    assert cases.read(path)[0].is_completion


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (BATCH | {"url": "/v1/embeddings"}, '"url" must be /v1/chat/completions or'),
        (BATCH | {"body": {}}, '"body" must be an object with "messages"'),
        ({"conversations": [{"from": "narrator", "value": "Once"}]}, "turn 1 of"),
        ({"conversations": [{"from": "observation", "value": "-3"}]}, "after a function_call"),
        (BATCH | {"url": "/v1/completions", "body": {"prompt": ["a", "b"]}}, "not several or token ids"),
        (RESPONSES_BATCH | {"body": {"input": "a", "previous_response_id": "r"}}, "previous_response_id"),
        (SHAREGPT | {"tools": "weather"}, '"tools" is not JSON'),
    ],
)
@pytest.mark.parametrize("read", [workload.read, cases.read])
def test_a_bad_record_is_refused_with_its_line(tmp_path, read, record, message):
    with pytest.raises(BadPrompts, match=f"line 2: .*{message}"):
        read(saved(tmp_path, {"prompt": "Hello"}, record))


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    path = saved(tmp_path, OURS)
    with path.open("ab") as file:
        file.truncate(workload.MAX_FILE_BYTES + 1)
    with pytest.raises(BadPrompts, match="larger than 1,024 MiB"):
        workload.read(path)
