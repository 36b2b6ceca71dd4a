"""Leader election on a Lease, so that only one replica of the operator reconciles.

The leader renews the Lease every second. A standby takes it over once it has seen the same resourceVersion for the
Lease's whole duration, timed on its own clock, so the clocks of two machines are never compared. The leader gives up
sooner than that if it cannot renew, so two never lead at once.

Neither library's election is usable. kopf's peering freezes every replica of equal priority. The Kubernetes client's
cannot create a Lease in release 37, and goes on leading while a renewal hangs.
"""

import asyncio
import logging
import time

from specfleet_api.units import format_time
from specfleet_operator.kube.client import API_FAILURES, JsonObject, KubeClient

LEASE_NAME = "specfleet-operator"
LEASE_PATH = f"leases/{LEASE_NAME}"
LEASE_DURATION_SECONDS = 15
RENEW_DEADLINE_SECONDS = 12.0
# A request that hangs is given up in time for others to renew the Lease before the deadline.
ATTEMPT_TIMEOUT_SECONDS = 5.0
RETRY_PERIOD_SECONDS = 1.0  # A takeover takes the Lease's duration and up to two of these periods.

log = logging.getLogger(__name__)


class LeaderElector:
    def __init__(self, kube: KubeClient, identity: str) -> None:
        self._kube = kube
        self._identity = identity
        self._observed_version = ""
        self._observed_at = 0.0
        self._renewed_at = 0.0

    async def acquire(self) -> None:
        """Returns when this replica is the leader."""
        while True:
            if await self._try_acquire_or_renew():
                log.info("%s holds the Lease", self._identity)
                return
            await asyncio.sleep(RETRY_PERIOD_SECONDS)

    async def renew_until_lost(self) -> None:
        """Returns when no renewal has succeeded within the deadline. The caller must then stop reconciling."""
        while True:
            seconds_left = self._renewed_at + RENEW_DEADLINE_SECONDS - time.monotonic()
            if seconds_left <= 0:
                return
            try:
                async with asyncio.timeout(seconds_left):
                    await asyncio.sleep(RETRY_PERIOD_SECONDS)
                    await self._try_acquire_or_renew()
            except TimeoutError:
                return

    async def release(self) -> None:
        """Lets a standby take over without waiting for the Lease to expire."""
        try:
            lease = await self._kube.get(LEASE_PATH)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._kube.replace(LEASE_PATH, lease | {"spec": {}})
        except API_FAILURES as error:
            log.warning("The Lease could not be released: %r", error)

    async def _try_acquire_or_renew(self) -> bool:
        started_at = time.monotonic()
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": LEASE_DURATION_SECONDS,
            "renewTime": format_time(time.time()),
        }
        try:
            async with asyncio.timeout(ATTEMPT_TIMEOUT_SECONDS):
                lease = await self._kube.get(LEASE_PATH)
                if lease is None:
                    await self._kube.create("leases", {"metadata": {"name": LEASE_NAME}, "spec": spec})
                elif self._is_held_by_another(lease):
                    return False
                else:
                    await self._kube.replace(LEASE_PATH, lease | {"spec": spec})
        except API_FAILURES as error:
            log.warning("The Lease could not be claimed: %r", error)
            return False

        self._renewed_at = started_at
        return True

    def _is_held_by_another(self, lease: JsonObject) -> bool:
        version = lease["metadata"]["resourceVersion"]
        if version != self._observed_version:
            self._observed_version = version
            self._observed_at = time.monotonic()

        if lease["spec"].get("holderIdentity") in (None, self._identity):
            return False
        return time.monotonic() - self._observed_at < LEASE_DURATION_SECONDS
