"""Tells a pod that it will be killed before its drain timeout, so that it can end its requests with an error first.

Whoever deletes a pod may shorten its grace period, and Kubernetes does not tell the pod. An annotation would not reach
it either, since the kubelet no longer updates the files of a terminating pod.
"""

import asyncio
import logging
import time

import aiohttp
from yarl import URL

from specfleet_api.pod import ADMIN_PORT, NOTICE_PATH, OWNER_ANNOTATION
from specfleet_api.units import parse_time
from specfleet_operator.kube.client import JsonObject

NOTICE_TIMEOUT = aiohttp.ClientTimeout(total=1)  # A pod that does not respond may delay one reconcile by this long.

log = logging.getLogger(__name__)


class NoticeSender:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._sent: set[tuple[str, str]] = set()  # Pairs of a pod's uid and its deadline, which can be brought forward.

    async def send(self, terminating_pods: list[JsonObject]) -> None:
        """Each notice is tried once. A pod that misses it loses its connections, as it would have without."""
        due = {
            (pod["metadata"]["uid"], pod["metadata"]["deletionTimestamp"]): pod
            for pod in terminating_pods
            if _has_short_notice(pod)
        }
        await asyncio.gather(*(self._post(pod) for key, pod in due.items() if key not in self._sent))
        self._sent = set(due)

    async def _post(self, pod: JsonObject) -> None:
        metadata = pod["metadata"]
        seconds = max(int(parse_time(metadata["deletionTimestamp"]) - time.time()), 0)
        url = URL.build(scheme="http", host=pod["status"]["podIP"], port=ADMIN_PORT, path=NOTICE_PATH)
        headers = {"Authorization": f"Bearer {metadata.get('annotations', {}).get(OWNER_ANNOTATION, '')}"}
        try:
            async with self._session.post(
                url, params={"seconds": seconds}, headers=headers, timeout=NOTICE_TIMEOUT, allow_redirects=False
            ) as response:
                log.debug("Pod %s took its notice with status %s", metadata["name"], response.status)
        except (aiohttp.ClientError, TimeoutError) as error:
            log.debug("Pod %s could not be given notice: %r", metadata["name"], error)


def _has_short_notice(pod: JsonObject) -> bool:
    """A pod that has ended is left alone, since another may have its address by now."""
    is_running = pod["status"].get("phase") == "Running" and "podIP" in pod["status"]
    grace_seconds = pod["metadata"].get("deletionGracePeriodSeconds", 0)
    return is_running and grace_seconds < pod["spec"]["terminationGracePeriodSeconds"]
