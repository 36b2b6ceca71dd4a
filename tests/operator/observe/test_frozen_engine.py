"""A runtime whose engine has frozen turns unready. The operator must still learn why."""

import asyncio
import time
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pod_model import PodModel
from specfleet_api.status import Status
from specfleet_operator.config import OperatorConfig
from specfleet_operator.decide.health.pod_faults import FROZEN_SECONDS, find_revision_fault
from specfleet_operator.observe.observer import Observer
from specfleet_operator.observe.scraper import POD_STATS, StatsScraper
from specfleet_operator.series import StatsSeries
from specfleet_operator.snapshot import Replica

NOW = 1000.0


async def test_a_pod_is_scraped_once_it_is_ready_and_still_after_it_has_turned_unready():
    stats = PodModel().stats

    async def serve_stats(_):
        return web.Response(body=POD_STATS.dump_json(stats))

    app = web.Application()
    app.add_routes([web.get("/stats", serve_stats)])
    ready = {"type": "Ready", "status": "False"}
    pod = {"metadata": {}, "spec": {}, "status": {"podIP": "127.0.0.1", "conditions": [ready]}}
    live = SimpleNamespace(pods={"pod": pod}, replicas={"pod": [pod]}, status=Status())
    async with TestServer(app) as server, aiohttp.ClientSession() as session:
        scraper = StatsScraper(session, server.port)
        observer = Observer(scraper, OperatorConfig(image="gpu", cpu_image="cpu", operator_image="operator"))
        await observer.scrape(live)
        assert scraper.series("pod").first_tried_at is None

        for status in ("True", "False"):
            ready["status"] = status
            changed_at = time.time()
            async with asyncio.timeout(60):
                while scraper.series("pod").read_at < changed_at:
                    await observer.scrape(live)
                    await asyncio.sleep(0.01)
        observer.close()


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        pytest.param({"ready": False, "ready_changed_at": NOW - 1}, "EngineHung", id="frozen"),
        pytest.param({"ready": True, "ready_changed_at": NOW - 100}, None, id="in a long step"),
        pytest.param({"ready": False, "ready_changed_at": NOW + 1}, None, id="died in a long step"),
        pytest.param({"ready": False, "ready_changed_at": NOW - 1, "num_stages": 2}, None, id="waits for a stage"),
    ],
)
def test_a_frozen_engine_counts_against_its_revision_before_the_kubelet_restarts_it(state, reason):
    stats = PodModel().stats
    stats.longest_wait = FROZEN_SECONDS + 6
    replica = Replica("pod", "r", series=StatsSeries(latest=stats, read_at=NOW), **state)
    fault = find_revision_fault([replica], NOW + 2)
    assert (fault and fault.cause.reason) == reason
