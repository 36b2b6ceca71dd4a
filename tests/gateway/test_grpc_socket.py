"""The router's own HTTP/2 server, against h2, which refuses any frame that breaks the protocol or a window."""

import asyncio
import random
import struct

from h2.connection import H2Connection
from h2.events import DataReceived, StreamEnded, TrailersReceived
from h2.settings import SettingCodes
from hypothesis import given
from hypothesis import strategies as st

from fuzzing import cut, damaged, fuzz
from specfleet_gateway.grpc_socket import STREAM_WINDOW, Connection
from specfleet_protocol.wire import frame

HEADERS = [(":method", "POST"), (":scheme", "http"), (":authority", "router"), (":path", "/Process")]
SIZES = st.sampled_from([0, 1, 5, 300, 2**14 - 5, 2**14, 2**16, 2**17])


class Peer:
    """Envoy's part, and the transport between the two. The server echoes each message."""

    def __init__(self, window=2**16 - 1, seed=0):
        self.client, self.server, self.random = H2Connection(), Connection(self._echo), random.Random(seed)
        self.written, self.closed, self.running = bytearray(), False, 0
        self.unsent, self.echoed, self.statuses = {}, {}, {}
        self.client.initiate_connection()
        self.client.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
        self.server.connection_made(self)

    def write(self, data):
        self.written += data

    def is_closing(self):
        return self.closed

    def abort(self):
        self.closed = True

    async def _echo(self, call):
        self.running += 1
        try:
            while (message := await call.read()) is not None:
                await call.write(bytes(message))
            return True
        finally:
            self.running -= 1

    def call(self, data):
        self.client.send_headers(id := self.client.get_next_available_stream_id(), HEADERS)
        self.unsent[id], self.echoed[id] = bytearray(data), bytearray()
        return id

    async def turn(self, reading=True):
        """Sends a frame of each call, cut anywhere, and takes what has come back."""
        for id, data in list(self.unsent.items()):
            padding = self.random.choice([None, 0, 9])
            if (room := min(self.client.local_flow_control_window(id), 2**14) - 10) > 0:
                size = self.random.choice([room, room, self.random.randint(0, room)])
                self.client.send_data(id, bytes(data[:size]), end_stream=size >= len(data), pad_length=padding)
                del data[:size]
                if not data:
                    del self.unsent[id]
        data = self.client.data_to_send()
        edge = self.random.randint(0, self.random.choice([min(len(data), 30), len(data)]))
        for piece in (data[:edge], data[edge:]):
            self.server.data_received(piece)
        await asyncio.sleep(0)
        answer, self.written = bytes(self.written), bytearray()
        for event in self.client.receive_data(answer):
            if isinstance(event, DataReceived):
                self.echoed[event.stream_id] += event.data
                if reading:
                    self.client.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, TrailersReceived):
                self.statuses[event.stream_id] = dict(event.headers)[b"grpc-status"]
            else:
                assert not isinstance(event, StreamEnded) or event.stream_id in self.statuses


@fuzz(25)
@given(
    st.lists(st.lists(SIZES, max_size=3), min_size=1, max_size=4),
    st.sampled_from([4000, 2**16 - 1, 2**20]),
    st.integers(0, 2**32),
    st.booleans(),
)
async def test_interleaved_calls_come_back_whole_however_they_are_framed_and_cut(calls, window, seed, with_a_reset):
    peer = Peer(window, seed)
    await peer.turn()
    sent = [b"".join(frame(peer.random.randbytes(size)) for size in sizes) for sizes in calls]
    ids = list(map(peer.call, sent))
    if with_a_reset:
        left = peer.call(frame(bytes(2**17)))
        await peer.turn()
        peer.client.reset_stream(left)
        peer.client.ping(b"12345678")
        del peer.unsent[left]
    for _ in range(5000):
        await peer.turn()
        if len(peer.statuses) == len(ids) and not peer.running:
            break
    assert [(peer.echoed[id], peer.statuses[id]) for id in ids] == [(data, b"0") for data in sent]
    assert not peer.running


async def test_a_message_larger_than_the_window_passes_and_a_call_that_is_not_read_is_held_to_it():
    peer = Peer()
    id = peer.call(data := frame(bytes(3 * STREAM_WINDOW)))
    while id not in peer.statuses:
        await peer.turn()
    assert peer.echoed[id] == data
    id = peer.call(frame(bytes(2**14)) * 640)
    for _ in range(500):
        await peer.turn(reading=False)
    assert len(peer.unsent[id]) > 10 * 2**20 - 2 * STREAM_WINDOW
    peer.server.connection_lost(None)


FRAMES = st.builds(
    lambda kind, flags, id, payload: struct.pack(">IBI", len(payload) << 8 | kind, flags, id) + payload,
    st.integers(0, 10),
    st.sampled_from([0, 1, 4, 8, 9, 255]),
    st.sampled_from([0, 1, 3, 2**31 + 1]),
    st.binary(max_size=13),
)


@fuzz(150)
@given(st.lists(FRAMES, max_size=6), st.data())
async def test_frames_that_make_no_sense_raise_nothing_and_leave_no_call_behind(frames, data):
    peer, before = Peer(), asyncio.all_tasks()
    peer.client.send_data(peer.call(b""), frame(b"hello"))
    stream = peer.client.data_to_send() + b"".join(frames)
    for piece in data.draw((st.just(stream) | damaged(stream)).flatmap(cut)):
        if not peer.closed:
            peer.server.data_received(piece)
            await asyncio.sleep(0)
    calls = asyncio.all_tasks() - before
    peer.server.connection_lost(None)
    ends = await asyncio.gather(*calls, return_exceptions=True)
    assert not peer.running and not any(isinstance(end, Exception) for end in ends)
