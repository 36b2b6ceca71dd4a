from types import SimpleNamespace

from specfleet_protocol.errors import RequestError
from specfleet_protocol.resume.wire import MarkKind, event_mark
from specfleet_runtime.server.ports.resuming import StreamMarker


def test_a_full_pod_leaves_a_stream_to_another_only_once_it_has_a_checkpoint():
    state = SimpleNamespace(stopping=False, require_service=lambda: SimpleNamespace(fingerprint="same"))
    options = SimpleNamespace(writes_checkpoints=True, checkpoints=(), nonce="3" * 32, created=0)
    marker = StreamMarker(state, SimpleNamespace(resume=options), SimpleNamespace(completions=[]), event_mark)
    full = RequestError("The server is full.", 429, code="server_full")
    assert marker.after_error(full) == event_mark(MarkKind.LAST)
    marker.after_deltas([], None)
    assert marker.after_error(full) == b""
    assert marker.after_error(RequestError("Any pod would say so.")) == event_mark(MarkKind.LAST)
