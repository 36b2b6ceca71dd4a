"""The OpenAPI document, generated from the classes that validate requests."""

from functools import cache
from http import HTTPStatus
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from specfleet_protocol.anthropic import COUNT_TOKENS_PATH, MESSAGES_PATH
from specfleet_protocol.anthropic.requests import MessagesRequest
from specfleet_protocol.anthropic.response_shapes import MessagesRefusal, OutputMessage, TokenCount
from specfleet_protocol.http_endpoint import Json
from specfleet_protocol.openai import CHAT_PATH, COMPLETIONS_PATH, DETOKENIZE_PATH, TOKENIZE_PATH, TOKENIZER_INFO_PATH
from specfleet_protocol.openai import response_shapes as shapes
from specfleet_protocol.openai.requests import ChatRequest, CompletionRequest, Detokenize, TokenizeChat, TokenizeText
from specfleet_protocol.openai_responses import INPUT_TOKENS_PATH, RESPONSES_PATH
from specfleet_protocol.openai_responses.requests import ResponsesRequest
from specfleet_protocol.openai_responses.response_shapes import InputTokens, Response

DESCRIPTION = (
    "OpenAI's and Anthropic's APIs, with vLLM's extensions. Besides what is listed, a request may give null for a "
    "field that it leaves out, a number as text, and an unsupported option at the value that asks for nothing. Any "
    "other field is ignored, unless its name looks like a misspelt option."
)
EVENT_SCHEMA = {
    "description": "With `stream`, each event holds JSON in the form of the endpoint's API, or `[DONE]`.",
    "type": "object",
    "properties": {"data": {"type": "string"}, "event": {"type": "string"}},
    "required": ["data"],
}
EXAMPLES: dict[Any, Json] = {
    ChatRequest: {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 32, "logprobs": True},
    CompletionRequest: {"prompt": "Three rivers:", "max_tokens": 32},
    ResponsesRequest: {"input": "Name three rivers.", "max_output_tokens": 32, "stream": True},
    MessagesRequest: {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 32},
}
GET_ERRORS = (401, 404, 500, 503)
POST_ERRORS = (400, 401, 404, 413, 429, 500, 503)


class ApiOperation(NamedTuple):
    path: str
    name: str
    summary: str
    request_type: Any  # It is None for a GET.
    response_type: Any
    streams: bool = False
    error_type: Any = shapes.Refusal


OPERATIONS = (
    ApiOperation(CHAT_PATH, "chat", "Answers messages", ChatRequest, shapes.ChatCompletion, streams=True),
    ApiOperation(COMPLETIONS_PATH, "complete", "Continues prompts", CompletionRequest, shapes.Completion, streams=True),
    ApiOperation(RESPONSES_PATH, "respond", "Answers input items", ResponsesRequest, Response, streams=True),
    ApiOperation(INPUT_TOKENS_PATH, "countInputTokens", "Counts a prompt's tokens", ResponsesRequest, InputTokens),
    ApiOperation(
        MESSAGES_PATH,
        "message",
        "Answers messages",
        MessagesRequest,
        OutputMessage,
        streams=True,
        error_type=MessagesRefusal,
    ),
    ApiOperation(
        COUNT_TOKENS_PATH,
        "countTokens",
        "Counts a prompt's tokens",
        MessagesRequest,
        TokenCount,
        error_type=MessagesRefusal,
    ),
    ApiOperation(TOKENIZE_PATH, "tokenize", "Turns text into token ids", TokenizeText | TokenizeChat, shapes.Tokenized),
    ApiOperation(DETOKENIZE_PATH, "detokenize", "Turns token ids into text", Detokenize, shapes.Detokenized),
    ApiOperation(TOKENIZER_INFO_PATH, "tokenizerInfo", "Describes the tokenizer", None, shapes.TokenizerInfo),
    ApiOperation("/v1/models", "listModels", "Lists the served names", None, shapes.ModelList),
    ApiOperation("/v1/models/{name}", "getModel", "Describes one served name", None, shapes.ModelCard),
)


@cache
def openapi_document(served_names: tuple[str, ...]) -> Json:
    schemas, definitions = _generate_schemas()
    name_schema = {"type": "string", "enum": list(served_names)}
    for definition in definitions.values():
        properties = definition["properties"]
        # Only the `model` of a request has a default. That of a response is left as it is.
        if "default" in properties.get("model", ()):
            properties["model"] = name_schema | {"default": served_names[0]}

    return {
        "openapi": "3.1.0",
        "info": {"title": "Specfleet", "version": "1", "description": DESCRIPTION},
        "paths": {operation.path: _path_item(operation, schemas, name_schema) for operation in OPERATIONS},
        "components": {"schemas": definitions, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def _generate_schemas() -> tuple[dict[Any, Json], dict[str, Json]]:
    """Returns the schema of each body's type, and the definitions that those schemas refer to."""
    body_types: list[Any] = []
    for operation in OPERATIONS:
        if operation.request_type:
            body_types.append(operation.request_type)
        body_types += [operation.response_type, operation.error_type]

    schemas, shared = TypeAdapter.json_schemas(
        [(body_type, "validation", TypeAdapter(body_type)) for body_type in dict.fromkeys(body_types)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemaGenerator,
    )
    return {body_type: schema for (body_type, _), schema in schemas.items()}, shared["$defs"]


def _path_item(operation: ApiOperation, schemas: dict[Any, Json], name_schema: Json) -> Json:
    success = _json_content(operation.response_type, schemas)
    if operation.streams:
        success["text/event-stream"] = {"schema": EVENT_SCHEMA}
    responses = {"200": {"description": "OK", "content": success}}
    error_content = _json_content(operation.error_type, schemas)
    for status in POST_ERRORS if operation.request_type else GET_ERRORS:
        responses[str(status)] = {"description": HTTPStatus(status).phrase, "content": error_content}

    item: Json = {"operationId": operation.name, "summary": operation.summary, "responses": responses}
    if operation.request_type:
        item["requestBody"] = {"required": True, "content": _json_content(operation.request_type, schemas)}
        return {"post": item}
    if "{name}" in operation.path:
        item["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": name_schema}]
    return {"get": item}


def _json_content(body_type: Any, schemas: dict[Any, Json]) -> Json:
    media_type = {"schema": schemas[body_type]}
    if body_type in EXAMPLES:
        media_type["example"] = EXAMPLES[body_type]
    return {"application/json": media_type}


class _SchemaGenerator(GenerateJsonSchema):
    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        json_schema = super().dict_schema(schema)
        if schema.get("keys_schema", {"type": "any"})["type"] == "int":
            json_schema["propertyNames"] = {"pattern": "^[0-9]+$"}
        return json_schema

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
