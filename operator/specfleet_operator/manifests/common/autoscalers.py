"""Tells the autoscalers of nodes which pods they may evict to remove a node.

Left to themselves, Karpenter would evict any pod that its disruption budget allows, and Cluster Autoscaler none that
has an `emptyDir` or a custom controller. Both go on respecting the budget. `kubectl drain` reads neither annotation.
"""

from specfleet_operator.kube.client import JsonObject

SAFE_TO_EVICT_ANNOTATION = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DO_NOT_DISRUPT_ANNOTATION = "karpenter.sh/do-not-disrupt"


def eviction_annotations(template: JsonObject | None = None, *, is_protected: bool) -> JsonObject:
    """None stands for an annotation to remove. If the user's pod `template` has either one, both are left to it."""
    annotations = {
        SAFE_TO_EVICT_ANNOTATION: "false" if is_protected else "true",
        DO_NOT_DISRUPT_ANNOTATION: "true" if is_protected else None,
    }
    user_annotations = (template or {}).get("metadata", {}).get("annotations", {})
    return {} if annotations.keys() & user_annotations.keys() else annotations
