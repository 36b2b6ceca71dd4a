"""What agents send is fitted to templates that would refuse it, or would show the model only part of it."""

import json
from typing import Literal

import pydantic
import pytest

from api_requests import conversation
from chat_families import FAMILIES
from scripted_model import with_template
from specfleet_runtime.server.inputs.plain_schemas import MAX_COPIES, plain_parameters

# As in Mistral's templates, calls and their results take no turn, and an answer must not be empty.
TAKES_TURNS = (
    "{{ tools | tojson if tools }}"
    "{% for m in messages if m.role == 'user' or m.role == 'assistant' and not m.tool_calls %}"
    "{% if not m.content or (m.role == 'user') != loop.index is odd %}{{ raise_exception('Take turns') }}{% endif %}"
    "{% endfor %}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
)
# As in gpt-oss's, it follows no reference, and takes the default of an enum for a string.
DESCRIBES_PARAMETERS = (
    "{% macro show(s) %}{% for name, p in s.properties.items() %}{{ name }}:{{ p.type or 'any' }}"
    "{{ '?' if p.nullable }}{{ '=' + p.default if p.enum }}{{ '(' + show(p) + ')' if p.properties }} {% endfor %}"
    "{% endmacro %}{% for t in tools or [] %}{{ t.function.name }}({{ show(t.function.parameters) }}){% endfor %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}"
)
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "5"}


def user(text):
    return {"role": "user", "content": text}


def test_a_history_is_made_to_take_turns_only_where_the_template_demands_it(model, tmp_path):
    messages = [user("A"), {"role": "assistant", "reasoning_content": "Hm"}, user("B"), CALL, RESULT, user("C")]

    def prompt(name, source):
        return with_template(model, tmp_path / name, source).template.render(conversation(messages=messages))

    assert prompt("strict", TAKES_TURNS) == "<user>A\nB<assistant>[TOOL_CALLS]f[ARGS]{}<tool>5<assistant>Noted.<user>C"
    lenient = prompt("lenient", TAKES_TURNS.replace("raise_exception('Take turns')", "''"))
    assert lenient == "<user>A<assistant><user>B<assistant>[TOOL_CALLS]f[ARGS]{}<tool>5<user>C"

    messages.insert(0, user("First"))
    without_tools = prompt("gemma", FAMILIES["gemma-3"].template)
    assert without_tools.startswith("user: First\nA\nB<|end|>")
    assert without_tools.endswith("user: <tool_response>\n5\n</tool_response>\nC<|end|>")


def test_a_result_is_tagged_only_where_it_would_pass_for_the_users_words(model, tmp_path):
    def prompt(name, role):
        source = "{{ tools | tojson if tools }}{% for m in messages %}<{{ " + role + " }}>{{ m.content }}{% endfor %}"
        template = with_template(model, tmp_path / name, source).template
        return template.render(conversation(messages=[user("A"), CALL, RESULT]))

    assert prompt("smollm3", "m.role | replace('tool', 'user')").endswith("<user><tool_response>\n5\n</tool_response>")
    assert prompt("marking", "m.role").endswith("<tool>5")


class Place(pydantic.BaseModel):
    city: str


class Trip(pydantic.BaseModel):
    start: Place
    end: Place | None = None
    seats: Literal[1, 2] = 1
    onward: "Trip | None" = None


@pytest.mark.parametrize(
    ("parameters", "shown"),
    [
        (
            Trip.model_json_schema(),
            "f(start:object(city:string ) end:object?(city:string ) seats:integer=1 onward:any? )",
        ),
        ({"type": "object"}, "f()"),
        ({"properties": {"note": {"type": ["string", "null"]}}}, "f(note:string? )"),
    ],
)
def test_a_template_that_follows_no_reference_still_shows_every_parameter(model, tmp_path, parameters, shown):
    template = with_template(model, tmp_path / "model", DESCRIBES_PARAMETERS).template
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    assert template.render(conversation(messages=[user("Go")], tools=tools, tool_choice="none")) == shown + "Go"


def test_a_template_that_writes_json_gets_the_clients_own_schema(model, tmp_path):
    template = with_template(model, tmp_path / "model", TAKES_TURNS).template
    tools = [{"function": {"name": "f", "parameters": Trip.model_json_schema()}}]
    assert json.dumps(Trip.model_json_schema()) in template.render(conversation(messages=[user("Go")], tools=tools))


def test_a_template_that_fails_on_a_list_of_types_gets_a_plain_schema(model, tmp_path):
    names_types = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
    names_types += "{{ 'a ' + p.type if p.type }}{% endfor %}{% endfor %}"
    template = with_template(model, tmp_path / "model", names_types + TAKES_TURNS).template
    tools = [{"function": {"name": "f", "parameters": {"properties": {"note": {"type": ["string", "null"]}}}}}]
    assert template.render(conversation(messages=[user("Go")], tools=tools)).startswith("a string[")


def test_references_that_multiply_are_written_out_only_a_few_times():
    def level(index):
        return {"properties": {name: {"$ref": f"#/$defs/{index + 1}"} for name in "abcd"}}

    schema = level(0) | {"$defs": {str(index): level(index) for index in range(1, 40)}}
    assert len(json.dumps(plain_parameters(schema))) < (MAX_COPIES + 1) * len(json.dumps(schema))
