"""The gateway's side of a resumable stream."""

import json
import random
from http import HTTPStatus

import pytest

from specfleet_protocol.errors import RequestError
from specfleet_protocol.grpc.framing import frame_bytes
from specfleet_protocol.resume.wire import (
    MAX_CHECKPOINT_BYTES,
    CheckpointReader,
    MarkKind,
    broken_stream_events,
    event_mark,
    grpc_mark,
)


def event(text, is_grpc):
    return frame_bytes(text) if is_grpc else b"data: " + text + b"\n\n"


def mark(kind, checkpoint, is_grpc):
    return frame_bytes(grpc_mark(kind, checkpoint)) if is_grpc else event_mark(kind, checkpoint)


@pytest.mark.parametrize("is_grpc", [False, True])
def test_only_whole_groups_pass_wherever_a_stream_is_cut(is_grpc):
    groups = [event(b"a", is_grpc) + event(b": specfleet last ", is_grpc), b"", event(b"b", is_grpc)]
    checkpoints = [b"[1]", b"[2, 3]", b""]
    kinds = [MarkKind.MORE, MarkKind.LEAVING, MarkKind.LAST]
    parts = [group + mark(*rest, is_grpc) for group, *rest in zip(groups, kinds, checkpoints, strict=True)]
    stream = b"".join(parts)
    rng = random.Random(0)

    for cut in range(len(stream) + 1):
        num_whole = sum(len(b"".join(parts[:count])) <= cut for count in (1, 2, 3))
        reader = CheckpointReader(is_grpc)
        split = rng.randint(0, cut)
        passed = reader.feed(stream[:split]) + reader.feed(stream[split:cut])
        assert passed == b"".join(groups[:num_whole])
        assert reader.checkpoints.splitlines() == checkpoints[: min(num_whole, 2)]
        assert (reader.is_leaving, reader.is_complete) == (num_whole == 2, num_whole == 3)

        reader.restart()
        passed += b"".join(reader.feed(bytes([byte])) for byte in b"".join(parts[num_whole:]))
        assert passed == b"".join(groups)
        assert reader.is_complete
        assert reader.num_events == 3


def test_a_stream_goes_on_without_checkpoints_once_they_pass_their_limit():
    reader = CheckpointReader(is_grpc=False)
    group = event(b"a", False)
    for can_continue in (True, False, False):
        assert reader.feed(group + event_mark(MarkKind.MORE, b"1" * (MAX_CHECKPOINT_BYTES // 2))) == group
        assert reader.can_continue == can_continue
    assert reader.num_bytes == 0


def test_the_error_event_of_a_broken_response_has_the_next_sequence_number():
    reader = CheckpointReader(is_grpc=False)
    reader.feed(event(b"a", False) * 2 + event_mark(MarkKind.MORE, b"[]") + event(b"lost", False))
    events = broken_stream_events("/v1/responses", RequestError("Gone.", HTTPStatus.SERVICE_UNAVAILABLE), reader)
    body = json.loads(events.partition(b"data:")[2])
    assert (body["type"], body["code"], body["sequence_number"]) == ("error", "server_error", 2)
