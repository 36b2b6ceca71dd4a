"""`spec.telemetry` as flags and variables, alike for runtime and gateway pods."""

from specfleet_api.gates import Telemetry
from specfleet_operator.kube import Body
from specfleet_operator.manifests.parts import Flags, from_secret

POD_FIELDS = {"k8s.namespace.name": "metadata.namespace", "k8s.pod.name": "metadata.name"}


def flags(telemetry: Telemetry) -> Flags:
    return [("otlp-endpoint", telemetry.otlp_endpoint), ("trace-ratio", telemetry.trace_ratio)]


def environment(telemetry: Telemetry) -> list[Body]:
    variables: list[Body] = []
    if secret := telemetry.headers_secret_ref:
        variables.append(from_secret("OTEL_EXPORTER_OTLP_HEADERS", secret))
    if telemetry.otlp_protocol:
        variables.append({"name": "OTEL_EXPORTER_OTLP_PROTOCOL", "value": telemetry.otlp_protocol})
    if telemetry.otlp_endpoint:
        names = {attribute: attribute.replace(".", "_").upper() for attribute in POD_FIELDS}
        variables += [{"name": names[key], "valueFrom": {"fieldRef": {"fieldPath": POD_FIELDS[key]}}} for key in names]
        value = ",".join(f"{attribute}=$({name})" for attribute, name in names.items())
        variables.append({"name": "OTEL_RESOURCE_ATTRIBUTES", "value": value})
    return variables
