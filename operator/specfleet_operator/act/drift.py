"""Tells whether a child still is as the operator wrote it."""

from specfleet_operator.kube import Body
from specfleet_operator.labels import EDITION_ANNOTATION
from specfleet_operator.manifests.merge import merge
from specfleet_operator.revisions import digest


def stamped(child: Body) -> Body:
    """For one that holds a pod template, which the server fills in and respells, so that it cannot be compared."""
    return merge(child, {"metadata": {"annotations": {EDITION_ANNOTATION: digest(child["spec"])}}})


def _gist(spec: Body, stamped: bool) -> Body:
    """Of a stamped child, what a person might change by hand to the worst effect."""
    if not stamped:
        return spec
    containers = spec.get("template", {}).get("spec", {}).get("containers", ())
    arguments = [container.get("args") for container in containers if container["name"] == "gateway"]
    return {name: spec.get(name) for name in ("replicas", "schedule", "suspend")} | {"args": arguments}


def has_drifted(live: Body, wanted: Body) -> bool:
    """Looks only at the fields that we set: a Service's type, node ports and the rest may be someone else's."""
    ports = live["spec"].get("ports", ())
    found, ours = (
        _gist(each["spec"], EDITION_ANNOTATION in wanted["metadata"]["annotations"]) for each in (live, wanted)
    )
    return (
        any(found.get(name) != value for name, value in ours.items() if name != "ports")
        or any(
            not wanted["metadata"][kind].items() <= live["metadata"].get(kind, {}).items()
            for kind in ("labels", "annotations")
        )
        or not all(any(port.items() <= other.items() for other in ports) for port in wanted["spec"].get("ports", ()))
    )


def obstruction(live: Body, wanted: Body) -> Body | None:
    """A patch for the edits that an apply cannot undo, since it would leave the object invalid."""
    if rivals := {"minAvailable", "maxUnavailable"} & live["spec"].keys() - wanted["spec"].keys():
        return {"spec": dict.fromkeys(rivals)}
    # An apply merges ports by number, so a renumbered one would come back as a second of the same name.
    ours = {port["name"]: port for port in wanted["spec"].get("ports", ())}
    ports = live["spec"].get("ports", [])
    mended = [port | ours.get(port.get("name"), {}) for port in ports]
    if mended == ports:
        return None
    return {"metadata": {"resourceVersion": live["metadata"]["resourceVersion"]}, "spec": {"ports": mended}}
