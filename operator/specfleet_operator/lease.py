"""Only the holder of a Lease reconciles.

kopf's own peering freezes every replica of equal priority. The Kubernetes client's election cannot create a Lease in
release 37, and goes on leading while a renewal hangs.
"""

import asyncio
import logging
import time

from specfleet_api.units import format_time
from specfleet_operator.kube import FAILURES, Body, Kube

NAME = "specfleet-operator"
DURATION = 15  # seconds for which a Lease must stand unchanged before another replica takes it
DEADLINE = 12.0  # seconds without a renewal after which the leader gives up
RETRY = 1.0  # a takeover takes DURATION, and up to two of these

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, kube: Kube, identity: str) -> None:
        self._kube = kube
        self._identity = identity
        self._seen: tuple[str, float] = ("", 0.0)  # a resourceVersion, and since when: clocks are never compared
        self._renewed = 0.0

    def _is_taken(self, lease: Body) -> bool:
        if lease["metadata"]["resourceVersion"] != self._seen[0]:
            self._seen = (lease["metadata"]["resourceVersion"], time.monotonic())
        held = lease["spec"].get("holderIdentity") not in (None, self._identity)
        return held and time.monotonic() - self._seen[1] < DURATION

    async def _claim(self) -> bool:
        began = time.monotonic()
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": DURATION,
            "renewTime": format_time(time.time()),
        }
        try:
            lease = await self._kube.get(f"leases/{NAME}")
            if lease is None:
                await self._kube.create("leases", {"metadata": {"name": NAME}, "spec": spec})
            elif self._is_taken(lease):
                return False
            else:
                await self._kube.replace(f"leases/{NAME}", lease | {"spec": spec})
        except FAILURES as error:
            log.warning("The Lease could not be claimed: %r", error)
            return False
        self._renewed = began
        return True

    async def acquire(self) -> None:
        while True:
            if await self._claim():
                log.info("%s holds the Lease", self._identity)
                return
            await asyncio.sleep(RETRY)

    async def keep(self) -> None:
        """Returns when the Lease can no longer be counted on."""
        while (left := self._renewed + DEADLINE - time.monotonic()) > 0:
            try:
                async with asyncio.timeout(left):
                    await asyncio.sleep(RETRY)
                    await self._claim()
            except TimeoutError:
                return

    async def release(self) -> None:
        """Spares the next leader the wait."""
        try:
            lease = await self._kube.get(f"leases/{NAME}")
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._kube.replace(f"leases/{NAME}", lease | {"spec": {}})
        except FAILURES as error:
            log.warning("The Lease could not be released: %r", error)
