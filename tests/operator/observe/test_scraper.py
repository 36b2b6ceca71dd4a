import asyncio
import contextlib
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pod_model import Behaviour, PodModel
from specfleet_api.stats import DrafterSharing
from specfleet_operator.observe.scraper import MAX_RESPONSE_BYTES, POD_STATS, StatsScraper
from specfleet_operator.series import MAX_INTERVALS, StatsSeries, total_since

BODY = POD_STATS.dump_json(PodModel().stats)


def with_sharing(**fields):
    return POD_STATS.dump_json(replace(PodModel().stats, sharing=DrafterSharing(lineage="a", **fields)))


@contextlib.asynccontextmanager
async def scraping(handler):
    async def elsewhere(_):
        return web.Response(body=BODY)

    app = web.Application()
    app.add_routes([web.get("/stats", handler), web.get("/elsewhere", elsewhere)])
    async with TestServer(app) as server, aiohttp.ClientSession() as session:
        yield StatsScraper(session, server.port)


def scrape_tasks():
    return [task for task in asyncio.all_tasks() if task.get_coro().__qualname__ == "StatsScraper._scrape_pod"]


@pytest.mark.parametrize(
    ("response", "is_read"),
    [
        ({"body": BODY}, True),
        ({"body": BODY[:-1] + b', "from_a_newer_runtime": 1}'}, True),
        ({"body": BODY, "status": 503}, False),
        ({"body": b"<html>"}, False),
        ({"body": with_sharing(public_key="0" * 64, drafter="1" * 64)}, True),
        ({"body": with_sharing(public_key="0" * 65, drafter="")}, False),
        ({"body": with_sharing(public_key="0" * 64, drafter="../x")}, False),
        ({"body": BODY + b" " * MAX_RESPONSE_BYTES}, False),
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, False),
    ],
)
async def test_only_a_pods_own_well_formed_response_is_used(response, is_read):
    async def stats(_):
        return web.Response(**response)

    async with scraping(stats) as scraper:
        await scraper.scrape({"pod": "127.0.0.1"})
        await asyncio.gather(*scrape_tasks())
        assert (scraper.series("pod").latest is not None) == is_read


async def test_a_pod_that_hangs_is_scraped_once_and_leaves_no_task_when_it_goes():
    released = asyncio.Event()

    async def stats(_):
        await released.wait()
        return web.Response(body=BODY)

    async with scraping(stats) as scraper:
        for _ in range(2):
            await scraper.scrape({"pod": "127.0.0.1"})
        (reading,) = scrape_tasks()
        scraper.retain(set())
        await asyncio.wait([reading])
        assert reading.cancelled()
        released.set()


def test_a_series_keeps_its_totals_in_bounded_memory_and_recent_intervals_unmerged():
    model = PodModel()
    series = StatsSeries().after_reading(model.reading(), 0)
    for tick in range(1, 1201):
        model.run(0.5, Behaviour(), traffic=True)
        series = series.after_reading(model.reading(), tick / 2)
    assert len(series.intervals) == MAX_INTERVALS
    assert total_since([series], 0).histogram("time_per_token") == model.stats.time_per_token.counts
    assert len(series.traffic_since(597)) == 6


def test_a_restarted_runtime_starts_a_new_count():
    old = PodModel(seed=1)
    new = PodModel(seed=2)
    old.run(10, Behaviour(), traffic=True)
    new.run(1, Behaviour(), traffic=True)
    series = StatsSeries().after_reading(old.reading(), 0).after_reading(new.reading(), 1)
    new.run(1, Behaviour(), traffic=True)
    assert total_since([series.after_reading(new.reading(), 2)], 0).probes.count == 50
