"""A simulated cluster with a simulated clock, around the operator's real `decide`.

Each tick advances the clock, lets every pod start or serve, builds a snapshot, decides and applies the decision. A pod
behaves according to its model's name, so a test makes a bad revision by applying a model that it has set up as bad.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace

from pod_model import Behaviour, PodModel
from specfleet_api.commands import UserCommand
from specfleet_api.pod import Exit, PodSize
from specfleet_api.resource import Spec
from specfleet_api.status import Cause, Status
from specfleet_operator.decide.decision import decide
from specfleet_operator.decide.health.pod_sizes import pod_size
from specfleet_operator.revision_diff import flatten_spec
from specfleet_operator.revisions import ResolvedPool, ResolvedRevision, RevisionRecord, revision_of
from specfleet_operator.series import StatsSeries
from specfleet_operator.snapshot import ContainerExit, Replica, Snapshot

UNSCHEDULABLE = Cause(reason="Unschedulable", message="Insufficient gpu.")


@dataclass
class PodStartup:
    """How long a pod takes to load once it is scheduled, and how it fails, if it does."""

    seconds: float = 5.0
    exited: ContainerExit | None = None
    obstacle: Cause | None = None
    needs: PodSize = field(default_factory=PodSize)  # A smaller pod exits, and asks for this.


@dataclass
class SimulatedPod:
    replica: Replica
    model: str
    counters: PodModel
    node: str | None = None  # Where it will be scheduled. None if its affinity excludes every node.
    scheduled_at: float | None = None
    readable: bool = True
    behaviour: Behaviour | None = None  # This overrides the behaviour of its node and of its model.


@dataclass
class Fleet:
    tick_seconds: float = 0.5
    gpus: int = 1000
    traffic: bool = True
    synthetic_traffic_arrives: bool = True
    now: float = 1_800_000_000.0
    nodes: tuple = ("only",)  # New pods go to each node in turn.
    commands: dict = field(default_factory=dict)  # The annotations' values, by verb.
    behaviours: dict = field(default_factory=lambda: defaultdict(Behaviour))  # By model.
    startups: dict = field(default_factory=lambda: defaultdict(PodStartup))  # By model.
    # These two are by node, and override the two above.
    node_behaviours: dict = field(default_factory=dict)
    node_startups: dict = field(default_factory=dict)
    pool_exits: dict = field(default_factory=dict)  # How a draft pool's pods fail, by the pool's model.

    def __post_init__(self):
        self.status = Status()
        self.generation = 0
        self.pods = {}
        self.pool = {}  # The model of each draft pool pod, by the pod's name.
        self.records = {}
        self.synthetic_traffic_pods = ()
        self.pod_numbers = itertools.count()

        # What has happened, for tests to check.
        self.events = []
        self.num_status_writes = 0
        self.min_serving = None
        self.max_pods = 0

    # What a test does.

    def apply(self, model="good", **spec):
        self.raw_spec = {"model": {"name": model}} | spec
        self.spec = Spec.model_validate(self.raw_spec)
        self.spec_fields = flatten_spec(self.raw_spec)
        self.revision = revision_of(self.raw_spec)
        self.generation += 1
        return self.revision

    def start_steady(self, model="good", **spec):
        """Applies a first revision, lets it serve for a while, and forgets what has happened so far."""
        revision = self.apply(model, **spec)
        self.run_until(lambda: self.is_true("Ready"))
        self.run(10)
        self.events = []
        self.min_serving = len(self.serving())
        self.num_status_writes = 0
        return revision

    def send_command(self, verb, **fields):
        """Sends a command as the plugin does, and returns its receipt."""
        defaults = {"revision": self.status.revision_for_command(verb), "issued": self.now}
        self.commands[verb] = UserCommand(**defaults | fields).model_dump_json(by_alias=True, exclude_none=True)
        self.tick()
        return self.status.receipt(verb)

    def add_node(self, node):
        """The pods that have no node get this one."""
        self.nodes += (node,)
        for pod in self.pods.values():
            pod.node = pod.node or node

    def change_leader(self):
        """Forgets all that an operator holds only in memory."""
        for pod in self.pods.values():
            left_service_at = self.now if pod.replica.left_service_at else None
            pod.replica = replace(pod.replica, series=StatsSeries(), left_service_at=left_service_at)

    def run(self, seconds):
        for _ in range(round(seconds / self.tick_seconds)):
            self.tick()

    def run_until(self, is_reached, limit=600):
        """Returns the seconds that it took."""
        started_at = self.now
        self.tick()
        while not is_reached():
            assert self.now - started_at < limit, (self.status, self.events)
            self.tick()
        return self.now - started_at

    # What a test sees.

    def is_true(self, condition_type):
        condition = self.status.condition(condition_type)
        return condition is not None and condition.status == "True"

    def reason(self, condition_type="Ready"):
        return self.status.condition(condition_type).reason

    def event_messages(self, reason):
        return [event.message for event in self.events if event.reason == reason]

    def serving(self):
        """The model of each pod that gets traffic."""
        return sorted(pod.model for pod in self.pods.values() if pod.replica.is_serving)

    def models(self):
        """The model of each pod."""
        return sorted(pod.model for pod in self.pods.values())

    # The simulation.

    def tick(self):
        self.now += self.tick_seconds
        for pod in self.pods.values():
            self._advance_pod(pod)

        self.apply_decision(self.decide())

        self.max_pods = max(self.max_pods, len(self.pods))
        if self.min_serving is not None:
            self.min_serving = min(self.min_serving, len(self.serving()))

    def decide(self):
        return decide(self.snapshot(), self.now)

    def snapshot(self):
        return Snapshot(
            generation=self.generation,
            spec=self.spec,
            revision=self.revision,
            status=self.status,
            replicas=tuple(pod.replica for pod in self.pods.values()),
            records=dict(self.records),
            commands=self.commands,
            name="chat",
            spec_fields=self.spec_fields,
            pool_replicas=tuple(self._pool_replica(name, model) for name, model in self.pool.items()),
        )

    def behaviour_of(self, pod):
        return pod.behaviour or self.node_behaviours.get(pod.node) or self.behaviours[pod.model]

    def gets_requests(self, replica):
        return replica.in_service

    def apply_decision(self, decision):
        if decision.status != self.status:
            self.num_status_writes += 1
            # It goes through JSON, as it would in the API server.
            stored = decision.status.model_dump(mode="json", by_alias=True, exclude_none=True)
            self.status = Status.model_validate(stored)
        self.events += decision.events
        self.synthetic_traffic_pods = decision.synthetic_traffic_pods

        self._update_service(decision.placement.serving)
        self._update_records(decision)

        for name in decision.pools.delete:
            del self.pool[name]
        for model in decision.pools.create:
            self.pool[f"{model}-{next(self.pod_numbers)}"] = model
        for name in decision.placement.delete:
            del self.pods[name]
        for revision in decision.placement.create:
            self._create_pod(revision, decision)

    def _pool_replica(self, name, model):
        last_exit = self.pool_exits.get(model)
        if last_exit is None:
            return Replica(name, model, ready=True)
        return Replica(name, model, ready_changed_at=self.now, last_exit=last_exit)

    def _advance_pod(self, pod):
        if pod.scheduled_at is None:
            num_gpus_used = sum(other.scheduled_at is not None for other in self.pods.values())
            if num_gpus_used >= self.gpus or pod.node is None:
                pod.replica = replace(pod.replica, obstacle=UNSCHEDULABLE)
                return
            pod.scheduled_at = self.now
            pod.replica = replace(pod.replica, node=pod.node)

        replica = pod.replica
        startup = self.node_startups.get(pod.node) or self.startups[pod.model]
        is_loaded = self.now - pod.scheduled_at >= startup.seconds
        last_exit = startup.exited if is_loaded else None
        if startup.needs.at_least(replica.sized_for) != replica.sized_for:
            last_exit = ContainerExit(Exit.NEEDS_LARGER_POD, "Error", startup.needs.message)
        ready = is_loaded and not (last_exit or startup.obstacle)
        pod.replica = replace(
            replica,
            ready=ready,
            ready_changed_at=replica.ready_changed_at if ready == replica.ready else self.now,
            series=self._serve_and_scrape(pod) if ready else replica.series,
            last_exit=last_exit,
            restarts=replica.restarts + 1 if last_exit else replica.restarts,
            obstacle=startup.obstacle,
        )

    def _serve_and_scrape(self, pod):
        replica = pod.replica
        has_clients = self.traffic and self.gets_requests(replica)
        has_synthetic_traffic = self.synthetic_traffic_arrives and replica.name in self.synthetic_traffic_pods
        pod.counters.run(self.tick_seconds, self.behaviour_of(pod), traffic=has_clients or has_synthetic_traffic)

        series = replace(replica.series, first_tried_at=replica.series.first_tried_at or self.now)
        return series.after_reading(pod.counters.reading(), self.now) if pod.readable else series

    def _update_service(self, members):
        for name, pod in self.pods.items():
            if name in members:
                pod.replica = replace(pod.replica, in_service=True, left_service_at=None)
            elif pod.replica.in_service:
                pod.replica = replace(pod.replica, in_service=False, left_service_at=self.now)

    def _update_records(self, decision):
        for revision, findings in decision.findings.items():
            self.records[revision] = self.records[revision].model_copy(update={"findings": findings})
        for revision, backup in decision.status_backups.items():
            self.records[revision] = self.records[revision].model_copy(update={"status_backup": backup}, deep=True)
        if self.revision not in self.records:
            self.records[self.revision] = RevisionRecord(name=self.revision, resolved=self._blueprint())
        for revision in decision.records_to_delete:
            del self.records[revision]

    def _blueprint(self):
        resolved = ResolvedRevision(
            model=self.spec.model.name,
            template={"spec": {"containers": [{"image": self.spec.image}]}},
            retry_token=self.status.retry_token,
            tls_secret=self.spec.tls_secret_ref.name if self.spec.tls_secret_ref else None,
            spec_fields=self.spec_fields,
        )
        pool = self.spec.speculation.pool
        if pool:  # A simulated pool is named after its model.
            resolved.pool = ResolvedPool(name=pool.model.name, template={}, stages=1, replicas=pool.replicas)
        return resolved

    def _create_pod(self, revision, decision):
        number = next(self.pod_numbers)
        model = self.records[revision].resolved.model
        name = f"{model}-{number}"
        replica = Replica(name, revision, ready_changed_at=self.now, avoided_nodes=decision.faulty_nodes(revision))
        replica = replace(replica, address=f"10.0.{number // 256}.{number % 256}")
        replica = replace(replica, sized_for=pod_size(decision.status.needs, revision))
        nodes = [node for node in self.nodes if node not in decision.avoided_nodes(revision)]
        node = nodes[number % len(nodes)] if nodes else None
        self.pods[name] = SimulatedPod(replica, model, PodModel(seed=number), node)
