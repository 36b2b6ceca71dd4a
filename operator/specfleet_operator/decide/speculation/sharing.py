"""Tells each pod which learned drafter to use, where to fetch it, and who may fetch it from the pod.

The weights go from pod to pod, and the operator handles only digests, addresses and public keys. A drafter fits one
model, so pods share it only within a *lineage*. A canary of the same model therefore gets the stable revision's
drafter, and one of another model starts without any. The pods of an earlier lineage keep what they have, for a
rollback.
"""

from dataclasses import dataclass

from yarl import URL

from specfleet_api.learning import LearningConfig
from specfleet_api.pod import ADMIN_PORT
from specfleet_api.sections.learning import LearningStatus
from specfleet_api.stats import DrafterSharing, LearningStats
from specfleet_api.status import Status
from specfleet_operator.revisions import digest
from specfleet_operator.snapshot import Replica, Snapshot

MODEL_FIELDS = ("model.revision", "model.adapter", "model.adapterRevision")  # Beside the name, these choose weights.
MAX_SOURCES = 3


@dataclass(frozen=True)
class Peer:
    """A ready replica of the lineage that can use a learned drafter."""

    replica: Replica
    learning: LearningStats
    sharing: DrafterSharing

    @property
    def name(self) -> str:
        return self.replica.name

    @property
    def drafter(self) -> str:
        return self.sharing.drafter


def peers_of(snapshot: Snapshot, lineage: str, now: float) -> list[Peer]:
    peers = []
    for replica in sorted(snapshot.replicas, key=lambda replica: replica.name):
        stats = replica.series.fresh_stats(now)
        if not (replica.ready and stats and stats.sharing and stats.engine.learning):
            continue
        if stats.sharing.lineage == lineage and not stats.engine.learning.refusal:
            peers.append(Peer(replica, stats.engine.learning, stats.sharing))
    return peers


def configs_by_revision(snapshot: Snapshot) -> dict[str, LearningConfig]:
    """What a pod is told unless it has a part to play: to keep the drafter that it has."""
    spec = snapshot.spec.speculation.learning
    if spec is None:
        return {}

    excluded_keys = tuple(sorted(set(spec.excluded_keys)))
    configs = {}
    for revision, record in snapshot.records.items():
        fields = record.resolved.spec_fields or {}
        # The keys are part of it, because a drafter may hold traces of a tenant who has since been left out.
        lineage = digest([record.resolved.model, [fields.get(path) for path in MODEL_FIELDS], excluded_keys])
        configs[revision] = LearningConfig(lineage=lineage, excluded_keys=excluded_keys)
    return configs


def configs_by_replica(snapshot: Snapshot, status: Status, now: float) -> dict[str, LearningConfig]:
    learning = status.learning
    default = configs_by_revision(snapshot).get(status.stable_revision or "")
    if not (learning and default):
        return {}

    changes: dict[str, dict[str, object]] = {}
    peers = peers_of(snapshot, learning.lineage, now)
    behind = [peer for peer in peers if _is_behind(peer, learning)]
    if behind and not learning.drafter:
        changes = {peer.name: {"drafter": ""} for peer in behind}
    elif behind:
        sources = [peer for peer in peers if peer.drafter == learning.drafter and peer.replica.address][:MAX_SOURCES]
        urls = tuple(_admin_url(source.replica) for source in sources)
        readers = tuple(peer.sharing.public_key for peer in behind)
        changes = {peer.name: {"drafter": learning.drafter, "sources": urls} for peer in behind}
        changes |= {source.name: {"readers": readers} for source in sources}

    if learning.learner:
        changes.setdefault(learning.learner, {})["trains"] = True
    return {name: default.model_copy(update=change) for name, change in changes.items()}


def _is_behind(peer: Peer, learning: LearningStatus) -> bool:
    if learning.drafter is None or peer.name == learning.learner:
        return False
    has_rejected_it = bool(learning.drafter) and peer.learning.rejected == learning.drafter
    return peer.drafter != learning.drafter and not has_rejected_it


def _admin_url(replica: Replica) -> str:
    return str(URL.build(scheme="http", host=replica.address or "", port=ADMIN_PORT))
