"""Each family's own format of reasoning and tool calls, from its template through the grammar to the client."""

import json
import random
from functools import partial

import jsonschema
import pytest

from api_requests import conversation
from chat_families import FAMILIES, GPT_OSS, OSLO
from scripted_model import TOKEN_BREAK, ParsedCompletion, ScriptedModel, with_template
from specfleet_protocol.conversation import FunctionCall
from specfleet_protocol.errors import RequestError
from specfleet_runtime.loading.hub import fetch

STOP = {"type": "object", "properties": {"at": {"type": "string", "maxLength": 3}}, "required": ["at"]}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 40},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["C", "", None]},
        "stops": {"type": "array", "items": STOP, "maxItems": 2},
    },
    "required": ["city"],
}
TOOLS = [
    {"function": {"name": "weather", "parameters": WEATHER, "strict": True}},
    {"function": {"name": "weather_now"}},
]
TWO_CALLS = [("weather", OSLO), ("weather_now", "{}")]
JSON_FORMAT = {"type": "json_schema", "json_schema": {"schema": STOP}}


def history(content=None):
    calls = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(TWO_CALLS)
    ]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": content, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "Dark"},
        {"role": "tool", "tool_call_id": "call_0", "content": "Sleet"},
        {"role": "user", "content": "Thanks"},
    ]


@pytest.fixture(scope="module")
def load(model, tmp_path_factory):
    loaded = {}

    def load(family):
        if family not in loaded:
            folder = tmp_path_factory.mktemp("family") / "model"
            loaded[family] = with_template(model, folder, family.template, family.special, family.added)
        return loaded[family]

    return load


@pytest.fixture(params=FAMILIES.values(), ids=FAMILIES)
def family(request):
    return request.param


async def call_with(scripted, family, arguments, tools=TOOLS):
    written = scripted.template.tool_format.render_calls([FunctionCall("weather", arguments)])
    read = await scripted.emit(family.thought + written, tools=tools)
    return read and json.loads(read.calls[0][1])


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
async def test_reasoning_and_calls_in_the_familys_own_form_are_allowed_and_read(load, family, tool_choice):
    read = await load(family).emit(family.thought + family.two_calls, tools=TOOLS, tool_choice=tool_choice)
    assert read == ParsedCompletion("Hm" if family.thought else "", "", TWO_CALLS)
    assert read.finish_reason == "tool_calls"

    for wrong in (family.two_calls.replace("city", "town"), family.two_calls.replace("_now", "_then")):
        assert await load(family).emit(family.thought + wrong, tools=TOOLS, tool_choice="required") is None
    one_call = {"tools": TOOLS, "parallel_tool_calls": False}
    assert await load(family).emit(family.thought + family.two_calls, **one_call) is None


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}])
async def test_an_answer_follows_the_reasoning(load, family, options):
    read = await load(family).emit(family.thought + "Sleet < é", **options)
    assert read == ParsedCompletion("Hm" if family.thought else "", "Sleet < é")


async def test_arguments_of_every_type_arrive_as_json_and_meet_the_schema(load, family):
    arguments = {"stops": [{"at": "}"}, {"at": ""}], "city": ' "a",\n{b:\\} <| é ', "unit": None, "days": 9}
    assert await call_with(load(family), family, arguments) == arguments
    assert await call_with(load(family), family, {"city": "", "unit": ""}) == {"city": "", "unit": ""}
    for wrong in ({"days": 10}, {"unit": "K"}, {"stops": [{}]}, {"stops": [{"at": "long"}]}, {"other": 1}):
        assert await call_with(load(family), family, {"city": "Oslo"} | wrong) is None


async def test_a_function_may_have_unlisted_parameters_and_very_many(load, family):
    properties = {f"p{index}": {"type": "integer"} for index in range(70)}
    parameters = {"properties": properties, "additionalProperties": {"type": "boolean"}}
    tools = [{"function": {"name": "weather", "parameters": parameters}}]
    arguments = {"p69": 1, "p700": True, "p0": 2}
    assert await call_with(load(family), family, arguments, tools) == arguments
    assert await call_with(load(family), family, {"p69": True}, tools) is None


async def test_whatever_the_grammar_allows_is_read_as_valid_calls(load, family):
    favoured = [*family.special, *family.added, "</think>", '"', "}", "<", "\n", "</parameter>\n"]
    for seed in range(4):
        read = await load(family).emit_random(random.Random(seed), favoured, tools=TOOLS, tool_choice="required")
        assert read.calls
        for name, arguments in read.calls:
            jsonschema.validate(json.loads(arguments), WEATHER if name == "weather" else {"const": {}})


@pytest.mark.parametrize("content", [None, "Let me look."])
def test_the_prompt_shows_the_tools_and_all_the_history_in_the_familys_form(load, family, content):
    prompt = load(family).template.render(conversation(messages=history(content), tools=TOOLS))
    for part in ("maxLength", "Be brief.", "Be kind.", family.two_calls, content or "", "Dark", "Sleet", "Thanks"):
        assert part in prompt


def test_kimi_is_shown_which_call_each_result_answers(load):
    prompt = load(FAMILIES["kimi"]).template.render(conversation(messages=history() + history()[2:], tools=TOOLS))
    assert "toolfunctions.weather_now:1: Dark<|end|>toolfunctions.weather:0: Sleet" in prompt
    assert "toolfunctions.weather_now:3: Dark<|end|>toolfunctions.weather:2: Sleet" in prompt


async def test_the_line_break_after_glms_empty_reasoning_is_no_part_of_the_answer(load):
    glm = FAMILIES["glm-4.5"]
    emit = partial(load(glm).emit, reasoning_effort="none")
    for gap in ("\n", ""):
        assert await emit(f"{gap}Sleet") == ParsedCompletion("", "Sleet")
        assert await emit(f"{gap}Sleet", tools=TOOLS) == ParsedCompletion("", "Sleet")
        assert await emit(gap + '{"at": "x"}', response_format=JSON_FORMAT) == ParsedCompletion("", '{"at": "x"}')
        read = await emit(gap + glm.two_calls, tools=TOOLS, tool_choice="required")
        assert read == ParsedCompletion("", "", TWO_CALLS)
    assert await emit("\n yes", structured_outputs={"choice": [" yes"]}) == ParsedCompletion("", " yes")
    assert await emit("<think>Hm</think>{}", response_format={"type": "json_object"}) is None


async def test_a_string_of_gemmas_cannot_spell_out_its_own_closing_quote(load):
    gemma = FAMILIES["gemma-4"]
    assert await call_with(load(gemma), gemma, {"city": f'a<|{TOKEN_BREAK}"|>,days:77'}) is None


@pytest.mark.parametrize(
    ("properties", "says"), [({"a:b": {}}, "key named 'a:b'"), ({"a": {"type": "string", "format": "date"}}, "format")]
)
async def test_what_gemmas_syntax_cannot_express_is_refused(load, properties, says):
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}, "strict": True}}]
    with pytest.raises(RequestError, match=says):
        await load(FAMILIES["gemma-4"]).begin(tools=tools)


NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm{NEXT}"
FINAL = "<|channel|>final<|message|>"
HARMONY_HEADERS = [
    "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
    "<|channel|>analysis to=functions.weather code<|message|>",
    " to=functions.weather<|channel|>commentary json<|message|>",
]


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"skip_special_tokens": False}])
async def test_gpt_oss_channels_become_reasoning_and_content(load, options):
    emit = load(GPT_OSS).emit
    assert await emit(f"{THOUGHT}{FINAL} Sleet é", **options) == ParsedCompletion("Hm", " Sleet é")
    assert await emit(f"{FINAL}Sleet", **options) == ParsedCompletion("", "Sleet")
    preamble = f"<|channel|>commentary<|message|>Well.{NEXT}"
    assert await emit(f"{THOUGHT}{preamble}{THOUGHT}{FINAL}Yes", **options) == ParsedCompletion("Hm\nHm", "Well.\nYes")
    assert await emit(f"{THOUGHT}<|channel|>fin", cut_off=True, **options) == ParsedCompletion("Hm", "")


@pytest.mark.parametrize("header", HARMONY_HEADERS)
async def test_gpt_oss_calls_a_function_under_any_of_its_headers(load, header):
    emit = load(GPT_OSS).emit
    for tool_choice in ("auto", "required"):
        read = await emit(THOUGHT + header + OSLO, tools=TOOLS, tool_choice=tool_choice)
        assert (read, read.finish_reason) == (ParsedCompletion("Hm", "", TWO_CALLS[:1]), "tool_calls")
    assert await emit(THOUGHT + header + "{}", tools=TOOLS) is None
    assert await emit(THOUGHT + header + OSLO) == ParsedCompletion(f"Hm\n{OSLO}", ""), "there is nothing to call"


async def test_gpt_oss_is_constrained_only_in_its_last_message(load):
    emit = load(GPT_OSS).emit
    answer = '{"at": "x"}'
    for final in (FINAL, "<|channel|>final <|constrain|>json<|message|>"):
        assert await emit(THOUGHT + final + answer, response_format=JSON_FORMAT) == ParsedCompletion("Hm", answer)
    assert await emit(f"{THOUGHT}{FINAL}Sleet", response_format=JSON_FORMAT) is None
    assert await emit(f"{THOUGHT}{FINAL}Sleet", tools=TOOLS, tool_choice="required") is None
    spelt_call = f"<|chan{TOKEN_BREAK}nel|>commentary to=functions.weather<|mess{TOKEN_BREAK}age|>{{}}"
    assert await emit(FINAL + spelt_call, tools=TOOLS) is None


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}])
async def test_gpt_oss_continues_a_message_in_its_channel(load, options):
    user = {"role": "user", "content": "Go"}
    options = options | {"continue_final_message": True}
    answering = [user, {"role": "assistant", "content": "It is"}]
    assert await load(GPT_OSS).emit(" cold", messages=answering, **options) == ParsedCompletion("", " cold")
    reasoning = [user, {"role": "assistant", "reasoning_content": "It is"}]
    read = await load(GPT_OSS).emit(f" cold{NEXT}{FINAL}Yes", messages=reasoning, **options)
    assert read == ParsedCompletion(" cold", "Yes")


def test_gpt_oss_sees_every_system_message_and_each_call_before_its_own_result(load):
    messages = history("Let me look.")
    messages[3]["reasoning_content"] = "Hm"
    prompt = load(GPT_OSS).template.render(conversation(messages=messages, tools=TOOLS))
    parts = ("Be brief.\n\nBe kind.", "Hm\nLet me look.", OSLO, "Sleet", "to=functions.weather_now", "Dark", "Thanks")
    places = [prompt.index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "start"),
    [("ibm-granite/granite-4.0-350m", "<tool_call>\n{"), ("allenai/OLMo-2-0425-1B-Instruct", "<tool_call>[{")],
)
async def test_a_published_template_shows_calls_as_the_grammar_allows_them(name, start):
    scripted = ScriptedModel(fetch(name, None, weights=False).folder)
    calls = [FunctionCall(name, json.loads(arguments)) for name, arguments in TWO_CALLS]
    written = scripted.template.tool_format.render_calls(calls)
    assert written.startswith(start)
    assert written in scripted.template.render(conversation(messages=history(), tools=TOOLS))
    assert await scripted.emit(written, tools=TOOLS) == ParsedCompletion("", "", TWO_CALLS)
