"""The pool's side of the stream."""

import queue
from contextlib import contextmanager

import grpc
import pytest

from serving import fetch, until
from specfleet_protocol.v1 import pool_pb2 as pb
from specfleet_protocol.v1 import pool_pb2_grpc
from specfleet_runtime.loading.checkpoint import Checkpoint

AHEAD = 7


class RawStream:
    def __init__(self, channel, model):
        self.updates = queue.SimpleQueue()
        self.updates.put(pb.PoolUpdate(tokenizer=Checkpoint(str(model)).vocab_digest))
        self.replies = pool_pb2_grpc.DraftPoolStub(channel).Follow(iter(self.updates.get, None), timeout=120)
        self.context = next(self.replies).context

    def draft(self, remote_id, tokens, count=AHEAD, tenant=None):
        """Opens the request if it is given a tenant. Returns where the chain starts, and its tokens."""
        opening = tenant and pb.Opening(tenant=tenant, limit=400, temperature=1, top_p=1, seed=4)
        self.updates.put(
            pb.PoolUpdate(progress=[pb.Progress(id=remote_id, tokens=tokens, ahead=AHEAD, opening=opening)])
        )
        drafts = pb.Guesses()
        while len(drafts.tokens) < count:
            [more] = next(self.replies).guesses
            drafts.MergeFrom(more)
        assert drafts.id == remote_id
        assert len(drafts.tokens) == len(drafts.confidences) == count
        return drafts.basis, list(drafts.tokens)


@contextmanager
def streaming(pool, model):
    with grpc.insecure_channel(pool.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        stream = RawStream(channel, model)
        yield stream
        stream.updates.put(None)


def test_the_pool_holds_goes_on_and_rewinds_across_a_pages_edge_as_if_it_had_never_drafted(pool, model):
    with streaming(pool, model) as stream:
        text = list(range(60))
        _, first = stream.draft(1, text, tenant=b"a")
        basis, more = stream.draft(1, first[:2], count=2)
        assert basis == 60
        assert stream.draft(2, text + first[:2], tenant=b"b")[1] == first[2:] + more
        correction = [first[2], first[3] ^ 1]
        rewound = stream.draft(1, correction)
        assert rewound[0] == 64
        assert rewound == stream.draft(3, text + first[:2] + correction, tenant=b"c")


def test_a_prefix_is_shared_between_targets_but_not_between_tenants(pool, model):
    def hits(tenant):
        names = ("vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total")
        queried, found = map(pool.metric, names)
        with streaming(pool, model) as stream:
            stream.draft(0, [9] * 130, tenant=tenant)
        until(lambda: pool.metric(names[0]) > queried)
        return pool.metric(names[1]) - found

    assert [hits(tenant) for tenant in (b"x", b"x", b"y")] == [0, 128, 0]


def test_two_targets_may_give_their_requests_the_same_id(pool, model):
    with streaming(pool, model) as one, streaming(pool, model) as other:
        assert [stream.draft(0, [3] * n, tenant=b"a")[0] for stream, n in ((one, 5), (other, 9))] == [5, 9]
        assert pool.metric("specfleet_pool_targets") == 2


def test_an_id_beyond_the_draft_models_vocabulary_is_read_as_its_last(pool, model):
    with streaming(pool, model) as stream:
        assert stream.draft(1, [3, 2**32 - 1], tenant=b"a") == stream.draft(2, [3, 257], tenant=b"a")


@pytest.mark.parametrize(
    ("progress", "opening", "cause"),
    [
        ({}, None, "opened once"),
        ({"ahead": 32}, {}, "ahead is from 1 to 31"),
        ({"tokens": []}, {}, "not empty"),
        ({"tokens": [1] * 9}, {}, "short of its limit"),
        ({}, {"limit": 401}, "context is 400"),
        ({}, {"temperature": float("nan")}, "temperature"),
        ({}, {"top_p": 0}, "top_p"),
        ({}, {"min_p": -1}, "min_p"),
    ],
)
def test_a_bad_update_ends_only_its_own_stream_and_names_the_cause(pool, model, progress, opening, cause):
    if opening is not None:
        progress |= {"opening": {"limit": 10, "top_p": 1} | opening}
    with streaming(pool, model) as good, streaming(pool, model) as bad:
        bad.updates.put(pb.PoolUpdate(progress=[{"tokens": [1], "ahead": 1} | progress]))
        with pytest.raises(grpc.RpcError, match=cause) as refusal:
            next(bad.replies)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert good.draft(0, [1], tenant=b"a")


def test_a_pool_has_the_probes_of_a_runtime_and_no_http_api(pool):
    assert [fetch(pool.admin + path)[0] for path in ("/live", "/health", "/stats")] == [200] * 3
    assert "HTTP" not in pool.log
