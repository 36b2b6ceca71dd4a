"""Scrapes `/stats` from the pods of one deployment.

A pod runs whatever image its user chose, so its response is not trusted. It may not redirect the operator, send a large
or compressed body, or report numbers that would make a decision raise, since that would block a rollback too.
"""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Iterable
from http import HTTPStatus
from typing import Annotated, TypeVar

import aiohttp
from pydantic import AfterValidator, TypeAdapter, ValidationError
from yarl import URL

from specfleet_api.learning import DIGEST_PATTERN, PUBLIC_KEY_PATTERN
from specfleet_api.mirror import GatewayStats, PairOutcome
from specfleet_api.pod import ADMIN_PORT
from specfleet_api.refusals import FINGERPRINT_BYTES, KeyStats, Refusals
from specfleet_api.stats import DrafterSharing, LearningStats, PodStats
from specfleet_operator.metrics import SCRAPES
from specfleet_operator.observe.pods import MAX_POD_MESSAGE_LENGTH
from specfleet_operator.revisions import MAX_STAT_VALUE, validate_step_times
from specfleet_operator.series import LATENCIES, StatsSeries

SCRAPE_TIMEOUT = aiohttp.ClientTimeout(total=5)
MAX_WAIT_SECONDS = 0.25  # A slower pod delays no decision. Its scrape goes on, and the next decision uses it.
GATEWAY_TIMEOUT_SECONDS = 1.0  # A gateway that does not respond may delay a decision by this long.
MAX_RESPONSE_BYTES = 2**20
MAX_NAMES_LENGTH = 2**15
MAX_RUN_LENGTH = 64
MAX_LATENCY_BUCKET = 1024  # This stands for millions of years.

Stats = TypeVar("Stats")

log = logging.getLogger(__name__)


def _check_in_range(values: Iterable[float]) -> None:
    if not all(-MAX_STAT_VALUE < value < MAX_STAT_VALUE for value in values):
        raise ValueError("a figure is out of range")


def _validate_refusals(refusals: Refusals) -> None:
    keys = refusals.keys or KeyStats()
    for counts in (refusals.by_cause, refusals.by_length, refusals.by_name, keys.refused):
        if any(count < 0 for count in counts.values()):
            raise ValueError("a count is negative")
        _check_in_range(counts.values())
    _check_in_range([refusals.max_queue])
    _check_in_range(idle_seconds or 0.0 for idle_seconds in keys.accepted.values())

    # Causes, model names and fingerprints are copied into status, so their sizes are limited too.
    if len(str([*refusals.by_cause, *refusals.served_names])) > MAX_NAMES_LENGTH:
        raise ValueError("the names are too long")
    if any(len(fingerprint) != 2 * FINGERPRINT_BYTES for fingerprint in keys.accepted):
        raise ValueError("a fingerprint has the wrong length")


def _validate_learning(learning: LearningStats, sharing: DrafterSharing | None) -> None:
    _check_in_range([learning.num_candidates, learning.num_improvements, learning.num_reverts])
    improvement = learning.improvement
    if improvement:
        _check_in_range([improvement.acceptance_before, improvement.acceptance_after, improvement.num_tokens])

    # These are copied into status and into other pods' annotations.
    if len(learning.refusal) > MAX_POD_MESSAGE_LENGTH:
        raise ValueError("the refusal is too long")
    if sharing and not re.fullmatch(DIGEST_PATTERN, sharing.drafter):
        raise ValueError("a drafter's digest is malformed")
    if sharing and not re.fullmatch(PUBLIC_KEY_PATTERN, sharing.public_key):
        raise ValueError("a public key is malformed")


def _validate_stats(stats: PodStats) -> PodStats:
    _check_in_range([stats.engine.decode_times.seconds, stats.engine.decode_times.plain_seconds])
    _validate_learning(stats.engine.learning or LearningStats(), stats.sharing)
    _check_in_range([stats.succeeded, stats.failed, stats.longest_wait])
    _check_in_range([stats.info.kv_tokens, stats.info.max_context, stats.engine.break_even])
    validate_step_times(stats.engine.step_times)

    probes = stats.engine.probes
    _check_in_range([probes.count, probes.matched, *probes.tokens, *probes.cost])
    if len(probes.tokens) != len(probes.cost):
        raise ValueError("the probes' tokens and costs differ in length")

    for name in LATENCIES:
        counts_by_bucket = getattr(stats, name).counts
        _check_in_range(counts_by_bucket.values())
        if max(counts_by_bucket, default=0) > MAX_LATENCY_BUCKET:
            raise ValueError("a latency is out of range")

    for usage in stats.requests_by_name.values():
        _check_in_range([usage.count, usage.idle])
    if stats.refusals:
        _validate_refusals(stats.refusals)
    return stats


def _validate_gateway_stats(stats: GatewayStats) -> GatewayStats:
    mirror = stats.mirror
    if mirror:
        # A later release may know more outcomes.
        mirror.outcomes = {outcome: mirror.outcomes[outcome] for outcome in PairOutcome if outcome in mirror.outcomes}
        figures = [mirror.started, mirror.silent_seconds, *mirror.outcomes.values()]
        _check_in_range(figures)
        if min(figures) < 0 or len(mirror.run) > MAX_RUN_LENGTH:
            raise ValueError("the mirror's statistics are malformed")
    return stats


POD_STATS: TypeAdapter[PodStats] = TypeAdapter(Annotated[PodStats, AfterValidator(_validate_stats)])
GATEWAY_STATS: TypeAdapter[GatewayStats] = TypeAdapter(Annotated[GatewayStats, AfterValidator(_validate_gateway_stats)])


class StatsScraper:
    """Keeps a series of readings for each pod, and has at most one request in flight to it."""

    def __init__(self, session: aiohttp.ClientSession, port: int = ADMIN_PORT) -> None:
        self._session = session
        self._port = port
        self._series: dict[str, StatsSeries] = {}  # By pod name.
        self._tasks: dict[str, asyncio.Task[None]] = {}  # Each pod's latest scrape.

    def series(self, pod_name: str) -> StatsSeries:
        return self._series.get(pod_name, StatsSeries())

    def retain(self, pod_names: set[str]) -> None:
        """Forgets all other pods, and cancels their scrapes."""
        for pod_name in self._series.keys() - pod_names:
            del self._series[pod_name]
            self._tasks.pop(pod_name).cancel()

    async def scrape(self, addresses_by_pod: dict[str, str]) -> None:
        started = []
        for pod_name, address in addresses_by_pod.items():
            self._series.setdefault(pod_name, StatsSeries(first_tried_at=time.time()))
            if pod_name not in self._tasks or self._tasks[pod_name].done():
                self._tasks[pod_name] = asyncio.create_task(self._scrape_pod(pod_name, address))
                started.append(self._tasks[pod_name])
        if started:
            await asyncio.wait(started, timeout=MAX_WAIT_SECONDS)

    async def scrape_gateways(self, addresses: Iterable[str]) -> list[GatewayStats]:
        """The statistics of the gateway pods that respond in time."""

        async def scrape_one(address: str) -> GatewayStats | None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(GATEWAY_TIMEOUT_SECONDS):
                    return await self._get_stats(address, address, GATEWAY_STATS)
            return None

        readings = await asyncio.gather(*map(scrape_one, addresses))
        return [stats for stats in readings if stats]

    async def _scrape_pod(self, pod_name: str, address: str) -> None:
        stats = await self._get_stats(pod_name, address, POD_STATS)
        SCRAPES.labels("ok" if stats else "failed").inc()
        if stats:
            self._series[pod_name] = self._series[pod_name].after_reading(stats, time.time())

    async def _get_stats(self, pod_name: str, address: str, adapter: TypeAdapter[Stats]) -> Stats | None:
        url = URL.build(scheme="http", host=address, port=self._port, path="/stats")
        try:
            async with self._session.get(
                url,
                timeout=SCRAPE_TIMEOUT,
                allow_redirects=False,
                auto_decompress=False,
                skip_auto_headers=["Accept-Encoding"],
            ) as response:
                num_bytes = response.content_length or 0
                if response.status != HTTPStatus.OK or not 0 < num_bytes <= MAX_RESPONSE_BYTES:
                    log.debug("Pod %s responded with status %s and %s bytes", pod_name, response.status, num_bytes)
                    return None
                return adapter.validate_json(await response.read())
        except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
            log.debug("Pod %s could not be scraped: %r", pod_name, error)
            return None
