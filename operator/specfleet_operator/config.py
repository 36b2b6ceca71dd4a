"""The settings of the installation, as opposed to those of one resource."""

from typing import Any, Literal

from pydantic import Field

from specfleet_api.base import ApiModel


class OperatorConfig(ApiModel):
    """Defaults for the pods that the operator creates. The chart passes them as JSON in `SPECFLEET_RUNTIME`."""

    image: str
    cpu_image: str
    gateway_image: str = "localhost/specfleet-gateway"
    operator_image: str = "localhost/specfleet-operator"  # Golden Jobs run this image.
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[dict[str, str]] = Field(default=[])
    runtime_class_name: str = ""
    gpu_resource: str = "nvidia.com/gpu"
    cache_volume: dict[str, Any] = Field(default={})
    env: list[dict[str, Any]] = Field(default=[])
    listen_host: str = "0.0.0.0"  # The address that runtimes, pools and gateways bind to.
    fixed_user: bool = True  # If not, pods name no user or group, and the cluster assigns them.
    drain_by_readiness: bool = False  # Pods get the readiness gate `labels.IN_SERVICE_GATE`.
    service_mesh: Literal["", "istio"] = ""
    operator_namespace: str = "specfleet-system"  # Our NetworkPolicies admit the operator from this namespace.
    scrapers: list[dict[str, Any]] = Field(default=[])  # NetworkPolicy peers that may also reach the admin port.
