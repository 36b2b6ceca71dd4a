"""A request's way from its fields to the engine, and an answer's back to text, on inputs that are nearly right."""

import asyncio
import itertools
import json
import shutil
from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from fuzzing import alterations, altered, assert_linear, capped, cut, damaged, fuzz, joined
from specfleet_api.pod import StartError
from specfleet_api.settings import MAX_K
from specfleet_api.stats import EngineInfo
from specfleet_protocol.conversation import FunctionCall
from specfleet_protocol.errors import RequestError
from specfleet_protocol.grpc.requests import to_generation_request
from specfleet_protocol.openai.requests import parse_chat_request, parse_completion_request
from specfleet_protocol.v1 import inference_pb2 as pb
from specfleet_runtime.server.annotations import AnnotatedConfig, AnnotationWatcher
from specfleet_runtime.server.inputs.chat_template import ChatTemplate
from specfleet_runtime.server.inputs.input_processor import InputProcessor
from specfleet_runtime.server.inputs.tokenizer import ModelTokenizer
from specfleet_runtime.server.outputs.stop_checker import StopChecker
from specfleet_runtime.server.outputs.tools import formats as tool_formats
from specfleet_runtime.server.outputs.tools.parser import ToolParser
from specfleet_runtime.server.outputs.tools.syntax import JsonSyntax

CONTEXT = 2**18
INFO = EngineInfo("cpu", "bf16", "fp8", kv_tokens=CONTEXT, max_context=CONTEXT, vocab_size=258, commits={})
HELLO = {"role": "user", "content": "Hello"}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/b"}, "c": {"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["x"]}]}},
    "required": ["a"],
    "$defs": {"b": {"type": "array", "items": {"type": "string", "pattern": "x+", "maxLength": 3}, "minItems": 1}},
}
CALLED = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}]}
REQUESTS = [
    {"messages": [HELLO], "structured_outputs": {"json": SCHEMA}},
    {"messages": [HELLO], "tools": [{"function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"},
    {
        "messages": [HELLO, CALLED, {"role": "tool", "content": "1"}],
        "chat_template_kwargs": {"a": 1},
        "documents": [{}],
    },
    {"messages": [HELLO], "continue_final_message": True, "structured_outputs": {"choice": ["a", "b"]}},
    {
        "prompt": [[1, 2], "a"],
        "echo": True,
        "logprobs": 1,
        "truncate_prompt_tokens": 1,
        "logit_bias": {"1": 1},
        "top_k": 2,
    },
    {"prompt": "a", "structured_outputs": {"regex": "a+"}, "stop_token_ids": [1], "max_tokens": 2, "min_tokens": 0},
    {"prompt": "abc", "allowed_token_ids": [1], "bad_words": ["ab"], "prompt_logprobs": 1, "truncation_side": "right"},
    {"messages": [HELLO], "echo": True, "priority": 1, "structured_outputs": {"grammar": 'root ::= "a"+'}},
]
MESSAGE = pb.GenerateRequest(
    messages=[HELLO, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{}"}]}],
    tools=[{"name": "f", "parameters": "{}"}],
    tool_name="f",
    logit_bias={1: 0.5},
    temperature=0.5,
    logprobs=1,
)


@pytest.fixture(scope="module")
def process(model):
    model_tokenizer = ModelTokenizer("m", model)
    input_processor = InputProcessor(model_tokenizer, ChatTemplate(model_tokenizer.hf_tokenizer), INFO)

    def process(request):
        if isinstance(request, dict):
            request = parse_completion_request(request) if "prompt" in request else parse_chat_request(request)
        return asyncio.run(input_processor.process(request, b"", 0.0))

    return process


@fuzz(400)
@given(st.sampled_from(REQUESTS).flatmap(altered).filter(lambda fields: isinstance(fields, dict)))
def test_any_request_is_refused_or_fits_the_engine(process, fields):
    try:
        completions = process(fields)
    except RequestError as refusal:
        assert refusal.status == 400 and refusal.message.encode()
        return
    for engine_request in (completion.engine_request for completion in completions):
        assert 0 < len(engine_request.prompt) < len(engine_request.prompt) + engine_request.max_tokens <= CONTEXT
        assert all(
            0 <= token < INFO.vocab_size
            for token in (*engine_request.prompt, *dict(engine_request.sampling.logit_bias))
        )


@fuzz(200)
@given(damaged(MESSAGE.SerializeToString()))
def test_any_grpc_message_that_decodes_is_processed_or_refused(process, data):
    with suppress(DecodeError, RequestError):
        assert process(to_generation_request(pb.GenerateRequest.FromString(data)))


@pytest.mark.parametrize(
    ("make", "limit", "says"),
    [
        (lambda n: {"prompt": "a" * n, "max_tokens": 1}, CONTEXT - 1, "maximum context"),
        (lambda n: {"prompt": "a", "max_tokens": n}, CONTEXT - 1, "maximum context"),
        (lambda n: {"prompt": "a", "max_tokens": n, "n": 2, "logprobs": 15}, 2**22 // 32, "4194304"),
        (lambda n: {"prompt": [n]}, 257, "token id"),
    ],
    ids=["prompt", "answer", "logprobs", "token id"],
)
def test_what_depends_on_the_model_is_taken_at_its_limit_and_refused_past_it(process, make, limit, says):
    with capped():
        assert process(make(limit))
        with pytest.raises(RequestError, match=says):
            process(make(limit + 1))


def test_tools_may_make_512_kib_of_grammar(process):
    def with_tools(size):
        schema = {"properties": {"a": {"const": "a" * size}}}
        tools = [{"function": {"name": f"f{number}", "parameters": schema}} for number in range(8)]
        return {"messages": [HELLO], "tools": tools, "truncate_prompt_tokens": 8}

    with capped():
        most = (2**19 - len(process(with_tools(0))[0].engine_request.sampling.grammar)) // 8
        assert process(with_tools(most))
        with pytest.raises(RequestError, match="more than 524288 bytes"):
            process(with_tools(most + 1))


def test_tools_with_more_properties_than_a_grammar_can_have_are_told_so(process):
    schema = {"properties": {f"p{number}": {"const": number} for number in range(1500)}}
    tools = [{"function": {"name": f"f{number}", "parameters": schema}} for number in range(12)]
    with pytest.raises(RequestError, match="more than 524288 bytes"):
        process({"messages": [HELLO], "tools": tools, "truncate_prompt_tokens": 8})


GROWING = {
    "text": lambda n: {"prompt": "word " * 10 * n, "echo": True},
    "echoed ids": lambda n: {"prompt": [200] * 2 * n, "echo": True},
    "results": lambda n: {"messages": [HELLO, *[{"role": "tool", "content": "a" * 50}] * n]},
    "choices": lambda n: {"prompt": "a", "structured_outputs": {"choice": list(map(str, range(n)))}},
}


@pytest.mark.parametrize("make", GROWING.values(), ids=GROWING)
def test_a_request_is_processed_in_linear_time_and_memory(process, make):
    salts = itertools.count()  # or a grammar's verdict would be remembered
    assert_linear(lambda fields: process(fields | {"cache_salt": str(next(salts))}), make, 200)


def test_any_generation_config_is_refused_or_gives_end_tokens_that_exist(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    for config in alterations({"eos_token_id": [1], "top_k": 2, "max_new_tokens": 9}, 80):
        (folder / "generation_config.json").write_text(json.dumps(config))
        with suppress(StartError):
            assert all(token in range(INFO.vocab_size) for token in ModelTokenizer("m", folder).eos_token_ids)


def test_a_chat_template_that_is_no_text_is_refused_at_start(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    (folder / "tokenizer_config.json").write_text('{"chat_template": [{"name": "default", "template": 1}]}')
    with pytest.raises(StartError, match="template is not text"):
        ModelTokenizer("m", folder)


FORMATS = st.sampled_from([one for one in vars(tool_formats).values() if isinstance(one, tool_formats.ToolFormat)])
NAMES = ["f", "ff", "a.f"]
MARKS = joined(
    "<tool_call>", "[TOOL_CALLS]", "f[ARGS]", '{"name": "f", "arguments": ', "{", "}", '"', "\\", "<", "\xe9"
)
ARGUMENTS = st.dictionaries(MARKS, MARKS | st.dictionaries(MARKS, st.none(), max_size=1), max_size=2)


def read(tool_format, pieces, at_start_only=False):
    reader = ToolParser(tool_format, {name: {} for name in NAMES}, at_start_only, "{:032x}".format)
    text = ""
    calls = []
    for piece in pieces:
        text += reader.push(piece)
        for call in reader.pop_deltas():
            calls += [[call.name, []]] if call.name else []
            calls[call.index][1].append(call.arguments)
    return text + reader.flush(), [(name, "".join(arguments)) for name, arguments in calls]


@fuzz(150)
@given(
    FORMATS, st.lists(st.tuples(st.sampled_from(NAMES), ARGUMENTS), min_size=1, max_size=3), st.booleans(), st.data()
)
def test_calls_are_read_as_they_were_written_however_they_are_cut(tool_format, calls, at_start_only, data):
    calls = calls[:1] if tool_format.separator is None else calls
    if not isinstance(tool_format.syntax, JsonSyntax):  # Their keys have no escapes.
        calls = [(name, {"key": f"-{arguments}"}) for name, arguments in calls]
    prose = "Let me see <" if tool_format.needs_start_tag and not at_start_only else ""
    written = prose + tool_format.render_calls(
        [FunctionCall(name=name, arguments=arguments) for name, arguments in calls]
    )
    text, found = read(tool_format, data.draw(cut(written)), at_start_only)
    assert (text, [(name, json.loads(arguments)) for name, arguments in found]) == (prose, calls)


@fuzz(150)
@given(FORMATS, MARKS, st.booleans(), st.data())
def test_any_text_is_read_the_same_however_it_is_cut(tool_format, text, at_start_only, data):
    assert read(tool_format, data.draw(cut(text)), at_start_only) == read(tool_format, [text], at_start_only)


def test_a_long_completion_is_read_in_linear_time():
    def calling(size):
        return list(tool_formats.HERMES.render_calls([FunctionCall(name="f", arguments={"a": '\\"{' * size})]))

    def nearly_stopping(text):
        stops = StopChecker(["a" * 15 + "b", "ab" * 128])
        assert "".join(map(stops.push, text)) + stops.flush() == text

    assert_linear(lambda pieces: read(tool_formats.HERMES, pieces), calling, 300)
    assert_linear(nearly_stopping, lambda size: "a" * size, 1000)


ANNOTATIONS = (
    b'specfleet.dev/k="15"\nspecfleet.dev/min-acceptance="0.5"\nspecfleet.dev/time-per-token="0.1"\n'
    b'specfleet.dev/drain="true"\nother="a\\nspecfleet.dev/k=\\"99\\""'
)


@fuzz(150)
@given(damaged(ANNOTATIONS))
def test_any_annotations_give_a_valid_config(tmp_path, text):
    (tmp_path / "annotations").write_bytes(text)
    config = AnnotationWatcher(tmp_path / "annotations", AnnotatedConfig(5, 0.25)).config
    assert config.k in range(MAX_K + 1) and 0 <= config.min_acceptance <= 1 and config.time_per_token > 0
