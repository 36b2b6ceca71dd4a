"""The whole decision of one reconcile, as a pure function of a snapshot and the time.

`decide` copies the stored status and runs these stages in order. A stage sees what earlier stages wrote, and writes
only the fields listed for it. Any stage may record events, which also sets `lastDecision`.

    Stage             Writes in status
    1. pods' health   faultyNodes, needs
    2. rollout        rollout, history, orders (`receipts` in the code), warmUntil, observedReplicas, heldReplicas,
                      latestRevision, stableRevision, canaryRevision, previousRevision
    3. gateway        gateway
    4. golden check   golden
    5. stable's SLO   nothing
    6. speculation    k, kChangedAt, pin, rollout.k, rollout.kChangedAt, acceptanceRate, acceptanceProbes;
                      then speedup, deviceHoursSaved, speedupMeasuredAt; then learning
    7. placement      nothing: it returns the pods to create, delete and route to
    8. counts         replicas, readyReplicas, scrapedReplicas, pools, precision, and three figures that follow from
                      placement: gateway.weights, rollout.trafficPercent and history[0].secondsToRecover
    9. conditions     conditions, observedGeneration

There is one exception. A promotion, a rollback, a restore, a pin or a breach that drafts explain must set K in stage 2,
so the rollout calls `speculation.fleet_k` to do that.
"""

from dataclasses import dataclass

from specfleet_api.learning import LearningConfig
from specfleet_api.status import Status
from specfleet_operator.decide import gateway, golden, records
from specfleet_operator.decide.health import faulty_nodes, pod_sizes
from specfleet_operator.decide.placement.desired import desired_state
from specfleet_operator.decide.placement.pools import PoolPlacement, place_pools
from specfleet_operator.decide.placement.protection import protected_replicas
from specfleet_operator.decide.placement.replicas import Placement, place_replicas, with_revision_deleted
from specfleet_operator.decide.progress import gets_synthetic_traffic
from specfleet_operator.decide.reconcile_state import DecisionEvent, ReconcileState
from specfleet_operator.decide.rollout.mirroring import MirrorPlan, plan_mirror
from specfleet_operator.decide.rollout.reconcile import reconcile_rollout, report_stable_breach
from specfleet_operator.decide.speculation import fleet_k, learning, sharing, speedup
from specfleet_operator.decide.status.conditions import update_conditions
from specfleet_operator.decide.status.counts import update_counts
from specfleet_operator.revisions import RevisionFindings, StatusBackup
from specfleet_operator.snapshot import Snapshot

FAST_REQUEUE_SECONDS = 0.5
BUSY_REQUEUE_SECONDS = 2.0
IDLE_REQUEUE_SECONDS = 4.0
BUSY_WINDOW_SECONDS = 30  # A deployment with traffic in this window counts as busy.
MAX_SYNTHETIC_TRAFFIC_PODS = 8  # Of the canary.


@dataclass(frozen=True)
class Decision:
    status: Status
    events: list[DecisionEvent]
    requeue_after_seconds: float

    placement: Placement
    pools: PoolPlacement
    k_by_revision: dict[str, int]
    learning_by_revision: dict[str, LearningConfig]
    learning_by_replica: dict[str, LearningConfig]  # For those that differ from their revision's.
    num_desired_serving: int
    protected_replicas: frozenset[str]  # An autoscaler must not evict these.
    has_terminating_pods: bool  # Their Services, NetworkPolicies and records stay until they are gone.

    # These are keyed by revision, and hold only what must change. A backup of None is to be removed.
    findings: dict[str, RevisionFindings]
    status_backups: dict[str, StatusBackup | None]
    records_to_delete: set[str]

    mirror: MirrorPlan | None
    synthetic_traffic_pods: tuple[str, ...]
    golden_jobs: golden.GoldenJobs
    should_delete_gateway: bool

    @property
    def service_selects_gateway(self) -> bool:
        return gateway.is_in_front(self.status)

    def faulty_nodes(self, revision: str) -> frozenset[str]:
        """The nodes that have failed this revision, or the draft pool of this name."""
        return faulty_nodes.barred_nodes(self.status.faulty_nodes, revision)

    def avoided_nodes(self, revision: str) -> frozenset[str]:
        """The nodes that the revision's new pods must avoid: the faulty ones, and the one that a node retry leaves."""
        progress = self.status.rollout
        if progress and progress.revision == revision and self.placement.excluded_node:
            return self.faulty_nodes(revision) | {self.placement.excluded_node}
        return self.faulty_nodes(revision)


def decide(snapshot: Snapshot, now: float) -> Decision:
    status = snapshot.status.model_copy(deep=True)
    state = ReconcileState(snapshot, now, status)

    faulty_nodes.update_faulty_nodes(state)
    pod_sizes.update_needs(state)
    reconcile_rollout(state)
    gateway.reconcile_gateway(state)
    golden.update_stable_result(state)
    report_stable_breach(state)
    fleet_k.reconcile_k(state)
    speedup.update_speedup(state)
    learning.reconcile_learning(state)

    desired = desired_state(snapshot, status, now)
    placement = place_replicas(snapshot, desired, now)
    if records.must_recreate_record(snapshot, status):
        placement = with_revision_deleted(placement, snapshot)
    pools = place_pools(snapshot, status, placement, now)
    mirror = plan_mirror(snapshot, status, placement)

    update_counts(state, desired, placement, pools)
    update_conditions(state, desired, placement)

    has_terminating_pods = bool(snapshot.num_terminating or pools.delete)
    record_changes = records.plan_record_changes(snapshot, status, has_terminating_pods)
    return Decision(
        status=status,
        events=state.events,
        requeue_after_seconds=_requeue_after_seconds(state, placement),
        placement=placement,
        pools=pools,
        k_by_revision=fleet_k.k_by_revision(status),
        learning_by_revision=sharing.configs_by_revision(snapshot),
        learning_by_replica=sharing.configs_by_replica(snapshot, status, now),
        num_desired_serving=desired.num_serving,
        protected_replicas=protected_replicas(snapshot, desired, placement, now),
        has_terminating_pods=has_terminating_pods,
        findings=record_changes.findings,
        status_backups=record_changes.status_backups,
        records_to_delete=record_changes.delete,
        mirror=mirror,
        synthetic_traffic_pods=_synthetic_traffic_pods(state, placement, mirror),
        golden_jobs=golden.plan_jobs(state),
        should_delete_gateway=gateway.should_delete(snapshot, status, now),
    )


def _synthetic_traffic_pods(state: ReconcileState, placement: Placement, mirror: MirrorPlan | None) -> tuple[str, ...]:
    """The canary's pods, and one stable pod so that there are step times to compare theirs with."""
    progress = state.status.rollout
    if not (progress and gets_synthetic_traffic(progress)):
        return ()

    def serving_pods(revision: str | None) -> list[str]:
        replicas = state.snapshot.replicas_of(revision)
        return sorted(replica.name for replica in replicas if replica.ready and replica.name in placement.serving)

    canary_pods = [mirror.canary_pod] if mirror else serving_pods(progress.revision)
    if not canary_pods:
        return ()
    stable_pods = serving_pods(state.status.stable_revision)
    return (*canary_pods[:MAX_SYNTHETIC_TRAFFIC_PODS], *stable_pods[:1])


def _is_verdict_near(state: ReconcileState) -> bool:
    progress = state.status.rollout
    if progress is None or progress.phase == "Paused":
        return False
    if not any(replica.ready for replica in state.snapshot.replicas_of(progress.revision)):
        return False
    return progress.phase != "Watching" or state.is_breach_suspected


def _requeue_after_seconds(state: ReconcileState, placement: Placement) -> float:
    """Each reconcile scrapes every pod, so reconciles are frequent only when something is about to be decided."""
    if placement.retiring or _is_verdict_near(state):
        return FAST_REQUEUE_SECONDS
    since = state.now - BUSY_WINDOW_SECONDS
    is_busy = any(replica.series.traffic_since(since) for replica in state.snapshot.replicas)
    return BUSY_REQUEUE_SECONDS if is_busy else IDLE_REQUEUE_SECONDS
