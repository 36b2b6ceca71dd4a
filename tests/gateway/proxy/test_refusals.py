"""What the operator relies on when it compares two revisions' refusals behind a real gateway."""

from collections import Counter
from urllib.parse import urlsplit

import aiohttp

from gateways import FakeUpstream, Gateway, revision
from specfleet_api.refusals import digest_of, fingerprint
from specfleet_operator.observe.scraper import StatsScraper


def test_a_client_that_alternates_good_and_bad_requests_sends_bad_ones_to_both_revisions(gateway, start):
    stable, canary = (revision(start(FakeUpstream(key="sk-right")), weight=50) for _ in range(2))
    gateway.set_routes(stable, canary)
    refused = Counter()
    for _ in range(40):
        assert gateway.ask(headers={"Authorization": "Bearer sk-right"}).status == 200
        refused[gateway.ask().route] += 1
    assert set(refused) == {stable.name, canary.name}


async def test_the_operator_reads_which_keys_the_gateway_refused(start, pod):
    gateway = start(Gateway("--backend", pod.url, environment={"SPECFLEET_API_KEY": "sk-kept"})).ready()
    statuses = [
        gateway.ask(headers={"Authorization": f"Bearer {key}"}).status for key in ("sk-kept", "sk-gone", "sk-gone")
    ]
    assert statuses == [200, 401, 401]
    async with aiohttp.ClientSession() as session:
        (stats,) = await StatsScraper(session, urlsplit(gateway.admin).port).scrape_gateways(["127.0.0.1"])
    assert stats.refused == {fingerprint(digest_of("sk-gone")): 2}
