"""The observed state of one deployment. A decision depends on this and on the time, and on nothing else."""

from dataclasses import dataclass, field

from pydantic import TypeAdapter

from specfleet_api.commands import CommandVerb
from specfleet_api.golden import GoldenSummary
from specfleet_api.pod import PodSize
from specfleet_api.resource import Spec
from specfleet_api.stats import PodStats
from specfleet_api.status import Cause, Status
from specfleet_operator.mirror_series import MirrorSeries
from specfleet_operator.revisions import ResolvedPool, RevisionRecord, digest
from specfleet_operator.series import StatsSeries

# The keys of `Snapshot.api_errors` for the two kinds of Job.
DISK_FULL = "DiskFull"  # The reason for a pod whose claim, or whose own limit of disk, is too small.
PROBE_JOB = "probes"
GOLDEN_JOB = "golden"


@dataclass(frozen=True)
class ContainerExit:
    code: int
    reason: str  # The kubelet's reason, such as OOMKilled.
    message: str
    time: float = 0.0
    pod: str | None = None
    node: str | None = None
    run_seconds: float = 0.0  # How long the container had run.

    @property
    def description(self) -> str:
        return f"{self.message or self.reason} (exit code {self.code})"


@dataclass(frozen=True)
class CrashHistory:
    """The crashes of the groups that a pipeline group replaces. It is stored in an annotation on the new pods."""

    counts: dict[str, int]  # By the stage that failed first.
    last: ContainerExit


CRASH_HISTORY = TypeAdapter(CrashHistory)


@dataclass(frozen=True, eq=False)
class Replica:
    """One unit of capacity: a single pod or, with pipeline parallelism, a group that has a pod for each stage."""

    name: str  # The name of the pod that takes requests.
    revision: str  # For a draft pool's replica, this is the pool's name.
    ready: bool = False
    ready_changed_at: float = 0.0
    in_service: bool = False  # The Service selects it, whether or not it is ready.
    left_service_at: float | None = None
    finished: bool = False  # It will never run again, as after an eviction.
    obstacle: Cause | None = None  # What keeps it from being scheduled, pulled or created.
    restarts: int = 0  # For a group, this is the most crashes that one stage has caused.
    last_exit: ContainerExit | None = None  # Of the runtime container, unless that has been ready since.
    running_since: float | None = None  # When that container started, if it runs now.
    series: StatsSeries = field(default_factory=StatsSeries)
    address: str | None = None  # The IP address of the pod that takes requests.
    node: str | None = None
    avoided_nodes: frozenset[str] = frozenset()  # The faulty nodes that its affinity excludes.
    memory_limit: str | None = None  # Of the runtime container, as a Kubernetes quantity.
    sized_for: PodSize = field(default_factory=PodSize)  # What the model was known to need when it was created.
    has_shared_cache: bool = False  # Its cache is a volume that would be the same on another node.

    # The remaining fields describe a pipeline group.
    num_stages: int = 1
    blocked_pod: str | None = None  # The pod that has the obstacle.
    blocked_node: str | None = None  # That pod's node.
    crashes: dict[str, int] = field(default_factory=dict)  # Those of the groups that it replaces, by stage.
    incomplete: bool = False  # One of its pods was deleted, or never created.
    crashed: bool = False  # This group crashed. Otherwise `last_exit` is that of the group that it replaces.

    @property
    def is_serving(self) -> bool:
        return self.ready and self.in_service

    @property
    def is_unschedulable(self) -> bool:
        return self.obstacle is not None and self.obstacle.reason == "Unschedulable"


@dataclass(frozen=True)
class ObservedGateway:
    exists: bool = False  # Its Deployment does.
    is_selected: bool = False  # The Service selects its pods.
    is_policy_in_force: bool = False  # A NetworkPolicy keeps other clients from the runtime's pods.
    num_ready: int = 0
    num_up_to_date: int = 0  # Ready pods that run the spec's settings.
    num_outdated: int = 0  # Pods that run earlier settings, including those that are only finishing their streams.
    start_error: str | None = None  # Why a pod cannot be created or started.
    scheduling_error: str | None = None  # Why a pod has no node yet.
    unschedulable_since: float = 0.0  # When that pod was created.
    # Refused requests by the key's fingerprint, since its pods started. Only a watch window that needs them has them.
    refused_keys: dict[str, int] = field(default_factory=dict)
    mirror: MirrorSeries = field(default_factory=MirrorSeries)  # It is empty unless a canary is at a step of 0.


@dataclass(frozen=True)
class GoldenCheck:
    """A run of `specfleet eval` that a decision asks for."""

    subject: str  # Checks that settle the same question have the same subject, whichever pods they call.
    revision: str
    pod: str
    tolerance: float
    against: str | None = None  # A pod of the stable revision, whose outputs are the baseline.

    @property
    def key(self) -> str:
        return digest([self.subject, self.pod, self.against, self.tolerance])


@dataclass(frozen=True)
class GoldenRun:
    """A golden Job that exists, with its result if it has ended."""

    name: str
    subject: str
    key: str | None  # That of its GoldenCheck. The CronJob's Jobs have none.
    ended_at: float | None = None
    summary: GoldenSummary | None = None
    error: str | None = None  # Why it has not started, or why it ended without a summary.


@dataclass(frozen=True)
class Snapshot:
    generation: int
    spec: Spec
    revision: str  # The revision that the spec describes.
    status: Status  # As stored, before this decision.
    replicas: tuple[Replica, ...] = ()  # Terminating pods are left out.
    records: dict[str, RevisionRecord] = field(default_factory=dict)  # By revision.
    commands: dict[CommandVerb, str] = field(default_factory=dict)  # The value of each command's annotation.
    name: str = ""
    spec_fields: dict[str, str] = field(default_factory=dict)  # See `revision_diff.flatten_spec`.

    num_terminating: int = 0  # These pods may still hold a GPU. Those that will never end are left out.
    pool_replicas: tuple[Replica, ...] = ()  # Of every draft pool.
    has_service: bool = True
    service_conflict: Cause | None = None  # Something else owns a Service of this name.
    # Why the API server refused a write. The key is a revision or a pool's name for a pod, PROBE_JOB or GOLDEN_JOB for
    # a Job, and otherwise the plural of the kind, such as "services".
    api_errors: dict[str, str] = field(default_factory=dict)
    newer_images: dict[str, str] = field(default_factory=dict)  # The chart's image, for revisions with an older one.

    gateway: ObservedGateway = field(default_factory=ObservedGateway)
    golden_runs: tuple[GoldenRun, ...] = ()
    golden_edition: str = ""  # A digest of the golden check's settings.
    golden_scheduled: bool = False  # The golden check's CronJob exists.

    @property
    def serving_replicas(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_serving]

    def replicas_of(self, revision: str | None) -> list[Replica]:
        return [replica for replica in self.replicas if replica.revision == revision]

    def series_of(self, revision: str | None) -> list[StatsSeries]:
        return [replica.series for replica in self.replicas_of(revision)]

    def stats_of(self, revision: str | None) -> list[PodStats]:
        """The latest statistics of each of the revision's pods that has been scraped."""
        return [series.latest for series in self.series_of(revision) if series.latest]

    def pool_of(self, revision: str) -> ResolvedPool | None:
        record = self.records.get(revision)
        return record.resolved.pool if record else None

    def replicas_in_pool(self, name: str) -> list[Replica]:
        return [replica for replica in self.pool_replicas if replica.revision == name]
