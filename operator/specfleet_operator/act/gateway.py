"""Writes the gateway's Deployment, and the routes of its pods."""

from collections import defaultdict

from specfleet_api.routes import ROUTES_ANNOTATION
from specfleet_operator.act.context import ActContext
from specfleet_operator.act.diff import with_spec_hash
from specfleet_operator.manifests import gateway
from specfleet_operator.manifests.common.autoscalers import eviction_annotations
from specfleet_operator.manifests.common.jobs import PodEndpoint
from specfleet_operator.observe.pods import has_ended


async def sync_routes(context: ActContext) -> None:
    gateway_status = context.decision.status.gateway
    if gateway_status is None:
        return

    backends = _backends_by_revision(context)
    mirror = _mirror_endpoints(context)
    is_alone = context.live.spec.gateway is not None and context.live.spec.gateway.replicas == 1
    for pod in context.live.gateway_pods:
        routes = gateway.routes_annotation(pod, context.live.spec, gateway_status.weights, backends, mirror)
        await context.writer.update_pod(pod, {ROUTES_ANNOTATION: routes} | eviction_annotations(is_protected=is_alone))


def _backends_by_revision(context: ActContext) -> dict[str, list[PodEndpoint]]:
    backends = defaultdict(list)
    for name in sorted(context.decision.placement.serving):
        if _has_address(context, name):
            backends[context.live.revision_of_pod(name)].append(context.endpoint_of(name))
    return backends


def _mirror_endpoints(context: ActContext) -> gateway.MirrorEndpoints | None:
    plan = context.decision.mirror
    if plan is None or not _has_address(context, plan.canary_pod):
        return None
    source = None
    if plan.source_pod and _has_address(context, plan.source_pod):
        source = context.endpoint_of(plan.source_pod)
    return gateway.MirrorEndpoints(plan.revision, context.endpoint_of(plan.canary_pod), source)


def _has_address(context: ActContext, pod_name: str) -> bool:
    """A pod that has ended still shows its IP address, though another pod may have it by now."""
    pod = context.live.pods.get(pod_name)
    return pod is not None and "podIP" in pod["status"] and not has_ended(pod)


async def sync_deployment(context: ActContext) -> None:
    """After `spec.gateway` is removed, the Deployment stays unchanged until its clients have moved away."""
    live = context.live
    template = gateway.pod_template(live.name, live.spec, context.decision.status, live.records, context.config)
    if live.spec.gateway and template:
        desired = gateway.deployment(live.resource, live.spec.gateway, template)
        await context.writer.sync("deployments", [with_spec_hash(desired)])
    elif context.decision.should_delete_gateway:
        await context.writer.sync("deployments", [])
