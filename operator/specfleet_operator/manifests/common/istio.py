"""What pods need under Istio's sidecars with strict mutual TLS, when the chart sets `runtime.serviceMesh: istio`.

A sidecar sends plain text to a pod's address, which the receiving sidecar refuses, unless a headless Service lists that
address with a TCP port. `manifests/network.py` therefore lists the ports that carry prompts. The admin port, and the
ephemeral ports between a pipeline's stages, which no Service could list, are kept out of the mesh.
"""

from specfleet_api.pod import ADMIN_PORT, GRPC_PORT, HTTP_PORT, POOL_PORT
from specfleet_operator.config import OperatorConfig


def is_enabled(config: OperatorConfig) -> bool:
    return config.service_mesh == "istio"


def pod_annotations(config: OperatorConfig, *, is_pipeline_stage: bool = False) -> dict[str, str]:
    if not is_enabled(config):
        return {}
    annotations = {
        # A native sidecar is up before a download begins, outlasts a drain, and lets a Job or a stage end.
        "sidecar.istio.io/nativeSidecar": "true",
        "traffic.sidecar.istio.io/excludeInboundPorts": str(ADMIN_PORT),
    }
    if is_pipeline_stage:
        annotations["traffic.sidecar.istio.io/includeInboundPorts"] = f"{HTTP_PORT},{GRPC_PORT},{POOL_PORT}"
    return annotations
