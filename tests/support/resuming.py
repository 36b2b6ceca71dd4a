"""Plays the gateway's part in a resumable stream, and reduces a stream to what does not depend on its grouping."""

import json
from dataclasses import dataclass

import grpc

from specfleet_protocol.grpc import GENERATE_PATH
from specfleet_protocol.grpc.framing import frame_bytes, frame_message, take_messages
from specfleet_protocol.resume.wire import CHECKPOINTS_HEADER, NONCE_HEADER, CheckpointReader, continuation
from specfleet_protocol.v1 import inference_pb2 as pb

JOINED_FIELDS = {"text", "content", "reasoning_content", "arguments", "thinking", "partial_json", "delta"}


@dataclass
class Cut:
    """What a gateway has passed on and has kept, after some mark."""

    sent: bytes
    checkpoints: bytes


@dataclass
class ResumableRequest:
    path: str
    fields: dict
    nonce: str

    @property
    def is_grpc(self):
        return self.path == GENERATE_PATH

    def headers_and_body(self, checkpoints=b""):
        if self.is_grpc:
            body = frame_message(pb.GenerateRequest(**self.fields))
        else:
            body = json.dumps(self.fields | {"stream": True}).encode()
        headers, body = continuation(self.path, body, checkpoints)
        return headers | {NONCE_HEADER: self.nonce, CHECKPOINTS_HEADER: "1"}, body

    async def parts(self, session, server, checkpoints=b""):
        """The response's events and marks, one at a time."""
        headers, body = self.headers_and_body(checkpoints)
        if self.is_grpc:
            async with grpc.aio.insecure_channel(server.grpc) as channel:
                messages = take_messages(bytearray(body), "")
                async for message in channel.stream_stream(self.path)(messages, metadata=tuple(headers.items())):
                    yield frame_bytes(message)
            return
        async with session.post(server.url + self.path, data=body, headers=headers) as response:
            assert response.status == 200, await response.text()
            rest = b""
            async for chunk in response.content.iter_any():
                *events, rest = (rest + chunk).split(b"\n\n")
                for event in events:
                    yield event + b"\n\n"

    async def cuts(self, session, server, after=None):
        """Runs the stream to its end, which is the last cut."""
        cuts = [after or Cut(b"", b"")]
        reader = CheckpointReader(self.is_grpc)
        reader.checkpoints += cuts[0].checkpoints
        async for part in self.parts(session, server, cuts[0].checkpoints):
            sent = reader.feed(part)
            if reader.is_complete or reader.checkpoints != cuts[-1].checkpoints:
                cuts.append(Cut(cuts[-1].sent + sent, bytes(reader.checkpoints)))
        assert reader.is_complete
        return cuts[1:]

    def answer(self, stream):
        """Every field of every event, with the deltas of one thing joined."""
        if self.is_grpc:
            return _joined_replies(stream)
        lines = [line.removeprefix(b"data: ") for line in stream.split(b"\n") if line.startswith(b"data: ")]
        if "completions" not in self.path:
            return _joined_events([json.loads(line) for line in lines])
        assert lines.pop() == b"[DONE]"
        return _joined_chunks([json.loads(line) for line in lines])


def _joined_replies(stream):
    choices = {}
    for message in take_messages(bytearray(stream), ""):
        reply = pb.GenerateReply.FromString(message)
        fields = {field.name: value for field, value in reply.ListFields()}
        if "usage" in fields:
            choices["usage"] = fields.pop("usage")
        for name in ("logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids"):
            fields[name] = list(fields.get(name, ()))
        fields["tool_calls"] = [
            {"index": call.index, "arguments": call.arguments} | ({"id": call.id, "name": call.name} if call.id else {})
            for call in reply.tool_calls
        ]
        _join(choices.setdefault(reply.index, {}), fields)
    return choices


def _joined_chunks(chunks):
    answer = {"choices": {}}
    for chunk in chunks:
        for choice in chunk.pop("choices"):
            joined = answer["choices"].setdefault(choice["index"], {})
            assert ("role" in choice.get("delta", {})) == ("delta" in choice and not joined)
            _join(joined, choice)
        _join(answer, chunk)
    return answer


def _joined_events(events):
    joined = []
    for number, event in enumerate(events):
        assert event.pop("sequence_number", number) == number
        if event["type"] == "message_start":
            del event["message"]["usage"]["output_tokens"]  # This is the size of the first group.
        if joined and _delta_kind(event) and _delta_kind(event) == _delta_kind(joined[-1]):
            _join(joined[-1], event)
        else:
            joined.append(event)
    return joined


def _delta_kind(event):
    """It is False for an event that is no delta."""
    if event["type"] == "content_block_delta":
        return event["delta"]["type"]
    return event["type"].endswith(".delta") and event["type"]


def _join(joined, more):
    """Texts and lists grow. Any other field must be the same wherever it appears."""
    for name, value in more.items():
        if value is None or value == "":
            continue
        if isinstance(value, dict):
            _join(joined.setdefault(name, {}), value)
        elif name == "tool_calls":
            for call in value:
                calls = joined.setdefault(name, {})
                assert ("id" in call) == (call["index"] not in calls)
                _join(calls.setdefault(call["index"], {}), call)
        elif isinstance(value, list) or name in JOINED_FIELDS:
            joined[name] = joined.get(name, value[:0]) + value
        else:
            assert joined.setdefault(name, value) == value, name
