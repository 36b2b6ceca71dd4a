"""Everything that a decision may depend on."""

from dataclasses import dataclass, field

from specfleet_api.orders import Verb
from specfleet_api.resource import Spec
from specfleet_api.status import Cause, Status
from specfleet_operator.revisions import Record
from specfleet_operator.series import Series


@dataclass(frozen=True)
class Exited:
    code: int
    reason: str  # the kubelet's, such as OOMKilled
    message: str


@dataclass(frozen=True, eq=False)
class Replica:
    """One unit of capacity: today, one pod. Terminating pods are no capacity, and are not in a snapshot."""

    name: str
    revision: str
    ready: bool = False
    ready_changed: float = 0.0
    serving: bool = False  # the Service selects it
    left: float | None = None  # when it left the Service, if it has
    finished: bool = False  # evicted or the like: it will never run again
    obstacle: Cause | None = None  # what keeps it from being scheduled, pulled or created
    restarts: int = 0
    exited: Exited | None = None  # the runtime container's last end
    series: Series = field(default_factory=Series)
    node: str | None = None


@dataclass(frozen=True)
class Snapshot:
    generation: int
    spec: Spec
    revision: str  # the one that the spec describes
    status: Status
    replicas: tuple[Replica, ...] = ()
    records: dict[str, Record] = field(default_factory=dict)
    orders: dict[Verb, str] = field(default_factory=dict)  # each annotation's value
    terminating: int = 0  # pods on their way out, which may still hold a GPU
    conflict: Cause | None = None  # the Service's name is taken
    refusals: dict[str, Cause] = field(default_factory=dict)  # by revision: why the API server refused its last pod
    probe_refusal: Cause | None = None  # and why it refused the probe Job
    newer_images: dict[str, str] = field(default_factory=dict)  # by revision: the chart's image, where it has moved on
    name: str = ""

    def of(self, revision: str | None) -> list[Replica]:
        return [replica for replica in self.replicas if replica.revision == revision]
