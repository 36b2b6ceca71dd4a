"""Between gRPC's messages and OpenAI's, so that both protocols share one set of checks."""

from http import HTTPStatus

from grpc import StatusCode

from specfleet_protocol.errors import RequestError
from specfleet_protocol.requests import ChatRequest, CompletionRequest
from specfleet_protocol.responses import Delta
from specfleet_protocol.v1 import inference_pb2 as pb

_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}
_STATUS_CODES = {
    HTTPStatus.BAD_REQUEST: StatusCode.INVALID_ARGUMENT,
    HTTPStatus.NOT_FOUND: StatusCode.NOT_FOUND,
    HTTPStatus.TOO_MANY_REQUESTS: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: StatusCode.INTERNAL,
    HTTPStatus.SERVICE_UNAVAILABLE: StatusCode.UNAVAILABLE,
}


def to_request(message: pb.GenerateRequest) -> CompletionRequest | ChatRequest:
    fields = {field.name: list(value) if field.is_repeated else value for field, value in message.ListFields()}
    if len(fields.keys() & {"prompt", "prompt_token_ids", "messages"}) != 1:
        raise RequestError("Set exactly one of 'prompt', 'prompt_token_ids' and 'messages'.")
    if "messages" in fields:
        fields["messages"] = [{"role": turn.role, "content": turn.content} for turn in message.messages]
        return ChatRequest.from_fields(fields)
    if "prompt_token_ids" in fields:
        fields["prompt"] = fields.pop("prompt_token_ids")
    return CompletionRequest.from_fields(fields)


def to_reply(delta: Delta) -> pb.GenerateReply:
    if delta.finish is None:
        return pb.GenerateReply(text=delta.text)
    usage = pb.Usage(prompt_tokens=delta.prompt_tokens, completion_tokens=delta.completion_tokens)
    return pb.GenerateReply(text=delta.text, finish_reason=_FINISH_REASONS[delta.finish], usage=usage)


def to_status_code(error: RequestError) -> StatusCode:
    return _STATUS_CODES[error.status]
