"""Reads `/stats` from one deployment's pods."""

import asyncio
import logging
import time

import aiohttp
from pydantic import TypeAdapter, ValidationError
from yarl import URL

from specfleet_api.pod import ADMIN_PORT
from specfleet_api.stats import PodStats
from specfleet_operator.metrics import SCRAPES
from specfleet_operator.series import Series

TIMEOUT = aiohttp.ClientTimeout(total=5)
PATIENCE = 0.25  # seconds; a slower pod's answer is used by the next decision, so that it delays none
MAX_BYTES = 2**20
STATS = TypeAdapter(PodStats)

log = logging.getLogger(__name__)


class Scraper:
    def __init__(self, session: aiohttp.ClientSession, port: int = ADMIN_PORT) -> None:
        self._session = session
        self._port = port
        self._series: dict[str, Series] = {}
        self._readings: dict[str, asyncio.Task[None]] = {}

    def series(self, pod: str) -> Series:
        return self._series.get(pod, Series())

    def keep(self, pods: set[str]) -> None:
        for pod in set(self._series) - pods:
            del self._series[pod]
            self._readings.pop(pod).cancel()

    async def read(self, addresses: dict[str, str]) -> None:
        started = []
        for pod, address in addresses.items():
            self._series.setdefault(pod, Series(first_tried=time.time()))
            if pod not in self._readings or self._readings[pod].done():
                self._readings[pod] = asyncio.create_task(self._read(pod, address))
                started.append(self._readings[pod])
        if started:
            await asyncio.wait(started, timeout=PATIENCE)

    async def _read(self, pod: str, address: str) -> None:
        stats = await self._fetch(pod, address)
        SCRAPES.labels("ok" if stats else "failed").inc()
        if stats:
            self._series[pod] = self._series[pod].after_reading(stats, time.time())

    async def _fetch(self, pod: str, address: str) -> PodStats | None:
        url = URL.build(scheme="http", host=address, port=self._port, path="/stats")
        try:
            # A pod runs whatever image its user chose, so it may neither send the operator elsewhere nor flood it.
            async with self._session.get(
                url,
                timeout=TIMEOUT,
                allow_redirects=False,
                auto_decompress=False,
                skip_auto_headers=["Accept-Encoding"],
            ) as response:
                if response.status != 200 or not 0 < (response.content_length or 0) <= MAX_BYTES:
                    log.debug("Pod %s answered %s with %s bytes", pod, response.status, response.content_length)
                    return None
                return STATS.validate_json(await response.read())
        except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
            log.debug("Pod %s could not be read: %r", pod, error)
            return None
