"""Writes the CRD, the chart's copy and the reference page. Run `python -m specfleet_api.generate` in a checkout."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from specfleet_api.crd import Schema, definition, makes_revision, schema_of
from specfleet_api.resource import GROUP, KIND, VERSION, Spec
from specfleet_api.status import Status

NOTICE = "Generated from crds/specfleet_api by `python -m specfleet_api.generate`. Do not edit."
INTRODUCTION = f"""\
<!-- {NOTICE} -->
# The {KIND} resource

Only `model.name` is required. The short name is `specdep`.

```yaml
apiVersion: {GROUP}/{VERSION}
kind: {KIND}
metadata: {{name: chat}}
spec:
  model: {{name: HuggingFaceTB/SmolLM2-1.7B-Instruct}}
```

A Service of the same name serves `http` on 8000 and `grpc` on 9000. Pods carry the labels `specfleet.dev/deployment`
and `specfleet.dev/revision`. [Rollouts](rollouts.md) explains the conditions and events, and [examples](../examples)
has whole manifests.

Any valid name works. Where a Service cannot have it (a dot, a leading digit, over 63 characters), the Service gets a
shortened name with a hash, such as `llama-3-1-26cd283e`, and `status.serviceName` gives it. A name of over 63
characters is shortened in the label too.

A duration is written `120ms`, `60s` or `1h30m`, a size `512Mi` or `2Gi`, and a percentage `0.5%`.

## Spec

Editing a field marked ● makes a new revision, and starts a rollout. The others take effect on the running pods.
"""


def _kind(node: Schema) -> str:
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    if node.get("type") == "array":
        return f"list of {_kind(node['items'])}"
    kind = node.get("x-unit") or node["type"]
    if "maximum" in node or "exclusiveMaximum" in node:
        return f"{kind}, {node['minimum']} to {node.get('maximum') or 'under ' + str(node['exclusiveMaximum'])}"
    return kind


def _fields(node: Schema, path: str) -> Iterator[tuple[str, Schema, bool]]:
    for name, child in node.get("properties", {}).items():
        yield f"{path}.{name}", child, name in node.get("required", ())
        yield from _fields(child.get("items", child), f"{path}.{name}")


def _default(node: Schema, required: bool) -> str:
    value = node.get("default")
    if value in (None, {}, []):
        return "required" if required else ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def reference() -> str:
    lines = [INTRODUCTION, "| Field | Type | Default | Meaning |", "|---|---|---|---|"]
    for path, node, required in _fields(schema_of(Spec), "spec"):
        name = f"`{path.removeprefix('spec.')}`{' ●' if makes_revision(path) else ''}"
        lines.append(f"| {name} | {_kind(node)} | {_default(node, required)} | {node['description']} |")
    lines += ["", "## Status", "", "| Field | Type | Meaning |", "|---|---|---|"]
    for path, node, _ in _fields(schema_of(Status), "status"):
        lines.append(f"| `{path.removeprefix('status.')}` | {_kind(node)} | {node['description']} |")
    return "\n".join(lines) + "\n"


def crd_text() -> str:
    unshared = json.loads(json.dumps(definition()))  # YAML would write shared objects as anchors
    return f"# {NOTICE}\n" + yaml.safe_dump(unshared, sort_keys=False, default_flow_style=None, width=120)


def files() -> dict[str, str]:
    """Each generated file's text, by its path in the checkout."""
    crd = crd_text()
    return {
        "crds/speculativedeployment.yaml": crd,
        "charts/specfleet/templates/crd.yaml": f"{{{{- if .Values.installCRD }}}}\n{crd}{{{{- end }}}}\n",
        "docs/resource.md": reference(),
    }


if __name__ == "__main__":
    for name, text in files().items():
        (Path(__file__).parents[2] / name).write_text(text, encoding="utf-8")
