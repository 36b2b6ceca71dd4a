"""Finds out how this cluster differs from a plain one, for the settings that the chart leaves open."""

import os

from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import KubeClient

# The first is the address of the operator's own pod. The second is the cluster IP of the API server's Service.
ADDRESS_VARIABLES = ("SPECFLEET_POD_IP", "KUBERNETES_SERVICE_HOST")
OPENSHIFT_SECURITY_API = "security.openshift.io/v1"


async def with_detected_settings(config: OperatorConfig, kube: KubeClient) -> OperatorConfig:
    """A setting that was given is kept."""
    detected: dict[str, object] = {}

    # An IPv4 cluster keeps 0.0.0.0, because a runtime image of release 0.1.0 takes :: to mean IPv6 alone.
    is_ipv6 = any(":" in os.environ.get(variable, "") for variable in ADDRESS_VARIABLES)
    if is_ipv6 and "listen_host" not in config.model_fields_set:
        detected["listen_host"] = "::"

    # OpenShift refuses a pod that names a user outside its namespace's range, and gives one to a pod that names none.
    if "fixed_user" not in config.model_fields_set:
        detected["fixed_user"] = OPENSHIFT_SECURITY_API not in await kube.list_api_versions()
    return config.model_copy(update=detected)
