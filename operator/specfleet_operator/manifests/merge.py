"""Strategic merge, for pod templates."""

from typing import Any

# The lists that Kubernetes merges, with the field that identifies an item. Any other list is replaced.
MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "imagePullSecrets": "name",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
    "resourceClaims": "name",
    "schedulingGates": "name",
}
# Giving one of these fields drops the others, since an object with two is invalid.
ALTERNATIVES = ({"value", "valueFrom"}, {"exec", "httpGet", "tcpSocket", "grpc", "sleep"})


def merge(base: Any, patch: Any, field: str = "") -> Any:
    if isinstance(base, dict) and isinstance(patch, dict):
        displaced = set().union(*(group for group in ALTERNATIVES if group & patch.keys()))
        kept = {name: value for name, value in base.items() if name in patch or name not in displaced}
        return kept | {name: merge(base.get(name), value, name) for name, value in patch.items()}
    if isinstance(base, list) and field in MERGE_KEYS:
        items = {item.get(MERGE_KEYS[field]): item for item in base}
        for item in patch:
            key = item.get(MERGE_KEYS[field])
            items[key] = item if field == "volumes" else merge(items.get(key), item)  # a volume has one source
        return list(items.values())
    return patch
