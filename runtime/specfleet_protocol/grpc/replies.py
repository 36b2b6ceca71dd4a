"""Converts the server's outputs and errors to gRPC's replies and status codes."""

from collections.abc import Iterator, Sequence
from http import HTTPStatus

from grpc import StatusCode

from specfleet_protocol.errors import RequestError
from specfleet_protocol.outputs import CompletionDelta, OutputToken, PromptReport, TokenBytes, TokenizationResult, Usage
from specfleet_protocol.v1 import inference_pb2 as pb

# With their top log-probabilities, this many stay far under the 4 MiB that a client accepts by default.
MAX_TOKENS_PER_REPLY = 1024

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}
_STATUS_CODES = {
    HTTPStatus.BAD_REQUEST: StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.CONFLICT: StatusCode.FAILED_PRECONDITION,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE: StatusCode.UNIMPLEMENTED,
    HTTPStatus.TOO_MANY_REQUESTS: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: StatusCode.INTERNAL,
    HTTPStatus.SERVICE_UNAVAILABLE: StatusCode.UNAVAILABLE,
}
_HTTP_STATUSES = {
    StatusCode.OK: HTTPStatus.OK,
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    StatusCode.UNKNOWN: HTTPStatus.INTERNAL_SERVER_ERROR,
    StatusCode.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}
_HTTP_STATUS_BY_NUMBER = {str(code.value[0]): status for code, status in _HTTP_STATUSES.items()}


def to_status_code(error: RequestError) -> StatusCode:
    return _STATUS_CODES[error.status]


def to_http_status(grpc_status: int | str) -> HTTPStatus:
    """The status that an HTTP request would have had. `grpc_status` is the code's number, as in the trailers."""
    return _HTTP_STATUS_BY_NUMBER.get(str(grpc_status), HTTPStatus.BAD_REQUEST)


def to_tokenize_reply(result: TokenizationResult) -> pb.TokenizeReply:
    return pb.TokenizeReply(
        tokens=result.token_ids,
        count=len(result.token_ids),
        max_model_len=result.max_context,
        token_strs=result.token_strs,
    )


def to_generate_replies(
    deltas: Sequence[CompletionDelta], usage: Usage | None, token_bytes: TokenBytes
) -> list[pb.GenerateReply]:
    """`usage` comes with a request's last deltas."""
    replies = [reply for delta in deltas for reply in _replies_for(delta, token_bytes)]
    if usage:
        counts = {name: getattr(usage, name) for name in pb.Usage.DESCRIPTOR.fields_by_name}
        replies[-1].usage.CopyFrom(pb.Usage(**counts))
    return replies


def _replies_for(delta: CompletionDelta, token_bytes: TokenBytes) -> Iterator[pb.GenerateReply]:
    """A delta with many log-probabilities is split. The first reply has its text, and the last its finish reason."""
    if delta.prompt:
        yield from _prompt_replies(delta.choice, delta.prompt, delta.token_ids is not None, token_bytes)

    reply = pb.GenerateReply(index=delta.choice, text=delta.text, reasoning_content=delta.reasoning)
    if delta.token_ids:
        reply.token_ids.extend(delta.token_ids)
    for call in delta.tool_calls:
        reply.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
    for token in delta.tokens or ():
        if len(reply.logprobs) == MAX_TOKENS_PER_REPLY:
            yield reply
            reply = pb.GenerateReply(index=delta.choice)
        reply.logprobs.append(_token_message(token, token_bytes))

    if delta.finish_reason:
        reply.finish_reason = _FINISH_REASONS[delta.finish_reason]
    if isinstance(delta.stop_reason, str):
        reply.stop_string = delta.stop_reason
    elif delta.stop_reason is not None:
        reply.stop_token_id = delta.stop_reason
    yield reply


def _prompt_replies(
    choice: int, prompt: PromptReport, has_token_ids: bool, token_bytes: TokenBytes
) -> Iterator[pb.GenerateReply]:
    reply = pb.GenerateReply(index=choice, prompt_text=prompt.text)
    if has_token_ids:
        reply.prompt_token_ids.extend(prompt.token_ids)
    if prompt.logprobs is not None:
        first_id, *other_ids = prompt.token_ids
        reply.prompt_logprobs.add(id=first_id, bytes=token_bytes(first_id))
        for token_id, logprob in zip(other_ids, prompt.logprobs, strict=True):
            if len(reply.prompt_logprobs) == MAX_TOKENS_PER_REPLY:
                yield reply
                reply = pb.GenerateReply(index=choice)
            token = _token_message(OutputToken(token_id, 0, logprob.value, logprob.top_logprobs), token_bytes)
            token.rank = logprob.rank
            reply.prompt_logprobs.append(token)
    yield reply


def _token_message(token: OutputToken, token_bytes: TokenBytes) -> pb.Token:
    top_logprobs = [
        pb.Token(id=token_id, bytes=token_bytes(token_id), logprob=logprob) for token_id, logprob in token.top_logprobs
    ]
    return pb.Token(
        id=token.id,
        bytes=token_bytes(token.id),
        logprob=token.logprob,
        text_offset=token.offset,
        top_logprobs=top_logprobs,
    )
