"""Only the holder of a Lease reconciles. kopf's own peering would freeze every replica of equal priority."""

import asyncio
import logging

import aiohttp
from kubernetes.aio.client import ApiClient
from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

NAME = "specfleet-operator"
# In seconds. A leader gives up within RETRY + DEADLINE + ATTEMPT + RETRY of its last renewal, before DURATION is over.
DURATION, DEADLINE, ATTEMPT, RETRY = 16, 8, 4, 1.5

log = logging.getLogger(__name__)


class _Election(LeaderElection):
    async def try_acquire_or_renew(self) -> bool:
        """The library would wait five minutes for an answer, and lead all the while."""
        try:
            async with asyncio.timeout(ATTEMPT):
                return await super().try_acquire_or_renew()
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("The Lease could not be reached: %r", error)
            return False


async def hold(api: ApiClient, namespace: str, identity: str, leading: asyncio.Event) -> None:
    """Sets `leading` once the Lease is ours, and returns if it is lost."""

    async def started() -> None:
        leading.set()

    async def stopped() -> None:
        leading.clear()

    lock = LeaseLock(NAME, namespace, identity, api)
    await _Election(Config(lock, DURATION, DEADLINE, RETRY, started, stopped)).run()
