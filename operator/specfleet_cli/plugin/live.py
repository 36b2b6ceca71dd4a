"""Reads live statistics from the pods, through the API server's proxy.

They are not in the resource's status, where every change would cost a write. The models' field names are the keys of
`status --output json`.
"""

import asyncio
import time
from dataclasses import dataclass, field

from pydantic.alias_generators import to_camel

from specfleet_api.base import ApiModel
from specfleet_api.pod import ADMIN_PORT, DEPLOYMENT_LABEL, REVISION_LABEL
from specfleet_api.resource import SloSpec
from specfleet_cli.plugin.session import DeploymentSession
from specfleet_operator.decide.analysis.objectives import percentile_of
from specfleet_operator.kube.client import API_FAILURES, JsonObject
from specfleet_operator.kube.names import label_value
from specfleet_operator.kube.ownership import is_terminating
from specfleet_operator.observe.pods import is_in_service
from specfleet_operator.observe.replicas import group_by_replica, is_replica_ready
from specfleet_operator.observe.scraper import POD_STATS
from specfleet_operator.series import LATENCIES, StatsInterval, StatsSeries, total_since

WINDOW_SECONDS = 15.0
POD_TIMEOUT_SECONDS = 3.0
MAX_PODS_PER_REVISION = 10  # Watching a large deployment must not overload the API server.

PodsByReplica = dict[str, list[JsonObject]]  # A replica has the name of its first pod.


class SloMeasurement(ApiModel):
    name: str
    percentile: float | None = None  # It is None for errorRate.
    value: float | None  # In seconds, or a share for errorRate. It is None without samples.
    limit: float | None


class RevisionStats(ApiModel):
    revision: str
    pods: int
    replicas: int
    serving: int  # The number of replicas that get traffic.
    k: list[int]  # The values in force on the pods. There are several while a change spreads.
    acceptance: float | None
    measures: list[SloMeasurement]


def _ready_names(replicas: PodsByReplica) -> list[str]:
    return [name for name, pods in replicas.items() if is_replica_ready(pods)]


def _measure_slos(window: StatsInterval, slo: SloSpec) -> list[SloMeasurement]:
    measures = []
    for name in LATENCIES:
        objective = getattr(slo, name)
        histogram = window.histogram(name)
        percentile = objective.percentile if objective else 99
        limit = objective.limit if objective else None
        value = percentile_of(histogram, percentile) if histogram else None
        measures.append(SloMeasurement(name=to_camel(name), percentile=percentile, value=value, limit=limit))
    requests = window.succeeded + window.failed
    error_rate = window.failed / requests if requests else None
    return [*measures, SloMeasurement(name="errorRate", value=error_rate, limit=slo.error_rate)]


@dataclass
class PodStatsReader:
    session: DeploymentSession
    series: dict[str, StatsSeries] = field(default_factory=dict)
    replicas: dict[str, PodsByReplica] = field(default_factory=dict)  # By revision.
    warning: str | None = None  # Why some statistics are missing.

    async def read(self) -> None:
        self.warning = None
        self.replicas = {}
        selector = f"{DEPLOYMENT_LABEL}={label_value(self.session.name)},{REVISION_LABEL}"
        try:
            all_pods = await self.session.kube.list_objects("pods", selector)
        except API_FAILURES as error:
            self.warning = f"The pods cannot be listed: {error}"
            all_pods = []

        for name, pods in group_by_replica(pod for pod in all_pods if not is_terminating(pod)).items():
            revision = pods[0]["metadata"]["labels"][REVISION_LABEL]
            self.replicas.setdefault(revision, {})[name] = pods

        names = [name for replicas in self.replicas.values() for name in _ready_names(replicas)[:MAX_PODS_PER_REVISION]]
        all_series = await asyncio.gather(*map(self._read_pod, names))
        self.series = dict(zip(names, all_series, strict=True))

    async def _read_pod(self, pod: str) -> StatsSeries:
        series = self.series.get(pod, StatsSeries())
        try:
            body = await asyncio.wait_for(
                self.session.kube.get(f"pods/{pod}:{ADMIN_PORT}/proxy/stats"), POD_TIMEOUT_SECONDS
            )
            return series.after_reading(POD_STATS.validate_python(body), time.time())
        except (ValueError, LookupError):
            self.warning = f"Pod {pod} gave no statistics."
        except API_FAILURES as error:
            self.warning = f"Pod {pod} cannot be read through pods/proxy: {str(error) or 'it timed out'}"
        return series

    def revision_stats(self, slo: SloSpec) -> list[RevisionStats]:
        return [self._revision_stats(revision, replicas, slo) for revision, replicas in self.replicas.items()]

    def _revision_stats(self, revision: str, replicas: PodsByReplica, slo: SloSpec) -> RevisionStats:
        now = time.time()
        series = [self.series[name] for name in replicas if name in self.series]
        window = total_since(series, now - WINDOW_SECONDS)
        fresh_stats = [pod_series.fresh_stats(now) for pod_series in series]
        ready_pods = [replicas[name][0] for name in _ready_names(replicas)]
        return RevisionStats(
            revision=revision,
            pods=sum(map(len, replicas.values())),
            replicas=len(replicas),
            serving=sum(is_in_service(pod) for pod in ready_pods),
            k=sorted({stats.engine.k for stats in fresh_stats if stats}),
            acceptance=window.probes.matched / window.probes.count if window.probes.count else None,
            measures=_measure_slos(window, slo),
        )
