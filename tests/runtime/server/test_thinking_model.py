"""A model that thinks and calls tools in XML, through a real server and real clients, with and without speculation."""

import json

import grpc
import jsonschema
import openai
import pytest

from serving import fetch
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_protocol.v1.inference_pb2_grpc import InferenceStub
from thinking_model import LESSONS, SUM, asking


@pytest.fixture
def chat(thinking_server):
    with openai.OpenAI(base_url=f"{thinking_server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.chat.completions


def request(question, **options):
    tools = LESSONS[question][0] or openai.omit
    return {"model": "taught", "messages": asking(question), "tools": tools, "temperature": 0} | options


def summary(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return message.reasoning_content, message.content or "", calls, choice.finish_reason


CALLED = [("sky", {"zip": "10", "days": 3})]
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "sum", "schema": SUM}}}
CASES = [
    ("Rain?", {}, ("", CALLED, "tool_calls")),
    ("Rain?", {"tool_choice": "required"}, ("", CALLED, "tool_calls")),
    ("Rain?", {"tool_choice": {"type": "function", "function": {"name": "sky"}}}, ("", CALLED, "stop")),
    ("Hi", {}, ("Hello!", [], "stop")),
    ("6+7", {}, ('{"sum": 13}', [], "stop")),
    ("6+7", AS_JSON, ('{"sum": 13}', [], "stop")),
]


def test_answers_are_what_the_model_means_streamed_or_not_and_the_same_at_every_k(thinking_server, chat):
    def answers():
        choices = []
        for question, options, expected in CASES:
            asked = request(question, n=2, logprobs=True, **options)
            whole = chat.create(**asked).choices
            with chat.stream(**asked) as stream:
                streamed = stream.until_done().current_completion_snapshot.choices
            assert list(map(summary, whole + streamed)) == [(LESSONS[question][1], *expected)] * 4
            choices.append(whole[0].logprobs)
        return choices

    with thinking_server.accepting_drafts(at_least=20):
        drafted = answers()
    thinking_server.set_k(0)
    assert answers() == drafted


def test_a_thought_that_is_cut_off_leaves_no_content_and_is_in_the_openapi_document(thinking_server, chat):
    answer = chat.create(**request("6+7", max_tokens=4, **AS_JSON))
    [choice] = answer.choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("So", None, "length")
    assert answer.usage.completion_tokens_details.reasoning_tokens == 4
    document = json.loads(fetch(f"{thinking_server.url}/openapi.json")[1])
    assert "reasoning_content" in document["components"]["schemas"]["AnswerMessage"]["properties"]
    jsonschema.validate(answer.to_dict(), document | {"$ref": "#/components/schemas/ChatCompletion"})


def test_an_answer_can_be_sent_back_as_it_came(chat):
    message = chat.create(**request("Rain?")).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Dry"}
    assert chat.create(**request("Rain?", messages=[*asking("Rain?"), message, result], max_tokens=1)).choices


def test_grpc_streams_the_thought_before_the_text(thinking_server):
    _, thought, answer = LESSONS["6+7"]
    with grpc.insecure_channel(thinking_server.grpc) as channel:
        replies = list(InferenceStub(channel).Generate(pb.GenerateRequest(messages=asking("6+7"), temperature=0)))
    assert "".join(reply.reasoning_content + reply.text for reply in replies) == thought + answer
    assert "".join(reply.text for reply in replies) == answer
    assert replies[-1].usage.reasoning_tokens == len(thought) + 4  # its two markers and two line breaks
