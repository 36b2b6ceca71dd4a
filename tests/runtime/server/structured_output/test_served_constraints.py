"""Schemas, patterns and tools through the server. The model is random, so whatever is valid is the grammar's doing."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from scripted_model import ScriptedModel
from tiny_model import END_ID

QUOTE, BRACE, NEWLINE, SPACE = 1, 92, 198, 220  # the tokens '"', "}", "\n" and " "


class Lamp(pydantic.BaseModel):
    colour: Literal["red", "green"]
    lit: bool


class Door(pydantic.BaseModel):
    open: bool


TOOLS = [openai.pydantic_function_tool(Lamp), openai.pydantic_function_tool(Door)]


def request(content="Go", **options):
    return {"model": "tiny", "messages": [{"role": "user", "content": content}], "seed": 1, "max_tokens": 900} | options


def ask(client, **options):
    return client.chat.completions.create(**request(**options)).choices[0]


def of_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


def test_sixteen_schemas_at_once_are_met_despite_look_alikes_in_the_prompt(client, server):
    def answer(index):
        row = {
            "type": "object",
            "properties": {f"measured_value_{index}": {"type": "integer", "minimum": index, "maximum": index + 3}},
            "required": [f"measured_value_{index}"],
        }
        schema = {"type": "array", "items": row, "minItems": 3, "maxItems": 3}
        look_alike = f'[{{"measured_value_{index}":"many"}},{{"measured_value_{index}":-5,}},' * 3
        choice = ask(client, content=look_alike, response_format=of_schema(schema), seed=index)
        jsonschema.validate(json.loads(choice.message.content), schema)
        return choice.message.content, choice.finish_reason

    with ThreadPoolExecutor(16) as pool:
        with server.accepting_drafts(at_least=16):
            drafted = list(pool.map(answer, range(16)))
        server.set_k(0)
        assert list(pool.map(answer, range(16))) == drafted
    assert {finish for _, finish in drafted} == {"stop"}


def test_a_model_that_craves_white_space_still_finishes(client):
    answer = client.chat.completions.parse(**request(response_format=Lamp, logit_bias={SPACE: 90, NEWLINE: 100}))
    assert isinstance(answer.choices[0].message.parsed, Lamp)
    assert answer.choices[0].message.content.count("\n") > 2


def test_json_mode_gives_an_object(client):
    choice = ask(client, response_format={"type": "json_object"}, logit_bias={QUOTE: 4, BRACE: 3}, seed=2)
    assert isinstance(json.loads(choice.message.content), dict)


def test_a_regex_and_a_choice_are_met(client):
    pattern, choices = r"[A-C]{2}-\d{3}/é", ["oui 🍒", 'say "no"', "a\nb"]
    for seed in range(3):
        assert re.fullmatch(
            pattern, ask(client, seed=seed, extra_body={"structured_outputs": {"regex": pattern}}).message.content
        )
        assert ask(client, seed=seed, extra_body={"structured_outputs": {"choice": choices}}).message.content in choices


@pytest.mark.parametrize(
    ("options", "param", "says"),
    [
        ({"response_format": of_schema({"type": "array", "uniqueItems": True})}, "response_format", "uniqueItems"),
        ({"response_format": of_schema({"type": "text"})}, "response_format", "text"),
        ({"response_format": of_schema({"minimum": 10**400})}, "response_format", "'minimum' at '#'"),
        ({"response_format": of_schema({"$ref": "#"})}, "response_format", "leads back to itself"),
        ({"response_format": of_schema({"properties": 3, "required": 4})}, "response_format", "cannot be enforced"),
        ({"extra_body": {"structured_outputs": {"regex": "(?=a)"}}}, "structured_outputs", "look-around"),
        ({"tools": TOOLS, "extra_body": {"ignore_eos": True}}, "ignore_eos", "'tools'"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"min_tokens": 3}}, "min_tokens", "combined"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_by_name(client, options, param, says):
    with pytest.raises(openai.BadRequestError, match=says) as refusal:
        ask(client, **options)
    assert refusal.value.param == param
    assert "start:" not in refusal.value.message


def test_a_regex_may_dictate_128_kib(client):
    def matching(regex):
        return ask(client, max_tokens=2, extra_body={"structured_outputs": {"regex": regex}})

    assert matching(f"a{{{2**17}}}").message.content == "aa"
    with pytest.raises(openai.BadRequestError, match="dictates"):
        matching(f"a{{{2**17 + 1}}}")
    assert matching("[bc]a{400000000}").message.content in ("ba", "ca")


@pytest.mark.parametrize("size", [600, 1300])
def test_many_completions_follow_a_schema_of_many_optional_properties(client, size):
    properties = {f"p{index}": {"enum": [index]} for index in range(size)}
    schema = {"type": "object", "properties": properties, "minProperties": 2, "maxProperties": 2}
    choices = client.chat.completions.create(**request(response_format=of_schema(schema), n=32)).choices
    answers = [json.loads(choice.message.content) for choice in choices]
    assert len({name for answer in answers for name in answer}) > 32
    assert all(name == f"p{value}" for answer in answers for name, value in answer.items())


def test_a_format_that_does_not_say_strict_loses_only_a_look_ahead_pattern(client):
    price = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?[0-9]*\.?[0-9]*$", "maxLength": 4}
    schema = {"type": "object", "properties": {"price": price}, "required": ["price"]}
    lenient = {"name": "p", "schema": schema}
    choice = ask(client, response_format={"type": "json_schema", "json_schema": lenient})
    assert len(json.loads(choice.message.content)["price"]) <= 4
    with pytest.raises(openai.BadRequestError, match="'pattern' at '#/properties/price' has a look-around"):
        ask(client, response_format=of_schema(schema))


async def test_optional_arguments_that_come_out_of_the_schemas_order_are_kept(model):
    properties = {"path": {"type": "string"}, "offset": {"type": "integer"}, "limit": {"type": "integer"}}
    tools = [{"function": {"name": "read", "parameters": {"properties": properties, "required": ["path"]}}}]
    arguments = '{"path": "a.txt", "limit": 5, "offset": 90}'
    call = f'<tool_call>[{{"name": "read", "arguments": {arguments}}}]</tool_call>'
    assert (await ScriptedModel(model).emit(call, tools=tools)).calls == [("read", arguments)]


def test_the_longest_chain_of_references_within_the_limits_crashes_neither_process(client):
    def link(index):
        schema = {"$ref": f"#/d/{index + 1}"}
        for _ in range(18):
            schema = {"items": schema}
        return schema

    schema = {"$ref": "#/d/0", "type": "array", "d": {str(index): link(index) for index in range(97)} | {"97": {}}}
    assert ask(client, response_format=of_schema(schema), max_tokens=1).message.content == "["


def test_only_a_strict_function_needs_a_schema_that_can_be_enforced(client):
    def call(strict, **property):
        parameters = {"type": "object", "properties": {"x": property}, "required": ["x"]}
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]
        choice = ask(client, tools=tools, tool_choice="required", parallel_tool_calls=False, logit_bias={BRACE: 100})
        return json.loads(choice.message.tool_calls[0].function.arguments)

    assert call(False, type="array", maxItems=0, uniqueItems=True) == {"x": []}
    assert len(call(False, type="string", pattern="(?=a)", minLength=2, maxLength=2)["x"]) == 2
    with pytest.raises(openai.BadRequestError, match=r"parameters of 'f' cannot be enforced.*uniqueItems"):
        call(True, type="array", uniqueItems=True)


def test_a_named_function_is_called_once(client):
    choice = ask(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "Door"}})
    [call] = choice.message.tool_calls
    assert (call.type, call.function.name, choice.message.content, choice.finish_reason) == (
        "function",
        "Door",
        None,
        "stop",
    )
    Door.model_validate_json(call.function.arguments)


def test_required_calls_come_in_parallel_streamed_or_not_and_can_be_answered(client, server):
    def summary(choice):
        return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]

    options = request(tools=TOOLS, tool_choice="required", n=6)
    with server.accepting_drafts():
        whole = client.chat.completions.parse(**options).choices
    server.set_k(0)
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices
    assert list(map(summary, streamed)) == list(map(summary, whole))
    assert {choice.finish_reason for choice in whole + streamed} == {"tool_calls"}
    message = max((choice.message for choice in streamed), key=lambda message: len(message.tool_calls))
    assert len({call.id for call in message.tool_calls}) == len(message.tool_calls) > 1
    assert all(isinstance(call.function.parsed_arguments, Lamp | Door) for call in message.tool_calls)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls]
    assert ask(client, messages=[*options["messages"], message, *results], tools=TOOLS, max_tokens=1).finish_reason


def test_calls_are_single_when_asked_and_absent_when_not_wanted(client):
    single = ask(client, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, logit_bias={END_ID: -100})
    assert len(single.message.tool_calls) == 1
    for tool_choice in ("none", "auto"):
        choice = ask(client, tools=TOOLS, tool_choice=tool_choice, max_tokens=20, logit_bias={64: 100})
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("a" * 20, None, "length")
