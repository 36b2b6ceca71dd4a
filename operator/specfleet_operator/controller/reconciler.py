"""Reconciles one SpeculativeDeployment: observe, decide, act.

Decisions rest on the pods' latency as well as on the cluster's objects, so a resource is reconciled every few seconds
even when nothing has changed. Most reconciles only scrape the pods. The objects are fetched from the API server again
after a watch event, a write of our own, a failure, or the resync period.
"""

import asyncio
import random
import time
from collections.abc import Callable

import aiohttp

from specfleet_api.status import Status
from specfleet_operator.act.apply import apply_decision
from specfleet_operator.act.context import ActContext
from specfleet_operator.act.notices import NoticeSender
from specfleet_operator.act.object_writer import ObjectWriter, WriteHistory
from specfleet_operator.act.status_writer import write_status
from specfleet_operator.config import OperatorConfig
from specfleet_operator.decide.decision import FAST_REQUEUE_SECONDS, Decision, decide
from specfleet_operator.kube.client import KubeClient
from specfleet_operator.metrics import DeploymentMetrics
from specfleet_operator.observe.live_objects import LiveObjects, fetch_live_objects
from specfleet_operator.observe.observer import Observer
from specfleet_operator.observe.scraper import StatsScraper
from specfleet_operator.series import STALE_SECONDS

RESYNC_SECONDS = 300.0
UNSETTLED_RESYNC_SECONDS = 10.0
DEBOUNCE_SECONDS = 0.05  # The work queue waits this long after each reconcile, so that a burst of events causes one.
MIN_REQUEUE_SECONDS = 0.001

MAX_URGENT_FETCHES = 12
MAX_ROUTINE_FETCHES = 4
MAX_ROUTINE_RECONCILES_PER_SECOND = 100
MAX_THROTTLED_SECONDS = 0.65 * STALE_SECONDS  # However large the fleet is, its statistics must not go stale.


class LoadLimiter:
    """Keeps the routine work of a large fleet from delaying rollouts and edits. All reconcilers share one."""

    def __init__(self, num_resources: Callable[[], int]) -> None:
        self._num_resources = num_resources
        self._urgent_fetches = asyncio.Semaphore(MAX_URGENT_FETCHES)
        self._routine_fetches = asyncio.Semaphore(MAX_ROUTINE_FETCHES)

    def fetch_permit(self, is_urgent: bool) -> asyncio.Semaphore:
        """Urgent fetches have their own queue, so that they never wait behind a backlog, as after a restart."""
        return self._urgent_fetches if is_urgent else self._routine_fetches

    def throttle(self, requeue_after_seconds: float) -> float:
        """Lengthens the delay of a resource that is not close to a decision."""
        if requeue_after_seconds <= FAST_REQUEUE_SECONDS:
            return requeue_after_seconds
        fleet_seconds = min(self._num_resources() / MAX_ROUTINE_RECONCILES_PER_SECOND, MAX_THROTTLED_SECONDS)
        jitter = random.uniform(0.85, 1.15)  # This spreads out the reconcilers that started together.
        return max(requeue_after_seconds, fleet_seconds * jitter)


class Reconciler:
    def __init__(
        self,
        kube: KubeClient,
        name: str,
        pod_session: aiohttp.ClientSession,
        config: OperatorConfig,
        limiter: LoadLimiter,
    ) -> None:
        self.metrics = DeploymentMetrics()
        self.changed = asyncio.Event()  # Set while the cluster may differ from `_live`.

        self._kube = kube
        self._name = name
        self._config = config
        self._limiter = limiter
        self._observer = Observer(StatsScraper(pod_session), config)
        self._write_history = WriteHistory()
        self._notices = NoticeSender(pod_session)

        self._live: LiveObjects | None = None
        self._is_change_urgent = False
        self._resync_at = 0.0
        self._scraped_at = 0.0

    async def reconcile(self) -> float | None:
        """Returns the seconds until the next reconcile, or None if the resource is gone."""
        live = await self._observe()
        if live is None:
            return None
        await self._notices.send(live.terminating_pods)  # This cannot wait for writes, which may fail.
        now = time.time()
        snapshot = self._observer.snapshot(live, self._write_history.rejections, now)

        decision = decide(snapshot, now)

        await self._act(live, decision, now)
        return self._seconds_until_next_scrape(decision)

    def mark_changed(self, *, is_urgent: bool) -> None:
        self._is_change_urgent |= is_urgent
        self.changed.set()

    def expire_live_objects(self) -> None:
        """Makes the next reconcile fetch them again."""
        self._resync_at = 0.0

    def close(self) -> None:
        self._observer.close()

    async def _observe(self) -> LiveObjects | None:
        if self.changed.is_set() or time.time() >= self._resync_at:
            await self._fetch()
        if self._live is None:
            return None

        # A stream of watch events must not make the pods be scraped faster than a rollout needs.
        if time.time() >= self._scraped_at + FAST_REQUEUE_SECONDS - DEBOUNCE_SECONDS:
            self._scraped_at = time.time()
            await self._observer.scrape(self._live)
        return self._live

    async def _fetch(self) -> None:
        had_canary = bool(self.metrics.status.canary_revision)  # The metrics hold the status that was last written.
        is_urgent = self._is_change_urgent or had_canary
        async with self._limiter.fetch_permit(is_urgent):
            # These are cleared before the fetch, so that an event that arrives during it causes another.
            self.changed.clear()
            self._is_change_urgent = False
            self._live = await fetch_live_objects(self._kube, self._name)
        self._resync_at = time.time() + RESYNC_SECONDS * random.uniform(0.5, 1)

    async def _act(self, live: LiveObjects, decision: Decision, now: float) -> None:
        writer = ObjectWriter(self._kube, live, self._write_history, now)

        # Status is written first, so that a new leader can finish whatever this one begins.
        await write_status(writer, decision.status)
        self.metrics.status = decision.status
        self.metrics.desired_replicas = live.spec.replicas
        self.metrics.events_by_reason.update(event.reason for event in decision.events)

        await apply_decision(ActContext(live, decision, writer, self._config))

        if writer.has_written:
            self.mark_changed(is_urgent=True)
        if not _is_settled(decision.status):
            self._resync_at = min(self._resync_at, now + UNSETTLED_RESYNC_SECONDS)

    def _seconds_until_next_scrape(self, decision: Decision) -> float:
        next_scrape_at = self._scraped_at + self._limiter.throttle(decision.requeue_after_seconds)
        return max(next_scrape_at - time.time() - DEBOUNCE_SECONDS, MIN_REQUEUE_SECONDS)


def _is_settled(status: Status) -> bool:
    if status.condition("Stalled") or status.condition("Reconciling"):
        return False
    return status.scraped_replicas >= status.ready_replicas
