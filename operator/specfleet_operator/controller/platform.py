"""Finds out how this cluster differs from a plain one, for the settings that the chart leaves open."""

import os

from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import KubeClient

# The first is the address of the operator's own pod. The second is the cluster IP of the API server's Service.
ADDRESS_VARIABLES = ("SPECFLEET_POD_IP", "KUBERNETES_SERVICE_HOST")
OPENSHIFT_SECURITY_API = "security.openshift.io/v1"
CILIUM_API = "cilium.io/v2"


async def with_detected_settings(config: OperatorConfig, kube: KubeClient) -> OperatorConfig:
    """A setting that was given is kept."""
    api_versions = await kube.list_api_versions()
    is_ipv6 = any(":" in os.environ.get(variable, "") for variable in ADDRESS_VARIABLES)
    detected = {
        # An IPv4 cluster keeps 0.0.0.0, because a runtime image of release 0.1.0 takes :: to mean IPv6 alone.
        "listen_host": "::" if is_ipv6 else "0.0.0.0",
        # OpenShift refuses a pod that names a user outside its namespace's range, and assigns one if it names none.
        "fixed_user": OPENSHIFT_SECURITY_API not in api_versions,
        # Cilium resets the connections to a pod that its Service no longer selects, but not those to an unready one.
        "drain_by_readiness": CILIUM_API in api_versions,
    }
    return config.model_copy(
        update={name: value for name, value in detected.items() if name not in config.model_fields_set}
    )
