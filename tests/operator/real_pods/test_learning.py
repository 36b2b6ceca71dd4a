"""The real operator and real runtime processes under a real API server, with a tiny model."""

import asyncio
import contextlib
import itertools
import secrets

import aiohttp
import pytest

from process_kubelet import ProcessKubelet
from serving import fetch
from specfleet_api.refusals import digest_of, fingerprint
from specfleet_api.resource import PLURAL
from specfleet_checks.client import Client
from specfleet_operator.kube.client import KubeClient
from specfleet_operator.observe.scraper import POD_STATS
from tenant import Tenant

pytestmark = pytest.mark.slow

OPEN_KEY = "open"
PRIVATE_KEY = "private"
PINNED_K = {"allowedK": [3]}
LEARNING = PINNED_K | {"learning": {"excludedKeys": [fingerprint(digest_of(PRIVATE_KEY))]}}
SEEDS = itertools.count(100)


@pytest.fixture
async def tenant(plane, operator, api, namespace, tmp_path):
    async with ProcessKubelet(KubeClient(api, namespace), tmp_path) as kubelet:
        tenant = Tenant(plane, namespace, kubelet.kube, kubelet, plane.log_from_now())
        yield tenant
        await tenant.kube.delete(PLURAL)
    assert " ERROR " not in tenant.log()


def stats_of(process):
    return POD_STATS.validate_json(fetch(f"{process.runtime.admin}/stats")[1])


async def answers(process, seeds, key=PRIVATE_KEY):
    """They are short and each has a salt of its own, so the default drafter is of little use."""
    options = {"max_tokens": 32, "temperature": 0.1, "ignore_eos": True}
    async with Client(f"http://{process.address}:8000", api_key=key) as client:
        texts = (client.text(str(seed), seed=seed, cache_salt=secrets.token_hex(), **options) for seed in seeds)
        return await asyncio.gather(*texts)


async def answers_and_accepted(process):
    before = sum(stats_of(process).engine.accepted_by_depth)
    texts = await answers(process, range(16))
    return texts, sum(stats_of(process).engine.accepted_by_depth) - before


@contextlib.asynccontextmanager
async def traffic(process, key):
    async def send():
        while True:
            await answers(process, itertools.islice(SEEDS, 16), key)
            await asyncio.sleep(1)

    async with asyncio.TaskGroup() as group:
        task = group.create_task(send())
        yield
        task.cancel()


async def wait_until_all_use_the_drafter(tenant):
    def all_use_it(status):
        processes = tenant.kubelet.processes.values()
        if not (
            status.learning.replicas == 2 == len(processes) and all("Ready in" in p.runtime.log for p in processes)
        ):
            return False
        return all(stats_of(process).engine.learning.drafter == status.learning.drafter for process in processes)

    return await tenant.wait_for_status(all_use_it)


async def test_running_pods_learn_a_drafter_and_keep_it_through_the_loss_of_either_and_no_answer_changes(tenant, tiny):
    keys = {"name": "runtime", "env": [{"name": "SPECFLEET_API_KEY", "value": f"{OPEN_KEY},{PRIVATE_KEY}"}]}
    model = {"name": str(tiny), "kvCache": {"size": "32Mi"}}
    spec = {"model": model, "gpus": 0, "replicas": 2, "podTemplate": {"spec": {"containers": [keys]}}}
    processes = tenant.kubelet.processes
    await tenant.apply(**spec, speculation=PINNED_K)
    revision = (await tenant.wait_for_status(lambda status: status.ready_replicas == 2)).stable_revision
    learner_name, other_name = sorted(processes)
    learner, other = processes[learner_name], processes[other_name]
    expected, accepted_before = await answers_and_accepted(other)

    # The pods were started without learning. The tenant who is left out teaches them nothing.
    await tenant.apply(**spec, speculation=LEARNING)
    async with traffic(learner, PRIVATE_KEY):
        await tenant.wait_for_status(lambda status: status.learning.learner == learner_name)
        await tenant.eventually(
            lambda: asyncio.to_thread(stats_of, learner), lambda s: s.engine.learning.mode == "train"
        )
    await answers(learner, range(16))
    assert stats_of(learner).engine.learning.num_samples == 0

    async with traffic(learner, OPEN_KEY):
        assert "tokens that it had not trained on" in await tenant.wait_for_event("DrafterImproved")
    status = await wait_until_all_use_the_drafter(tenant)
    assert (status.stable_revision, learner.restarts, other.restarts) == (revision, 0, 0)
    texts, accepted = await answers_and_accepted(other)
    assert texts == expected
    assert accepted > accepted_before
    assert stats_of(other).engine.learning.train_seconds == 0

    # A client's key opens it on neither port.
    query = {"digest": status.learning.drafter, "reader": stats_of(other).sharing.public_key}
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {OPEN_KEY}"}) as session:
        async with session.get(f"{learner.runtime.url}/drafter", params=query) as response:
            assert response.status == 404
        async with session.get(f"{learner.runtime.admin}/drafter", params=query | {"reader": "1" * 64}) as response:
            assert response.status == 403

    await tenant.kube.delete(f"pods/{learner_name}")
    await tenant.wait_for_status(lambda status: learner_name not in processes)
    await wait_until_all_use_the_drafter(tenant)
    (successor,) = (process for process in processes.values() if process is not other)
    assert f"from http://{other.address}:8001" in successor.runtime.log

    for process in processes.values():
        process.crash()
    await tenant.wait_for_status(lambda status: successor.restarts and other.restarts and other.runtime)
    await wait_until_all_use_the_drafter(tenant)
    assert "from the volume" in other.runtime.log
    assert await answers(successor, range(16)) == expected

    await tenant.apply(**spec, speculation=PINNED_K)
    await tenant.wait_for_status(
        lambda status: not any(stats_of(p).engine.learning.drafter for p in processes.values())
    )
    await tenant.wait_for_status(lambda status: not list(tenant.kubelet.folder.glob(f"{other_name}/**/learned-*")))
    events = await tenant.kube.list_objects("events")
    assert "DrafterLost" not in {event["reason"] for event in events}
