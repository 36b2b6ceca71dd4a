"""Resolves a spec into a revision's pod templates, and builds the ControllerRevision that records them.

This happens once for each revision. Its pods are always created from the record, so an upgrade of the operator or of
the chart does not change them.
"""

from specfleet_api.pod import ADMIN_PORT, POOL_PORT, REVISION_LABEL
from specfleet_api.resource import RUNTIME_CONTAINER, KvCacheOptions, Spec
from specfleet_api.sections.draft_pool import DraftPoolSpec
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.kube.names import dns_label
from specfleet_operator.kube.ownership import owned_metadata
from specfleet_operator.manifests.common.merge import strategic_merge
from specfleet_operator.manifests.common.pod_spec import format_flags
from specfleet_operator.manifests.runtime_template import chart_image, model_flags, runtime_template
from specfleet_operator.revisions import ResolvedPool, ResolvedRevision, digest, runtime_container


def resolve_revision(
    deployment: str, spec: Spec, config: OperatorConfig, retry_token: str | None = None
) -> ResolvedRevision:
    pool = spec.speculation.pool
    resolved = ResolvedRevision(
        model=spec.model.name,
        template=runtime_template(deployment, spec, config),
        retry_token=retry_token,
        tls_secret=spec.tls_secret_ref.name if spec.tls_secret_ref else None,
        stages=spec.pipeline_parallel,
        sharded=spec.ranks_per_pod * spec.pipeline_parallel > 1,
        pool=_resolve_pool(deployment, spec, pool, config) if pool else None,
    )
    # The user may have replaced the image in `spec.image` or in the pod template.
    if spec.image is None and resolved.runtime["image"] == chart_image(spec, config):
        resolved.chart_image = "image" if spec.gpus else "cpu_image"
    return resolved


def controller_revision(resource: JsonObject, revision: str, resolved: ResolvedRevision) -> JsonObject:
    metadata = resource["metadata"]
    # The name holds part of the uid, because the records of a deleted resource of the same name may still exist.
    name = f"{dns_label(metadata['name'])}-{revision}-{metadata['uid'][:5]}"
    return {
        "apiVersion": "apps/v1",
        "kind": "ControllerRevision",
        "metadata": strategic_merge(owned_metadata(resource), {"labels": {REVISION_LABEL: revision}, "name": name}),
        "revision": metadata["generation"],
        "data": resolved.model_dump(by_alias=True, exclude_none=True),
    }


def _resolve_pool(deployment: str, spec: Spec, pool: DraftPoolSpec, config: OperatorConfig) -> ResolvedPool:
    """A pool's pod is a runtime pod for the draft model, with another command and other ports."""
    pool_spec = _pool_as_spec(spec, pool)
    template = runtime_template(deployment, pool_spec, config)

    container = runtime_container(template)
    flags = [*model_flags(pool_spec, config), ("grpc-port", POOL_PORT)]
    container["args"] = ["pool", pool_spec.model.name, *format_flags(flags)]
    container["ports"] = [{"name": "pool", "containerPort": POOL_PORT}, {"name": "admin", "containerPort": ADMIN_PORT}]
    return ResolvedPool(name=digest(template), template=template, stages=pool.pipeline_parallel, replicas=pool.replicas)


def _pool_as_spec(spec: Spec, pool: DraftPoolSpec) -> Spec:
    """A pool is named by the hash of its template, so only a change to a field that is used here makes a new pool."""
    model_fields = pool.model.model_dump(exclude={"kv_cache_size"})
    model_fields["kv_cache"] = KvCacheOptions(size=pool.model.kv_cache_size)
    return Spec(
        model=spec.model.model_copy(update=model_fields),
        image=spec.image,
        gpus=_pool_gpus(spec, pool),
        tensor_parallel=pool.tensor_parallel,
        pipeline_parallel=pool.pipeline_parallel,
        max_num_seqs=pool.max_num_seqs,
        max_num_batched_tokens=pool.max_num_batched_tokens,
        resources=pool.resources,
        pod_template=_pool_pod_template(spec.pod_template, pool),
    )


def _pool_gpus(spec: Spec, pool: DraftPoolSpec) -> int:
    if pool.gpus is not None:
        return pool.gpus
    if spec.gpus == 0:
        return 0
    return pool.tensor_parallel or 1


def _pool_pod_template(pod_template: JsonObject, pool: DraftPoolSpec) -> JsonObject:
    """The user's pod template, without the parts that can only be meant for the target model."""
    pod_spec = dict(pod_template.get("spec", {}))
    if "containers" in pod_spec:
        pod_spec["containers"] = [dict(container) for container in pod_spec["containers"]]
        for container in pod_spec["containers"]:
            if container["name"] == RUNTIME_CONTAINER:
                container.pop("resources", None)
    if pool.node_selector:
        pod_spec.pop("affinity", None)
        pod_spec["nodeSelector"] = pool.node_selector
    return pod_template | {"spec": pod_spec}
