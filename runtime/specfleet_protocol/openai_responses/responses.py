"""Encodes a completion as a response of the Responses API, or as the events that build one up."""

from collections.abc import Iterator, Sequence

from pydantic_core import to_json

from specfleet_protocol.blocks import Block, BlockEvent, BlockSplitter
from specfleet_protocol.errors import RequestError
from specfleet_protocol.http_endpoint import Json, named_event
from specfleet_protocol.openai.responses import error_body, metrics_field, token_logprobs
from specfleet_protocol.openai_responses.items import ID_PREFIXES
from specfleet_protocol.openai_responses.requests import ResponsesGeneration
from specfleet_protocol.openai_responses.tools import CUSTOM_INPUT
from specfleet_protocol.outputs import CompletionDelta, OutputToken, TokenBytes, TokenizationResult, Usage
from specfleet_protocol.validation.schemas import parse_partial_arguments


class ResponsesEncoder:
    """Each block of the completion is one item of the response's `output`."""

    def __init__(self, request: ResponsesGeneration, model: str, token_bytes: TokenBytes) -> None:
        self._id_digits = request.resume.random_digits("response")
        self.response_id = f"resp_{self._id_digits}"
        self._tools = request.tools
        created = request.resume.created
        self._head = {"id": self.response_id, "object": "response", "created_at": created, "model": model}
        self._echoed_fields = request.echoed_fields
        self._splitter = BlockSplitter()
        self._logprobs = _TextLogprobs(token_bytes)
        self._is_cut_off = False
        self._num_events = 0

    def encode_response(self, completions: Sequence[CompletionDelta], usage: Usage) -> bytes:
        for completion in completions:
            list(self._item_events(completion))
        return to_json(self._finished_response(usage))

    def encode_events(self, deltas: Sequence[CompletionDelta], usage: Usage | None) -> bytes:
        """Nothing is sent before the first token, so that a gateway can still try another pod until then."""
        events: list[Json] = []
        if not self._num_events:
            response = self._response("in_progress")
            events += [{"type": f"response.{phase}", "response": response} for phase in ("created", "in_progress")]
        for delta in deltas:
            events += self._item_events(delta)
        if usage:
            response = self._finished_response(usage)
            events.append({"type": f"response.{response['status']}", "response": response})
        return self._encode(events)

    def skip_events(self, deltas: Sequence[CompletionDelta]) -> None:
        self.encode_events(deltas, usage=None)

    def encode_error_events(self, error: RequestError) -> bytes:
        """Some clients look for the error in one of these events, and some in the other."""
        event = error_event(error)
        failed = self._response("failed") | {"error": {"code": event["code"], "message": error.message}}
        return self._encode([event, {"type": "response.failed", "response": failed}])

    def _encode(self, events: list[Json]) -> bytes:
        encoded = []
        for event in events:
            encoded.append(named_event(event | {"sequence_number": self._num_events}))
            self._num_events += 1
        return b"".join(encoded)

    def _response(self, status: str) -> Json:
        state: Json = {"status": status, "error": None, "incomplete_details": None, "output": [], "usage": None}
        return {**self._head, **state, "store": False, **self._echoed_fields}

    def _finished_response(self, usage: Usage) -> Json:
        response = self._response("incomplete" if self._is_cut_off else "completed")
        response["output"] = [self._item(block, is_done=True) for block in self._splitter.blocks]
        response["usage"] = _usage(usage)
        if self._is_cut_off:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response | metrics_field(usage)

    def _item_events(self, delta: CompletionDelta) -> Iterator[Json]:
        self._is_cut_off = delta.finish_reason == "length"
        self._logprobs.push(delta)
        for event in self._splitter.push(delta):
            place = {"output_index": event.block.index}
            if event.phase == "start":
                yield {"type": "response.output_item.added", **place, "item": self._item(event.block, is_done=False)}

            is_call = event.block.kind == "tool_call"
            for inner in self._call_events(event) if is_call else self._text_events(event):
                yield {**inner, **place, "item_id": self._item_id(event.block)}

            if event.phase == "stop":
                yield {"type": "response.output_item.done", **place, "item": self._item(event.block, is_done=True)}

    def _text_events(self, event: BlockEvent) -> Iterator[Json]:
        """An item of reasoning or of text has one part."""
        block = event.block
        if event.phase == "start":
            yield {"type": "response.content_part.added", "content_index": 0, "part": self._part(block)}
        elif event.phase == "delta" and block.kind == "reasoning":
            yield {"type": "response.reasoning_text.delta", "content_index": 0, "delta": event.piece}
        elif event.phase == "delta":
            logprobs = self._logprobs.take_for(block)
            yield {"type": "response.output_text.delta", "content_index": 0, "delta": event.piece, "logprobs": logprobs}
        else:
            part = self._part(block)
            whole: Json = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield {"type": f"response.{part['type']}.done", "content_index": 0, **whole}
            yield {"type": "response.content_part.done", "content_index": 0, "part": part}

    def _call_events(self, event: BlockEvent) -> Iterator[Json]:
        """A custom tool's input is sent in one piece, since it has to be taken out of the arguments."""
        block = event.block
        is_custom = self._tools[block.name].is_custom
        if is_custom and event.phase == "stop":
            yield {"type": "response.custom_tool_call_input.delta", "delta": _custom_input(block)}
            yield {"type": "response.custom_tool_call_input.done", "input": _custom_input(block)}
        elif not is_custom and event.phase == "delta":
            yield {"type": "response.function_call_arguments.delta", "delta": event.piece}
        elif event.phase == "stop":
            name = self._tools[block.name].name
            yield {"type": "response.function_call_arguments.done", "name": name, "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._id_digits}{block.index:02x}"

    def _item(self, block: Block, is_done: bool) -> Json:
        status = "in_progress"
        if is_done:
            status = "incomplete" if block.is_cut_off else "completed"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "tool_call":
            return item | self._call_fields(block)

        content = [self._part(block)] if is_done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._logprobs.all_of(block)}

    def _call_fields(self, block: Block) -> Json:
        tool = self._tools[block.name]
        fields = {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.is_custom:
            return fields | {"type": "custom_tool_call", "input": _custom_input(block)}
        return fields | {"type": "function_call", "arguments": block.text}


class _TextLogprobs:
    """Keeps the log-probabilities of the tokens of text. Those of reasoning and of calls have no place in this API."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._num_tokens = 0
        self._num_text_chars = 0
        self._waiting: list[OutputToken] = []  # Their text has not been sent yet.
        self._by_block: dict[int, list[Json]] = {}

    def push(self, delta: CompletionDelta) -> None:
        tokens = delta.tokens or ()
        self._waiting += tokens[max(delta.usage.reasoning_tokens - self._num_tokens, 0) :]
        self._num_tokens += len(tokens)
        self._num_text_chars += len(delta.text)

    def take_for(self, block: Block) -> list[Json]:
        ready = [token for token in self._waiting if token.offset < self._num_text_chars]
        del self._waiting[: len(ready)]
        entries = [token_logprobs(token, self._token_bytes) for token in ready]
        self._by_block.setdefault(block.index, []).extend(entries)
        return entries

    def all_of(self, block: Block) -> list[Json]:
        return list(self._by_block.get(block.index, ()))


def error_event(error: RequestError) -> Json:
    """It has no sequence number yet."""
    body = error_body(error)
    code = error.code or body["error"]["type"]
    return {"type": "error", **body, "code": code, "message": error.message, "param": error.param}


def _custom_input(block: Block) -> str:
    return str(parse_partial_arguments(block.text).get(CUSTOM_INPUT, ""))


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def input_tokens_body(result: TokenizationResult) -> Json:
    return {"object": "response.input_tokens", "input_tokens": len(result.token_ids)}
