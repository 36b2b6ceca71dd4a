"""One task for each resource, which observes, decides and acts until the resource is gone."""

import asyncio
import contextlib
import logging
import random
import time

import aiohttp
from kubernetes.aio.client import ApiClient

from specfleet_operator.act.actor import Actor, Refusals
from specfleet_operator.config import RuntimeConfig
from specfleet_operator.decide.decision import FAST, decide
from specfleet_operator.kube import FAILURES, ApiError, Kube
from specfleet_operator.observe.observer import Objects, Observer, fetch
from specfleet_operator.observe.scraper import Scraper

RESYNC = 300.0  # seconds between fetches that no watch event asked for
UNSETTLED_RESYNC = 10.0
MAX_BACKOFF = 15.0
BREATH = 0.05  # seconds in which a burst of watch events becomes one reconciliation

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, namespace: str, name: str, api: ApiClient, session: aiohttp.ClientSession, config: RuntimeConfig
    ) -> None:
        self._namespace, self._name, self._config = namespace, name, config
        self._kube = Kube(api, namespace)
        self._observer = Observer(Scraper(session))
        self._refusals = Refusals()
        self._objects: Objects | None = None
        self._changed = asyncio.Event()
        self._fetch_at = self._read_at = 0.0

    def wake(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        backoff = BREATH
        with contextlib.closing(self._observer):
            while True:
                try:
                    pause = await self._reconcile()
                except Exception as error:
                    self._report(error)
                    self._fetch_at, backoff = 0.0, min(2 * backoff, MAX_BACKOFF)
                    await asyncio.sleep(backoff)
                    continue
                if pause is None and not self._changed.is_set():
                    return
                backoff = BREATH
                await asyncio.sleep(BREATH)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), pause)

    async def _reconcile(self) -> float | None:
        """Returns how long to wait before the next time, or None when the resource is gone."""
        if self._changed.is_set() or time.time() >= self._fetch_at:
            self._changed.clear()
            self._objects = await fetch(self._kube, self._name)
            self._fetch_at = time.time() + RESYNC * random.uniform(0.5, 1)
        if self._objects is None:
            return None
        if time.time() >= self._read_at + FAST - BREATH:
            self._read_at = time.time()
            await self._observer.read(self._objects)
        now = time.time()
        decision = decide(self._observer.snapshot(self._objects, self._refusals.causes, now), now)
        actor = Actor(self._kube, self._config, self._objects, decision, self._refusals, now)
        await actor.act()
        if actor.wrote:
            self.wake()
        status = decision.status
        if (
            status.condition("Stalled")
            or status.condition("Reconciling")
            or status.scraped_replicas < status.ready_replicas
        ):
            self._fetch_at = min(self._fetch_at, now + UNSETTLED_RESYNC)
        return max(self._read_at + decision.pause - time.time() - BREATH, 0.001)

    def _report(self, error: Exception) -> None:
        if isinstance(error, ApiError) and error.status in (404, 409):
            log.debug("%s/%s changed meanwhile: %s", self._namespace, self._name, error)
        elif isinstance(error, FAILURES):
            log.warning("%s/%s: the API server failed: %r", self._namespace, self._name, error)
        else:
            log.error("%s/%s could not be reconciled", self._namespace, self._name, exc_info=error)


class Workers:
    def __init__(self, api: ApiClient, session: aiohttp.ClientSession, config: RuntimeConfig) -> None:
        self._shared = (api, session, config)
        self._running: dict[tuple[str, str], tuple[Worker, asyncio.Task[None]]] = {}
        self._stopped = False

    def __len__(self) -> int:
        return len(self._running)

    def wake(self, namespace: str, name: str, start: bool = False) -> None:
        key = (namespace, name)
        if key in self._running:
            self._running[key][0].wake()
        elif start and not self._stopped:
            worker = Worker(namespace, name, *self._shared)
            self._running[key] = (worker, asyncio.create_task(self._run(key, worker)))

    async def _run(self, key: tuple[str, str], worker: Worker) -> None:
        try:
            await worker.run()
        finally:
            del self._running[key]

    async def stop(self) -> None:
        self._stopped = True
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
