"""Creates, labels and deletes the pods of runtimes and draft pools, and writes the disruption budgets over them."""

from collections.abc import Iterable, Iterator

from specfleet_api.learning import LEARNING_ANNOTATION
from specfleet_api.pod import (
    BEHIND_GATEWAY_ANNOTATION,
    DRAIN_ANNOTATION,
    FIRST_TOKEN_ANNOTATION,
    K_ANNOTATION,
    MIN_ACCEPTANCE_ANNOTATION,
    POOL_KEY_VARIABLE,
    REVISION_LABEL,
    TIME_PER_TOKEN_ANNOTATION,
)
from specfleet_operator.act.context import ActContext
from specfleet_operator.decide.health.pod_sizes import pod_size
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import (
    AVOIDED_NODES_ANNOTATION,
    SERVING_LABEL,
    SERVING_LATER_STAGE,
    deployment_selector,
    format_selector,
)
from specfleet_operator.manifests import disruption_budgets, pods
from specfleet_operator.manifests.common import peer_keys
from specfleet_operator.manifests.common.autoscalers import eviction_annotations
from specfleet_operator.manifests.common.merge import strategic_merge
from specfleet_operator.manifests.common.pod_spec import grace_period_seconds
from specfleet_operator.manifests.pipeline_groups import replica_pods
from specfleet_operator.manifests.pod_requests import with_requests
from specfleet_operator.observe.pods import has_gate, is_held_by_gate
from specfleet_operator.observe.replicas import num_stages
from specfleet_operator.snapshot import Replica

# A rejected budget stalls nothing, so it may stay rejected for good, and is retried less often than other objects.
BUDGET_RETRY_SECONDS = 60.0


async def sync_labels_and_annotations(context: ActContext) -> None:
    """Moves replicas into and out of the Service, and gives each pod its current settings."""
    placement = context.decision.placement
    staying = context.live.replicas.keys() - placement.delete
    serving = [name for name in staying if name in placement.serving]
    not_serving = [name for name in staying if name not in placement.serving]

    # Pods join the Service before any leaves it, so that it is never empty. One whose gate opens joins only once its
    # kubelet has noticed, and the event for that causes another reconcile.
    is_joining = any(is_held_by_gate(pod) for name in serving for pod in context.live.replicas[name])
    for replica_name in serving + not_serving:
        for pod in context.live.replicas[replica_name]:
            if not _is_leaving_by_gate(context, pod, replica_name):
                label = _serving_label(pod, replica_name, is_serving=replica_name in placement.serving)
                await context.writer.update_pod(pod, _annotations(context, pod, replica_name), {SERVING_LABEL: label})
                await context.writer.set_gate(pod, is_open=True)
            elif not is_joining:
                await context.writer.update_pod(pod, _annotations(context, pod, replica_name))
                await context.writer.set_gate(pod, is_open=False)

    for replica in context.live.pool_replicas.values():
        for pod in replica:
            await context.writer.set_gate(pod, is_open=True)


def _is_leaving_by_gate(context: ActContext, pod: JsonObject, replica_name: str) -> bool:
    """Such a pod stays selected, as an unready endpoint, until its requests are done. Cilium then lets them finish."""
    is_selected = (
        pod["metadata"]["labels"].get(SERVING_LABEL) == "true" and not context.decision.service_selects_gateway
    )
    return has_gate(pod) and is_selected and replica_name in context.decision.placement.finishing


def _annotations(context: ActContext, pod: JsonObject, replica_name: str) -> JsonObject:
    revision = pod["metadata"]["labels"].get(REVISION_LABEL, "")
    # What was removed from the spec must be removed from the pod too.
    annotations: JsonObject = {TIME_PER_TOKEN_ANNOTATION: None, FIRST_TOKEN_ANNOTATION: None}
    annotations[LEARNING_ANNOTATION] = None
    annotations[BEHIND_GATEWAY_ANNOTATION] = None
    annotations |= _runtime_settings(context, revision, replica_name)
    annotations[DRAIN_ANNOTATION] = "true" if replica_name in context.decision.placement.draining else None

    record = context.live.records.get(revision)
    if record:
        is_protected = replica_name in context.decision.protected_replicas
        annotations |= eviction_annotations(record.resolved.template, is_protected=is_protected)
    return annotations


def _serving_label(pod: JsonObject, replica_name: str, *, is_serving: bool) -> str | None:
    if is_serving:
        takes_requests = pod["metadata"]["name"] == replica_name
        return "true" if takes_requests else SERVING_LATER_STAGE
    has_served = pod["metadata"]["labels"].get(SERVING_LABEL)
    return "false" if has_served else None


def _runtime_settings(context: ActContext, revision: str, replica_name: str = "") -> dict[str, str]:
    """The settings that a running pod follows, as annotations."""
    spec = context.live.spec
    annotations = {MIN_ACCEPTANCE_ANNOTATION: f"{spec.speculation.min_acceptance:g}"}
    if spec.slo.time_per_token:
        annotations[TIME_PER_TOKEN_ANNOTATION] = f"{spec.slo.time_per_token.limit:g}"
    if spec.slo.time_to_first_token and spec.slo.on_overload == "Shed":
        annotations[FIRST_TOKEN_ANNOTATION] = f"{spec.slo.time_to_first_token.limit:g}"
    gateway = context.decision.status.gateway
    if gateway and gateway.sealed:
        annotations[BEHIND_GATEWAY_ANNOTATION] = "true"

    k = context.decision.k_by_revision.get(revision)
    if k is not None:
        annotations[K_ANNOTATION] = str(k)

    decision = context.decision
    learning = decision.learning_by_replica.get(replica_name) or decision.learning_by_revision.get(revision)
    if learning:
        annotations[LEARNING_ANNOTATION] = learning.model_dump_json(exclude_defaults=True)
    return annotations


async def delete_replicas(context: ActContext) -> None:
    for name, drain_seconds in context.decision.placement.delete.items():
        await _delete_pods(context, context.live.replicas[name], drain_seconds)
    for name in context.decision.pools.delete:
        await _delete_pods(context, context.live.pool_replicas[name], drain_seconds=0)


async def _delete_pods(context: ActContext, replica: list[JsonObject], drain_seconds: float) -> None:
    for pod in replica:
        path = f"pods/{pod['metadata']['name']}"
        await context.writer.delete(path, gracePeriodSeconds=grace_period_seconds(drain_seconds))


async def create_runtime_replicas(context: ActContext) -> None:
    live = context.live
    placement = context.decision.placement
    for revision, predecessor in _with_predecessors(placement.create, placement.crashed_groups):
        record = live.records.get(revision)
        if record is None:
            continue  # Status reports that the record is missing.

        annotations = _runtime_settings(context, revision)
        annotations |= eviction_annotations(record.resolved.template, is_protected=True)
        pod = pods.runtime_pod(live.resource, revision, record, annotations, live.spec.rollout.drain_timeout)
        pod = with_requests(pod, pod_size(context.decision.status.needs, revision))
        pod = _avoid_nodes(context, pod, revision)
        if record.resolved.pool:
            pod = peer_keys.with_key(pod, POOL_KEY_VARIABLE, await _pool_key(context))
        bodies = replica_pods(pod, record.resolved.stages, predecessor)
        await context.writer.create_all("pods", bodies, rejection_key=revision)


async def create_pool_replicas(context: ActContext) -> None:
    placement = context.decision.pools
    for pool_name, predecessor in _with_predecessors(placement.create, placement.crashed_groups):
        pool = placement.desired[pool_name]
        pod = pods.pool_pod(context.live.resource, pool)
        pod = peer_keys.with_key(pod, POOL_KEY_VARIABLE, await _pool_key(context))
        pod = with_requests(pod, pod_size(context.decision.status.needs, pool_name))
        pod = _avoid_nodes(context, pod, pool_name)
        await context.writer.create_all("pods", replica_pods(pod, pool.stages, predecessor), rejection_key=pool_name)


def _with_predecessors(
    revisions: Iterable[str], crashed_groups: Iterable[Replica]
) -> Iterator[tuple[str, Replica | None]]:
    """Pairs each replica that is to be created with a crashed group of the same revision, while there are any left."""
    unpaired = list(crashed_groups)
    for revision in revisions:
        predecessor = next((replica for replica in unpaired if replica.revision == revision), None)
        if predecessor:
            unpaired.remove(predecessor)
        yield revision, predecessor


def _avoid_nodes(context: ActContext, pod: JsonObject, revision: str) -> JsonObject:
    for node in sorted(context.decision.avoided_nodes(revision)):
        pod = pods.exclude_node(pod, node)

    faulty_nodes = " ".join(sorted(context.decision.faulty_nodes(revision)))
    if faulty_nodes:
        pod = strategic_merge(pod, {"metadata": {"annotations": {AVOIDED_NODES_ANNOTATION: faulty_nodes}}})
    return pod


async def _pool_key(context: ActContext) -> str:
    """Every pod of one reconcile must get the same key, which may be a new one, so it is looked up only once."""
    if context.pool_key is None:
        # The pods are listed again, because `live` does not keep their containers' variables.
        selector = format_selector(deployment_selector(context.live.name))
        listed = await context.writer.kube.list_objects("pods", selector)
        context.pool_key = peer_keys.pool_key([pod for pod in listed if context.live.is_ours(pod)])
    return context.pool_key


async def sync_disruption_budgets(context: ActContext) -> None:
    live = context.live
    budget_spec = live.spec.disruption_budget
    desired = []
    if budget_spec.enabled:
        desired.append(disruption_budgets.runtime_budget(live.resource, budget_spec, _serving_replica_sizes(context)))
        if live.spec.gateway:
            desired.append(disruption_budgets.gateway_budget(live.resource, live.spec.gateway.replicas))
    await context.writer.sync("poddisruptionbudgets", desired, retry_seconds=BUDGET_RETRY_SECONDS)


def _serving_replica_sizes(context: ActContext) -> list[int]:
    """The number of pods in each replica that should serve. One that is missing counts as the stable revision's."""
    live = context.live
    decision = context.decision
    sizes = [num_stages(live.replicas[name][0]) for name in decision.placement.serving]

    stable = live.records.get(decision.status.stable_revision or live.revision)
    if stable:
        num_missing = decision.num_desired_serving - len(sizes)
        sizes += [stable.resolved.stages] * num_missing
    return sizes
