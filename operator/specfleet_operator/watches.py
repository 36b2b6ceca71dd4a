"""kopf's part: it watches, and wakes the workers.

Only `on.event` handlers are used. Timers and daemons would force a finalizer, so that deletion hung while the operator
was down, and change handlers would write their state into the user's annotations.
"""

import asyncio
import itertools
import logging
from typing import Any

import kopf

from specfleet_api.pod import DEPLOYMENT_LABEL
from specfleet_api.resource import GROUP, PLURAL, VERSION
from specfleet_operator.kube import FAILURES, Kube
from specfleet_operator.worker import Workers

CHILDREN = ("pods", "services")
AUDIT = 45.0  # seconds

log = logging.getLogger(__name__)


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need to list namespaces and CRDs
    settings.networking.error_backoffs = itertools.repeat(3)  # a watcher ends for good when these run out
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    for plural in CHILDREN:
        settings.watching.label_selectors["", "v1", plural] = DEPLOYMENT_LABEL
    return settings


class Watches:
    def __init__(self, kube: Kube, workers: Workers) -> None:
        self._kube = kube
        self._workers = workers
        self._seen: dict[str, int] = {}  # generation by uid

    async def _on_resource(self, *, event: kopf.RawEvent, meta: kopf.Meta, **_: Any) -> None:
        if event["type"] == "DELETED":
            self._seen.pop(meta["uid"], None)
        else:
            self._seen[meta["uid"]] = meta["generation"]
        self._workers.wake(meta["namespace"], meta["name"], start=event["type"] != "DELETED")

    async def _on_child(self, *, meta: kopf.Meta, **_: Any) -> None:
        self._workers.wake(meta["namespace"], meta.labels.get(DEPLOYMENT_LABEL, ""))

    async def run(self, stop: asyncio.Event) -> None:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(_login)
        kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(self._on_resource)
        for plural in CHILDREN:
            kopf.on.event("", "v1", plural, id=plural, registry=registry)(self._on_child)

        @kopf.on.cleanup(registry=registry)
        async def stop_workers(**_: Any) -> None:
            await self._workers.stop()

        await kopf.operator(registry=registry, settings=_settings(), standalone=True, clusterwide=True, stop_flag=stop)

    async def audit(self, period: float = AUDIT) -> None:
        """Returns when the watch has missed an edit for a whole period, since kopf would stay up without it."""
        missed: set[tuple[str, int]] = set()
        while True:
            await asyncio.sleep(period)
            try:
                listed = await self._kube.metadata(PLURAL)
            except FAILURES as error:
                log.warning("The resources could not be listed: %r", error)
                missed.clear()
                continue
            unseen = [meta for meta in listed if self._seen.get(meta["uid"], 0) < meta["generation"]]
            for meta in unseen:
                self._workers.wake(meta["namespace"], meta["name"], start=True)
            before, missed = missed, {(meta["uid"], meta["generation"]) for meta in unseen}
            if before & missed:
                return


def _login(**arguments: Any) -> kopf.ConnectionInfo | None:
    """kopf calls this again after a 401, which is how it follows a rotated token."""
    return kopf.login_with_service_account(**arguments) or kopf.login_via_client(**arguments)
