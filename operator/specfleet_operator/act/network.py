"""Writes a deployment's Services and NetworkPolicies."""

from specfleet_api.pod import REVISION_LABEL
from specfleet_operator.act.context import ActContext
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.labels import gateway_selector, serving_selector
from specfleet_operator.kube.names import runtime_policy_name
from specfleet_operator.manifests import network
from specfleet_operator.manifests.common import istio
from specfleet_operator.revisions import ResolvedRevision

POLICIES = "networkpolicies"


async def sync_network_policies(context: ActContext) -> set[str]:
    """Returns the names of the policies that are desired but not in force."""
    writer = context.writer
    desired = _desired_policies(context)

    # The runtime's policy is never kept for terminating pods, because it decides which clients are served.
    keep = _kept_for_terminating_pods(context, POLICIES) - {runtime_policy_name(context.live.name)}
    await writer.sync(POLICIES, desired, keep=keep)

    missing = {policy["metadata"]["name"] for policy in desired if not writer.is_up_to_date(POLICIES, policy)}
    if missing:
        # Unless the API server rejected the policy, its name is taken.
        writer.history.rejections.setdefault(POLICIES, f"{min(missing)} exists and belongs to something else")
    return missing


async def sync_services(context: ActContext) -> None:
    pools = context.decision.pools.desired.values()
    headless = network.headless_services(context.live.resource, _running_revisions(context), pools, context.config)
    spec = context.live.spec
    has_direct_callers = context.decision.status.gateway or spec.golden or spec.rollout.probes
    if istio.is_enabled(context.config) and has_direct_callers:
        headless.append(network.pods_service(context.live.resource))
    keep = _kept_for_terminating_pods(context, "services")
    await context.writer.sync("services", [_client_service(context), *headless], keep=keep)


def _desired_policies(context: ActContext) -> list[JsonObject]:
    live = context.live
    if not live.spec.network_policy.enabled:
        return []

    policies = []
    gateway_status = context.decision.status.gateway
    if gateway_status and gateway_status.sealed:
        shares_drafter = live.spec.speculation.learning is not None
        policies.append(network.runtime_policy(live.resource, context.config, shares_drafter=shares_drafter))
    if context.decision.pools.desired or any(resolved.pool for resolved in _running_revisions(context)):
        policies.append(network.pool_policy(live.resource, context.config))
    return policies


def _client_service(context: ActContext) -> JsonObject:
    """Its ports name the protocol that the stable revision speaks, even if the spec has since switched TLS."""
    live = context.live
    stable = live.records.get(context.decision.status.stable_revision or "")
    tls_secret = stable.resolved.tls_secret if stable else live.spec.tls_secret_ref
    selector = gateway_selector if context.decision.service_selects_gateway else serving_selector
    return network.client_service(live.resource, selector(live.name), uses_tls=bool(tls_secret))


def _running_revisions(context: ActContext) -> list[ResolvedRevision]:
    """The revisions that have pods, or get some in this reconcile."""
    running = {pod["metadata"]["labels"].get(REVISION_LABEL) for pod in context.live.pods.values()}
    running.update(context.decision.placement.create)
    return [record.resolved for revision, record in context.live.records.items() if revision in running]


def _kept_for_terminating_pods(context: ActContext, plural: str) -> set[str]:
    """The names that must not be deleted even if they are not desired.

    Terminating pods still need their headless Services and their policies. An object that lacks the network component's
    label is never deleted here.
    """
    objects = context.live.by_kind[plural]
    if context.decision.has_terminating_pods:
        return set(objects)
    return {name for name, obj in objects.items() if not network.is_network_component(obj)}
