"""The values in a schema are judged by the name of their property."""

import json

import pytest

from redacting import CHAT, redact, redacted_texts
from specfleet_protocol.errors import RequestError
from specfleet_protocol.grpc import GENERATE_PATH
from specfleet_protocol.grpc.framing import frame_message
from specfleet_protocol.v1 import inference_pb2 as pb

WORD = "swordfish"


def having(**properties):
    return {"type": "object", "properties": properties}


def with_tool(schema):
    return {"tools": [{"function": {"name": "log_in", "parameters": schema}}]}


def hidden(request):
    return json.loads(json.dumps(request).replace(WORD, "<SECRET_1>"))


INLINE = [
    having(password={"type": "string", "description": "To log in.", "default": WORD}),
    having(password={"const": WORD}),
    having(db_password={"enum": [None, WORD]}),
    having(apiKey={"examples": [WORD], "example": WORD}),
    having(password={"anyOf": [{"type": "null"}, {"const": WORD}]}),
    having(login=having(password={"default": WORD})),
    having(login={"default": {"user": "root", "password": WORD}}),
    {"password": {"type": "string", "default": WORD}},
]
INDIRECT = [
    having(passwords={"type": "array", "items": {"enum": [WORD]}, "default": [WORD]}),
    having(password=having(value={"default": WORD})),
    having(p={"title": "Password", "default": WORD}),
    having(p={"format": "password", "default": WORD}),
    having(name={"$ref": "#/$defs/a~1b"}, password={"$ref": "#/$defs/a~1b"}) | {"$defs": {"a/b": {"enum": [WORD]}}},
    having(old={"anyOf": [{"const": WORD}]}, password={"$ref": "#/properties/old/anyOf/0"}),
    having(password={"$ref": "#w"}) | {"$defs": {"a": {"$anchor": "w", "anyOf": [{"$ref": "#w"}, {"const": WORD}]}}},
    having(default=having(password={"default": WORD})),
]


@pytest.mark.parametrize("schema", INLINE + INDIRECT)
async def test_a_password_in_a_schema_is_redacted_and_nothing_else_changes(redactor, schema):
    assert (await redact(redactor, with_tool(schema))).request == hidden(with_tool(schema))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": INLINE[0]}}}),
        (CHAT, {"structured_outputs": {"json": json.dumps(INLINE[1])}}),
        (CHAT, {"chat_template_kwargs": {"xml_tools": INLINE}}),
        ("/v1/responses", {"tools": [{"type": "function", "parameters": INLINE[2]}]}),
        ("/v1/messages", {"tools": [{"name": "log_in", "input_schema": INLINE[3]}]}),
    ],
)
async def test_it_is_redacted_wherever_a_schema_may_stand(redactor, path, fields):
    assert (await redact(redactor, fields, path)).request == hidden(fields)


async def test_it_is_redacted_in_grpc(redactor):
    def framed(schema):
        return frame_message(pb.GenerateRequest(tools=[{"name": "log_in", "parameters": json.dumps(schema)}]))

    assert (await redactor.redact(GENERATE_PATH, {}, framed(INLINE[0]))).body == framed(hidden(INLINE[0]))


@pytest.mark.parametrize(
    "text",
    [
        *map(json.dumps, INLINE),
        json.dumps(INLINE[2], indent=2),
        str(INLINE[0]),
        f"properties:\n  password:\n    type: string\n    example: {WORD}\n  mode:\n    default: careful",
        f"password:\n  type: string\n  enum:\n    - {WORD}\n",
        f"password:\n  type: string\n  examples: [{WORD}]\n",
    ],
)
async def test_it_is_redacted_in_a_schema_that_is_pasted_into_a_message(redactor, text):
    assert await redacted_texts(redactor, text) == [hidden(text)]


async def test_numbers_and_personal_data_are_read_with_their_property(redactor):
    schema = having(pin={"default": 4821, "maximum": 9999}, ssn={"examples": ["536904399"]})
    expected = having(pin={"default": "<SECRET_1>", "maximum": 9999}, ssn={"examples": ["<NATIONAL_ID_1>"]})
    assert (await redact(redactor, with_tool(schema))).request == with_tool(expected)


async def test_other_values_are_left_alone(redactor):
    schema = having(
        password={"type": "string", "description": "Ask for it.", "default": None, "minLength": 1000},
        mode={"enum": ["careful", "quick"], "default": "careful"},
        auth={"enum": ["basic", "oauth2"]},
        max_tokens={"default": 4096},
        secret=having(kind={"const": "opaque"}),
        broken={"$ref": "#/properties/mode/enum/9/x"},
    )
    assert (await redact(redactor, with_tool(schema))).request == with_tool(schema)
    texts = [json.dumps(schema), "a:\n  password:\n  mode:\n    default: careful"]
    assert await redacted_texts(redactor, *texts) == texts


async def test_references_that_take_too_long_to_follow_are_refused(redactor):
    chain = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}", "default": None} for index in range(1000)}
    with pytest.raises(RequestError, match="references take over"):
        await redact(redactor, with_tool({"$defs": chain}))


async def test_the_schemas_of_a_request_share_that_limit(redactor):
    chain = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}", "default": None} for index in range(350)}
    request = with_tool({"$defs": chain})
    assert (await redact(redactor, request)).request == request
    with pytest.raises(RequestError, match="references take over"):
        await redact(redactor, {"tools": request["tools"] * 2})
