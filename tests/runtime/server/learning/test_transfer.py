"""A drafter passes only to a listed reader, encrypted, and only if it has the digest that was asked for."""

import random
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from specfleet_runtime.server.learning import transfer
from specfleet_runtime.server.learning.transfer import CHUNK_BYTES, DRAFTER_PATH, DrafterWeights, FetchError, Receiver


@asynccontextmanager
async def source(handler):
    app = web.Application()
    app.router.add_get(DRAFTER_PATH, handler)
    async with TestServer(app) as server:
        yield str(server.make_url(""))


def holding(weights, *readers):
    async def send(request):
        return await transfer.send(request, weights, tuple(reader.public_key for reader in readers))

    return source(send)


@pytest.mark.parametrize("size", [1, CHUNK_BYTES, 2 * CHUNK_BYTES + 1])
async def test_a_listed_reader_gets_the_weights(size):
    weights = await DrafterWeights.of(random.Random(0).randbytes(size))
    reader = Receiver()
    async with holding(weights, Receiver(), reader) as url:
        assert await reader.fetch(url, weights.digest) == weights


async def test_a_stranger_is_refused_and_under_a_readers_name_gets_nothing_that_it_can_read():
    weights = await DrafterWeights.of(b"what users wrote" * 100)
    reader = Receiver()
    stranger = Receiver()
    async with holding(weights, reader) as url, aiohttp.ClientSession(url) as session:
        with pytest.raises(FetchError, match="status 403"):
            await stranger.fetch(url, weights.digest)

        async with session.get(
            DRAFTER_PATH, params={"reader": reader.public_key, "digest": weights.digest}
        ) as response:
            assert response.status == 200
            assert b"users" not in await response.read()
        stranger.public_key = reader.public_key
        with pytest.raises(FetchError, match="not encrypted to this pod"):
            await stranger.fetch(url, weights.digest)


async def test_other_weights_than_those_asked_for_are_refused():
    wanted = await DrafterWeights.of(b"wanted")
    reader = Receiver()
    async with holding(await DrafterWeights.of(b"newer"), reader) as url:
        with pytest.raises(FetchError, match="status 404"):
            await reader.fetch(url, wanted.digest)
    async with holding(DrafterWeights(b"forged", wanted.digest), reader) as url:
        with pytest.raises(FetchError, match="another digest"):
            await reader.fetch(url, wanted.digest)


@pytest.mark.parametrize(("length", "cause"), [(2**29, "more than 256 MiB"), (1000, "no whole response")])
async def test_a_body_that_is_too_long_or_is_cut_off_is_refused(length, cause):
    async def announce_and_leave(request):
        response = web.StreamResponse()
        response.content_length = length
        await response.prepare(request)
        await response.write(b"x")
        request.transport.close()
        return response

    async with source(announce_and_leave) as url:
        with pytest.raises(FetchError, match=cause):
            await Receiver().fetch(url, "0" * 64)
