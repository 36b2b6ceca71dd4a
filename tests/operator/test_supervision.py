"""The parts that keep the process honest, run in this process against a real API server."""

import asyncio
import secrets

import aiohttp
import pytest

from control_plane import StandIns, resource
from specfleet_api.resource import PLURAL
from specfleet_operator import lease, metrics
from specfleet_operator.act.actor import Actor
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.kube import ApiError, Kube
from specfleet_operator.labels import deployment_of
from specfleet_operator.observe import scraper
from specfleet_operator.watches import Watches
from specfleet_operator.worker import Workers


@pytest.fixture
async def workers(api):
    async with aiohttp.ClientSession() as session:
        workers = Workers(api, session, RuntimeConfig(image="cuda", cpu_image="cpu"))
        yield workers
        await workers.stop()


async def create(kube, name):
    await kube.create(PLURAL, resource(name, replicas=0))


def tasks_of(*classes):
    return [task for task in asyncio.all_tasks() if task.get_coro().__qualname__.partition(".")[0] in classes]


async def test_a_hundred_resources_deleted_during_scrapes_all_go_and_leave_no_task(
    api, namespace, workers, monkeypatch
):
    monkeypatch.setattr(scraper, "TIMEOUT", aiohttp.ClientTimeout())  # so that only the deletion can end a reading
    kube, names = Kube(api, namespace), [f"chat-{n}" for n in range(100)]
    pods = StandIns(kube)
    for name in names:
        await kube.create(PLURAL, resource(name))
        workers.wake(namespace, name, start=True)
    async with asyncio.timeout(240):
        while len(tasks_of("Scraper")) < 100:
            for pod in await kube.select("pods", ""):
                if (name := pod["metadata"]["name"]) not in pods.silent:
                    pods.silent.add(name)
                    await pods.tend(pod, 0)
                    workers.wake(namespace, deployment_of(pod["metadata"]))
            await asyncio.sleep(0.5)
        await kube.delete(PLURAL)
        assert await kube.metadata(PLURAL) == []
        for name in names:
            workers.wake(namespace, name)
        await asyncio.wait(tasks_of("Workers", "Scraper"))
    assert (len(workers), tasks_of("Workers", "Scraper"), metrics.DEPLOYMENTS.reports) == (0, [], {})
    pods.silent.clear()
    await asyncio.gather(*(runner.cleanup() for runner in pods.runners))


async def test_a_watch_that_misses_an_edit_ends_the_process_and_the_edit_is_picked_up(api, namespace, workers):
    kube = Kube(api, namespace)
    audit = asyncio.create_task(Watches(api, workers, [namespace]).audit(period=0.1))
    assert not (await asyncio.wait([audit], timeout=0.5))[0]
    await create(kube, "chat")
    await asyncio.wait_for(audit, 30)
    assert len(workers) == 1
    await kube.delete(PLURAL)


async def test_a_recorded_transition_is_counted_though_the_rest_of_its_round_fails(
    api, namespace, workers, monkeypatch
):
    failed = asyncio.Event()

    async def fail(_):
        failed.set()
        raise ApiError(409, "it changed meanwhile")

    monkeypatch.setattr(Actor, "act", fail)
    await create(kube := Kube(api, namespace), "chat")
    workers.wake(namespace, "chat", start=True)
    await asyncio.wait_for(failed.wait(), 120)
    assert metrics.DEPLOYMENTS.reports[namespace, "chat"].events["RolloutStarted"] == 1
    await kube.delete(PLURAL)


async def test_a_leader_whose_lease_is_taken_stops_leading(api, namespace, monkeypatch):
    monkeypatch.setattr(lease, "DEADLINE", 1)
    monkeypatch.setattr(lease, "RETRY", 0.1)
    kube, usurper = Kube(api, namespace), secrets.token_hex()
    held = lease.Lease(kube, "first")
    await held.acquire()
    await kube.patch(f"leases/{lease.NAME}", {"spec": {"holderIdentity": usurper}})
    await asyncio.wait_for(held.keep(), 30)
    await held.release()
    assert (await kube.get(f"leases/{lease.NAME}"))["spec"]["holderIdentity"] == usurper
