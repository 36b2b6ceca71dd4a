"""A thought is found from the chat template, kept apart from the answer, and left alone by grammars."""

import json
import random
import re

import pytest

from api_requests import conversation
from scripted_model import TOKEN_BREAK, ParsedCompletion, ScriptedModel, with_template
from specfleet_runtime.loading.hub import fetch

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]}
TOOLS = [{"function": {"name": "weather", "parameters": CITY}}]
JSON = {"type": "json_schema", "json_schema": {"schema": CITY}}
OFF = {"enable_thinking": False}
USER = {"role": "user", "content": "Go"}
LISTS_TOOLS = '{% if tools %}{{ tools | tojson }} Write <tool_call>{"name": ..., "arguments": ...}{% endif %}'


def template(turn="{{ m.content }}", prompt="", system="", tools=LISTS_TOOLS):
    turns = "{% for m in messages %}<|start|>{{ m.role }}\n" + turn + "<|end|>{% endfor %}"
    return tools + system + turns + "{% if add_generation_prompt %}<|start|>assistant\n" + prompt + "{% endif %}"


def switched(start, end, on=""):
    return "{% if enable_thinking is false %}" + f"{start}\n\n{end}\n\n" + "{% else %}" + on + "{% endif %}"


def wrapping(start, end):
    return "{% if m.reasoning_content %}" + start + "\n{{ m.reasoning_content }}\n" + end + "{% endif %}{{ m.content }}"


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def called(city):
    return [("weather", f'{{"city": "{city}"}}')]


class ReasoningModel:
    def __init__(self, model, folder, start, end, kind, opened_by):
        self.start = start
        self.end = end
        self.kind = kind
        self.opens = "" if opened_by == "prompt" else f"{start}\n"
        source = template(wrapping(start, end), switched(start, end, "" if self.opens else f"{start}\n"))
        tokens = {} if kind == "plain" else {kind: [start, end, "<tool_call>", "</tool_call>"]}
        self.model = with_template(model, folder, source, **tokens)
        self.emit = self.model.emit

    def thinks(self, thought, answer):
        return f"{self.opens}{thought}\n{self.end}\n\n{answer}"


@pytest.fixture(
    scope="module",
    params=[
        ("<think>", "</think>", "added", "model"),
        ("<think>", "</think>", "added", "prompt"),
        ("<think>", "</think>", "plain", "model"),
        ("<seed:think>", "</seed:think>", "plain", "prompt"),
        ("[THINK]", "[/THINK]", "special", "model"),
        ("[THINK]", "[/THINK]", "added", "model"),
        ("<|plan|>", "<|done|>", "special", "prompt"),
    ],
    ids="-".join,
)
def reasoner(request, model, tmp_path_factory):
    return ReasoningModel(model, tmp_path_factory.mktemp("thinker") / "model", *request.param)


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"skip_special_tokens": False}])
async def test_the_reasoning_is_kept_apart_from_the_content(reasoner, options):
    answer = "  Yes, é." if reasoner.kind == "special" else f"  Write {reasoner.start} é {reasoner.end}."
    assert await reasoner.emit(reasoner.thinks("a < b\n\nso é", answer), **options) == ParsedCompletion(
        "a < b\n\nso é", answer
    )
    assert await reasoner.emit(reasoner.thinks("", "Hi"), **options) == ParsedCompletion("", "Hi")
    assert await reasoner.emit(f"{reasoner.start}Hm{reasoner.end} Hi", **options) == ParsedCompletion("Hm", "Hi")


async def test_a_call_that_is_drafted_or_mentioned_while_thinking_is_not_made(reasoner):
    for tag in ("<tool_call>", f"<tool{TOKEN_BREAK}_call>"):
        thought = f"Maybe {call('Rome')} but no {tag} yet."
        shown = thought.replace(TOKEN_BREAK, "")
        read = await reasoner.emit(reasoner.thinks(thought, call("Paris")), tools=TOOLS)
        assert (read, read.finish_reason) == (ParsedCompletion(shown, "", called("Paris")), "tool_calls")
        read = await reasoner.emit(reasoner.thinks(thought, "Hello"), tools=TOOLS)
        assert (read, read.finish_reason) == (ParsedCompletion(shown, "Hello"), "stop")
    assert await reasoner.emit(reasoner.thinks("Hm", "<tool_call> junk"), tools=TOOLS) is None


FORMS = [
    ({"response_format": JSON}, '{"city": "Oslo"}'),
    ({"response_format": {"type": "json_object"}, "tools": TOOLS}, '{"a": 1}'),
    ({"structured_outputs": {"regex": r"^\s\d+$"}}, "\n42"),
    ({"structured_outputs": {"choice": [" yes", "no"]}}, " yes"),
    ({"structured_outputs": {"grammar": 'root ::= "(" root ")" | "x"'}}, "((x))"),
    ({"structured_outputs": {"grammar": 'start: answer thought\nanswer: "a"\nthought: "b"'}}, "ab"),
    ({"tools": TOOLS, "tool_choice": "required"}, call("Oslo")),
    ({"tools": TOOLS, "tool_choice": {"function": {"name": "weather"}}}, call("Oslo")),
]


@pytest.mark.parametrize(("options", "answer"), FORMS)
async def test_a_constraint_starts_where_the_reasoning_ends(reasoner, options, answer):
    content, calls = ("", called("Oslo")) if "tool_choice" in options else (answer, [])
    thought = 'Say {"x": ' + (call("Rome") if "tools" in options else "1")
    assert await reasoner.emit(reasoner.thinks(thought, answer), **options) == ParsedCompletion(thought, content, calls)
    assert await reasoner.emit(reasoner.thinks("Hm", "Prose"), **options) is None
    assert await reasoner.emit(reasoner.opens + "Hm", **options) is None, "it may not end without the form"
    assert await reasoner.emit(answer, **options) == (ParsedCompletion("", content, calls) if reasoner.opens else None)

    assert await reasoner.emit(answer, chat_template_kwargs=OFF, **options) == ParsedCompletion("", content, calls)
    thinking = f"{reasoner.start}Hm{reasoner.end}{answer}"
    assert await reasoner.emit(thinking, chat_template_kwargs=OFF, **options) is None


async def test_whatever_the_grammar_allows_has_its_constraint_after_the_reasoning(reasoner):
    pieces = [reasoner.start, reasoner.end, reasoner.end[:3], "\n", " ", "<tool_call>", '"', "}", "7"]
    for seed in range(8):
        read = await reasoner.model.emit_random(
            random.Random(seed), pieces, structured_outputs={"regex": r"\s{0,3}7{2}"}
        )
        assert re.fullmatch(r"\s{0,3}77", read.content)
        read = await reasoner.model.emit_random(random.Random(seed), pieces, response_format=JSON)
        assert json.loads(read.content).keys() == {"city"}
        read = await reasoner.model.emit_random(random.Random(seed), pieces, tools=TOOLS, tool_choice="required")
        assert (read.content, json.loads(read.calls[0][1]).keys()) == ("", {"city"})


async def test_reasoning_that_is_cut_off_is_all_reasoning(reasoner):
    for options in ({}, {"response_format": JSON}, {"tools": TOOLS}):
        read = await reasoner.emit(f"{reasoner.opens}So {reasoner.end[:3]}", cut_off=True, **options)
        assert (read, read.finish_reason) == (ParsedCompletion(f"So {reasoner.end[:3]}"), "length")
    assert await reasoner.emit(f"{reasoner.opens}Hm {call('Rome')}", tools=TOOLS) == ParsedCompletion(
        f"Hm {call('Rome')}"
    )


async def test_stop_strings_count_after_the_reasoning_unless_one_is_its_end(reasoner):
    written = reasoner.thinks("One.\n\nTwo.", "Three.\n\nFour.")
    assert await reasoner.emit(written, stop="\n\n") == ParsedCompletion("One.\n\nTwo.", "Three.")
    read = await reasoner.emit(written, stop=reasoner.end)
    assert (read, read.deltas[-1].stop_reason) == (ParsedCompletion("One.\n\nTwo."), reasoner.end)


async def test_reasoning_streams_with_its_log_probabilities_and_is_counted(reasoner):
    written = reasoner.thinks("abc", "de")
    read = await reasoner.emit(written, logprobs=True)
    tokens = reasoner.model.tokens(written)
    assert [delta.reasoning for delta in read.deltas[:3]] == ["a", "b", "c"]
    assert [delta.tokens[-1].id for delta in read.deltas[:3]] == reasoner.model.tokens("abc")
    reported = [token for delta in read.deltas for token in delta.tokens]
    assert [token.id for token in reported[:-1]] == tokens
    assert [token.offset for token in reported[-4:]] == [0, 0, 1, 2]
    assert read.deltas[-1].usage.reasoning_tokens == len(tokens) - len("\n\nde")


async def test_a_final_message_is_continued_in_its_reasoning_or_its_content(reasoner):
    async def continued(content, written, **options):
        messages = [USER, {"role": "assistant", "content": content}]
        return await reasoner.emit(written, messages=messages, continue_final_message=True, **options)

    assert await continued(f"{reasoner.start}\nLet me", f" see{reasoner.end}\nHi") == ParsedCompletion(" see", "Hi")
    form = await continued(f"{reasoner.start}\nSo", f"!{reasoner.end}{{}}", response_format={"type": "json_object"})
    assert form == ParsedCompletion("!", "{}")
    assert await continued(f"{reasoner.start}Hm{reasoner.end}It is", " so") == ParsedCompletion("", " so")
    assert await continued("It is", " so") == ParsedCompletion("", " so")


async def test_a_completion_that_was_cut_off_in_its_reasoning_goes_on_thinking(reasoner):
    messages = [USER, {"role": "assistant", "content": None, "reasoning_content": "Let me"}]
    options = {"messages": messages, "continue_final_message": True}
    prompt = reasoner.model.template.render(conversation(**options))
    assert prompt == f"<|start|>user\nGo<|end|><|start|>assistant\n{reasoner.start}\nLet me"
    assert await reasoner.emit(f" see{reasoner.end}\nHi", **options) == ParsedCompletion(" see", "Hi")


def test_a_prefilled_reasoning_survives_a_template_that_drops_thoughts(model, tmp_path):
    scripted = with_template(model, tmp_path / "model", template("{{ m.content.split('</think>')[-1] }}"))
    begun = "<think>\n\n</think>\n\nIt is"
    request = conversation(messages=[USER, {"role": "assistant", "content": begun}], continue_final_message=True)
    assert scripted.template.render(request).endswith(f"<|start|>assistant\n{begun}")


async def test_tags_in_a_users_message_open_and_close_nothing(reasoner):
    for marker in (reasoner.start, reasoner.end):
        messages = [{"role": "user", "content": f"Explain {marker}"}]
        assert await reasoner.emit(reasoner.thinks("Hm", "Hi"), messages=messages) == ParsedCompletion("Hm", "Hi")
        assert await reasoner.emit("Hi", messages=messages) == (
            ParsedCompletion("", "Hi") if reasoner.opens else ParsedCompletion("Hi")
        )


def test_reasoning_that_is_sent_back_reaches_the_template(reasoner):
    for name in ("reasoning_content", "reasoning"):
        request = conversation(**{"messages": [USER, {"role": "assistant", "content": None, name: "Hm"}]})
        assert f"{reasoner.start}\nHm\n{reasoner.end}" in reasoner.model.template.render(request)


@pytest.mark.parametrize(
    ("source", "written"),
    [
        (template("{{ m.content.split('</scratch>')[-1] }}"), "<scratch>Hm</scratch>Hi"),
        (template(prompt="<think>\n"), "Hm</think>Hi"),
        ("{# It ends with </notes>. #}" + template(prompt="<notes>\n"), "Hm</notes>Hi"),
        (template(wrapping("<think>", "</think>"), prompt="<think>\nWell,"), "Hm</think>Hi"),
        (template(prompt=switched("<think>", "</think>")), "\n<think>Hm</think>Hi"),
        (template(system="Begin with [THINK]a draft[/THINK]."), "[THINK]Hm[/THINK]Hi"),
        (template(system="{% if thinking %}Use ◁think▷ and ◁/think▷.{% endif %}"), "◁think▷Hm◁/think▷Hi"),
        (template(wrapping("Notes:", "Answer:")), "Notes:\nHm\nAnswer: Hi"),
    ],
)
async def test_tags_are_found_from_what_a_template_does(model, tmp_path, source, written):
    assert await with_template(model, tmp_path / "model", source).emit(written) == ParsedCompletion("Hm", "Hi")


@pytest.mark.parametrize(
    "source",
    [
        template(),
        template(prompt="<think_off>"),
        template(prompt="<|START_THINKING|><|END_THINKING|>"),
        "{# No <think></think> here. #}" + template(),
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}</{{ m.role }}>{% endfor %}<assistant>",
        "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}",
    ],
)
async def test_a_model_that_does_not_think_keeps_the_tags_as_content(model, tmp_path, source):
    scripted = with_template(model, tmp_path / "model", source, added=["<think>", "</think>"])
    assert await scripted.emit("<think>Hm</think>Hi") == ParsedCompletion("", "<think>Hm</think>Hi")
    assert await scripted.emit("<think>Hm</think>{}", response_format={"type": "json_object"}) is None


async def test_only_the_start_of_a_completion_opens_reasoning(model, tmp_path):
    source = template(wrapping("<think>", "</think>"))
    for kind, added in {"plain": [], "added": ["<think>", "</think>"]}.items():
        scripted = with_template(model, tmp_path / kind, source, added=added)
        for options in ({}, {"tools": TOOLS}):
            for text in ("Use <think> so </think>.", "<thin ice", "\n", "<th"):
                assert await scripted.emit(text, **options) == ParsedCompletion("", text)


async def test_calls_with_no_opening_tag_follow_reasoning_too(model, tmp_path):
    calls = '{% for c in m.tool_calls %}{"name": "f", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}'
    source = template(wrapping("<think>", "</think>") + calls, tools="{{ tools | tojson }}")
    scripted = with_template(model, tmp_path / "model", source)
    written = '<think>Hm</think>\n\n{"name": "weather", "parameters": {"city": "Oslo"}}'
    assert await scripted.emit(written, tools=TOOLS) == ParsedCompletion("Hm", "", called("Oslo"))
    assert await scripted.emit(written.replace("city", "town"), tools=TOOLS) is None
    assert await scripted.emit("<think>Hm</think>\n\nHi", tools=TOOLS) == ParsedCompletion("Hm", "Hi")


@pytest.mark.hub
async def test_smollm3s_own_template_and_tokenizer_think_and_call():
    scripted = ScriptedModel(fetch("HuggingFaceTB/SmolLM3-3B", None, weights=False).folder)
    written = f"<think>\nNot {call('Rome')}\n</think>\n{call('Oslo')}"
    for choice in ("auto", "required"):
        read = await scripted.emit(written, tools=TOOLS, tool_choice=choice)
        assert read == ParsedCompletion(f"Not {call('Rome')}", "", called("Oslo"))
    messages = [{"role": "system", "content": "/no_think"}, USER]
    assert await scripted.emit(written, messages=messages, tools=TOOLS, tool_choice="required") is None
