"""kopf's part: it watches, and wakes the workers.

Only `on.event` handlers are used. Timers and daemons would force a finalizer, so that deletion hung while the operator
was down, and change handlers would write their state into the user's annotations.
"""

import asyncio
import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import kopf
from kubernetes.aio.client import ApiClient

from specfleet_api.pod import DEPLOYMENT_LABEL
from specfleet_api.resource import GROUP, PLURAL, VERSION
from specfleet_operator.kube import FAILURES, Body, Kube
from specfleet_operator.labels import deployment_of
from specfleet_operator.worker import Workers

CHILDREN = (
    ("", "v1", "pods"),
    ("", "v1", "services"),
    ("policy", "v1", "poddisruptionbudgets"),
    ("networking.k8s.io", "v1", "networkpolicies"),
    ("apps", "v1", "deployments"),
    ("batch", "v1", "cronjobs"),
    ("batch", "v1", "jobs"),
)
AUDIT = 45.0  # seconds

log = logging.getLogger(__name__)


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need to list namespaces and CRDs
    settings.networking.error_backoffs = itertools.repeat(3)  # a watcher ends for good when these run out
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    # A listing is held in memory until its last object is handled, and each object until its queue has idled.
    settings.watching.chunk_size = 100
    settings.queueing.idle_timeout = 0.1
    for kind in CHILDREN:
        settings.watching.label_selectors[kind] = DEPLOYMENT_LABEL
    return settings


async def resources(api: ApiClient, namespaces: Sequence[str]) -> list[Body]:
    """The metadata of every resource in these namespaces or, with none, in the cluster."""
    return [meta for namespace in namespaces or ("",) for meta in await Kube(api, namespace).metadata(PLURAL)]


class Watches:
    def __init__(self, api: ApiClient, workers: Workers, namespaces: Sequence[str] = ()) -> None:
        self._api = api
        self._namespaces = namespaces
        self._workers = workers
        self._seen: dict[str, int] = {}  # generation by uid

    async def _on_resource(self, *, event: kopf.RawEvent, meta: kopf.Meta, status: kopf.Status, **_: Any) -> None:
        if event["type"] == "DELETED":
            self._seen.pop(meta["uid"], None)
        else:
            self._seen[meta["uid"]] = meta["generation"]
        # An event without a type comes from a listing, which names everything whether it changed or not.
        urgent = (
            bool(event["type"] or status.get("canaryRevision"))
            or status.get("observedGeneration") != meta["generation"]
        )
        self._workers.wake(meta["namespace"], meta["name"], start=event["type"] != "DELETED", urgent=urgent)

    async def _on_child(self, *, event: kopf.RawEvent, meta: kopf.Meta, **_: Any) -> None:
        self._workers.wake(meta["namespace"], deployment_of(dict(meta)), urgent=bool(event["type"]))

    def _login(self, **arguments: Any) -> kopf.ConnectionInfo | None:
        """kopf calls this again after a 401, which is how it follows a rotated token."""
        if account := kopf.login_with_service_account(**arguments):
            return dataclasses.replace(account, server=self._api.configuration.host)  # kopf's own would need DNS
        return kopf.login_via_client(**arguments)

    async def run(self, stop: asyncio.Event) -> None:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(self._login)
        kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(self._on_resource)
        for group, version, plural in CHILDREN:
            kopf.on.event(group, version, plural, id=plural, registry=registry)(self._on_child)

        @kopf.on.cleanup(registry=registry)
        async def stop_workers(**_: Any) -> None:
            await self._workers.stop()
            stop.set()  # after a signal, kopf would wait five seconds for its own task that watches this

        await kopf.operator(
            registry=registry,
            settings=_settings(),
            standalone=True,
            clusterwide=not self._namespaces,
            namespaces=self._namespaces,
            stop_flag=stop,
        )

    async def audit(self, period: float = AUDIT) -> None:
        """Returns when the watch has missed an edit for a whole period, since kopf would stay up without it."""
        missed: set[tuple[str, int]] = set()
        while True:
            await asyncio.sleep(period)
            try:
                listed = await resources(self._api, self._namespaces)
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
