"""Builds the snapshots of one deployment from its live objects and its pods' statistics."""

import time
from collections import Counter
from dataclasses import replace

from specfleet_api.commands import COMMAND_ANNOTATIONS
from specfleet_api.status import Cause
from specfleet_operator.config import OperatorConfig
from specfleet_operator.decide.progress import is_at_mirror_step
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import SPEC_HASH_ANNOTATION
from specfleet_operator.manifests.gateway import pod_template as gateway_pod_template
from specfleet_operator.manifests.golden_jobs import settings_hash
from specfleet_operator.mirror_series import MirrorSeries
from specfleet_operator.observe.gateway import read_gateway
from specfleet_operator.observe.golden_jobs import read_golden_run
from specfleet_operator.observe.live_objects import LiveObjects
from specfleet_operator.observe.pods import has_left_service, is_ready
from specfleet_operator.observe.replicas import read_replica
from specfleet_operator.observe.scraper import StatsScraper
from specfleet_operator.series import StatsSeries
from specfleet_operator.snapshot import ObservedGateway, Snapshot


class Observer:
    """It lives as long as its deployment, and holds what the API server does not: statistics and drain timers."""

    def __init__(self, scraper: StatsScraper, config: OperatorConfig) -> None:
        self._config = config
        self._scraper = scraper
        # By pod name. A new leader starts these timers again, which only makes a drain longer.
        self._left_service_at: dict[str, float] = {}
        self._gateway_refused_keys: Counter[str] = Counter()
        self._mirrored_revision: str | None = None
        self._mirror_series = MirrorSeries()

    async def scrape(self, live: LiveObjects) -> None:
        # In a pipeline group, only the pod that the replica is named after has statistics.
        addresses = {
            name: pod["status"]["podIP"]
            for name, pod in live.pods.items()
            if name in live.replicas and (_can_be_scraped(pod) or self._still_responds(name, pod))
        }
        await self._scraper.scrape(addresses)
        await self._scrape_gateways(live)

    def snapshot(self, live: LiveObjects, api_errors: dict[str, str], now: float) -> Snapshot:
        self._scraper.retain(set(live.pods))
        self._update_drain_timers(live, now)

        metadata = live.resource["metadata"]
        annotations = metadata.get("annotations", {})
        replicas = [
            read_replica(pods, self._scraper.series(name), self._left_service_at.get(name))
            for name, pods in live.replicas.items()
        ]
        pool_replicas = [read_replica(pods, StatsSeries(), None) for pods in live.pool_replicas.values()]
        return Snapshot(
            name=live.name,
            generation=metadata["generation"],
            spec=live.spec,
            spec_fields=live.spec_fields,
            revision=live.revision,
            status=live.status,
            records=live.records,
            commands={verb: annotations[key] for verb, key in COMMAND_ANNOTATIONS.items() if key in annotations},
            replicas=tuple(replicas),
            pool_replicas=tuple(pool_replicas),
            num_terminating=live.num_terminating,
            has_service=live.service is not None,
            service_conflict=_service_conflict(live),
            api_errors=api_errors,
            newer_images=self._newer_images(live),
            gateway=self._observed_gateway(live, now),
            golden_runs=tuple(read_golden_run(job, live.golden_pods) for job in live.golden_jobs()),
            golden_edition=settings_hash(live.spec.golden) if live.spec.golden else "",
            golden_scheduled=bool(live.owned("cronjobs")),
        )

    def close(self) -> None:
        """Cancels the scrapes that are in flight."""
        self._scraper.retain(set())

    def _still_responds(self, name: str, pod: JsonObject) -> bool:
        """A pod whose engine has frozen turns unready, and only its statistics say why."""
        return self._scraper.series(name).fresh_stats(time.time()) is not None and "podIP" in pod["status"]

    async def _scrape_gateways(self, live: LiveObjects) -> None:
        readings = await self._scraper.scrape_gateways(_gateway_addresses_to_scrape(live))
        self._gateway_refused_keys = sum((Counter(stats.refused) for stats in readings), Counter())

        revision = _mirrored_revision(live)
        if revision != self._mirrored_revision:
            self._mirrored_revision = revision
            self._mirror_series = MirrorSeries()
        mirrors = [stats.mirror for stats in readings if stats.mirror and stats.mirror.revision == revision]
        self._mirror_series = self._mirror_series.after_reading(mirrors, time.time())

    def _update_drain_timers(self, live: LiveObjects, now: float) -> None:
        left = [name for name, pod in live.pods.items() if has_left_service(pod)]
        self._left_service_at = {name: self._left_service_at.get(name, now) for name in left}

    def _newer_images(self, live: LiveObjects) -> dict[str, str]:
        """The chart's current image, for each revision that was recorded with an earlier one."""
        images = {}
        for revision, record in live.records.items():
            if record.resolved.chart_image:
                current_image = getattr(self._config, record.resolved.chart_image)
                if current_image != record.resolved.runtime["image"]:
                    images[revision] = current_image
        return images

    def _observed_gateway(self, live: LiveObjects, now: float) -> ObservedGateway:
        template = gateway_pod_template(live.name, live.spec, live.status, live.records, self._config)
        gateway = read_gateway(
            service=None if _service_conflict(live) else live.service,
            policies=live.owned("networkpolicies"),
            deployment=next(iter(live.owned("deployments")), None),
            pods=live.gateway_pods,
            desired_spec_hash=template["metadata"]["annotations"][SPEC_HASH_ANNOTATION] if template else None,
            now=now,
        )
        return replace(gateway, refused_keys=self._gateway_refused_keys, mirror=self._mirror_series)


def _can_be_scraped(pod: JsonObject) -> bool:
    return is_ready(pod) and "podIP" in pod["status"]


def _mirrored_revision(live: LiveObjects) -> str | None:
    rollout = live.status.rollout
    return rollout.revision if rollout and is_at_mirror_step(live.spec, rollout) else None


def _gateway_addresses_to_scrape(live: LiveObjects) -> list[str]:
    """The gateway is scraped only at a step of 0, and in the watch window of a revision that dropped an API key.

    After the promotion the gateway has the new keys, so it refuses a dropped key before any runtime pod can count it.
    """
    rollout = live.status.rollout
    if _mirrored_revision(live) or (rollout and rollout.phase == "Watching" and rollout.dropped_keys):
        return [pod["status"]["podIP"] for pod in live.gateway_pods if _can_be_scraped(pod)]
    return []


def _service_conflict(live: LiveObjects) -> Cause | None:
    if live.service is None or live.is_ours(live.service):
        return None
    name = live.service["metadata"]["name"]
    return Cause(reason="NameConflict", message=f"A Service named {name} exists and belongs to something else.")
