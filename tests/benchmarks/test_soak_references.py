"""The soak's check of a sampled stream whose seed it never learns, against a real server."""

from urllib.parse import urlsplit

import pytest

import tiny_model
from serving import Server
from soak import cases, clients, references
from soak.clients import SoakRequest
from soak.responses import ReceivedResponse, RequestEnding, classify


@pytest.mark.slow
async def test_a_stream_with_no_seed_passes_whole_and_fails_if_spliced_from_two(tmp_path):
    case = cases.UNSEEDED[0]
    model = tiny_model.write(tmp_path / "model", max_position_embeddings=1024)
    with Server(tmp_path, model, "--kv-cache-size", "8Mi") as server:
        url = urlsplit(server.ready().url)
        first, second = ReceivedResponse(), ReceivedResponse()
        async with clients.http_connection(url.hostname, url.port) as send:
            await send(SoakRequest(case.fields), first)
            await send(SoakRequest(case.fields), second)

        reference = await references.score(url.hostname, case, first.token_ids, url.port)
        assert classify(first, reference) is RequestEnding.ANSWERED

        # This is what a client would get if a second pod began again, and the gateway skipped what had been sent.
        token_ids = first.token_ids[:300] + second.token_ids[300:]
        reference = await references.score(url.hostname, case, token_ids, url.port)
        logprobs = first.choices[0].logprobs[:300] + second.choices[0].logprobs[300:]
        spliced = ReceivedResponse(completion_tokens=len(token_ids))
        spliced.add(0, reference.choices[0].text, logprobs, "length")
        assert classify(spliced, reference) is RequestEnding.WRONG
