import pytest

from specfleet_protocol.preamble import skip_preamble

PREAMBLE = (
    b": keep-alive\n\n"
    b'data: {"choices":[],"prompt_filter_results":[{}]}\n\n'
    b'data: {"choices":[{"index":1,"delta":{"role":"assistant","content":""},"finish_reason":null}]}\r\n\r\n'
    b'event: response.created\ndata: {"type":"response.created"}\n\n'
)


@pytest.mark.parametrize(
    "data",
    [
        b'{"choices":[{"index":0,"text":"a"}]}',
        b'{"choices":[{"delta":{"role":"assistant","reasoning_content":"a"}}]}',
        b'{"choices":[{"delta":{"tool_calls":[{"index":0}]}}]}',
        b'{"choices":[{"delta":{},"finish_reason":"stop"}]}',
        b'{"choices":[{"text":"","token_ids":[0]}]}',
        b'{"choices":[{"delta":null}]}',
        b'{"error":{"type":"server_error"}}',
        b'{"type":"content_block_delta"}',
        b"[DONE]",
        b"[]",
    ],
)
def test_the_preamble_ends_at_a_token_an_error_or_anything_unknown(data):
    rest = b"data: " + data + b"\n\n" + PREAMBLE
    assert skip_preamble(PREAMBLE + rest) == rest


def test_a_preamble_alone_leaves_nothing():
    assert skip_preamble(PREAMBLE) == b""
