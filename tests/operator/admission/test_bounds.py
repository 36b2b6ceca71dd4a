"""Each bound in the CRD, from both sides, on a real API server. What it admits must make a pod that can start."""

import json
import re
from pathlib import Path

import pytest
import typer
import yaml

from control_plane import KubectlError, resource
from fuzzing import changed
from specfleet_api.resource import Spec
from specfleet_api.units import DURATION_PATTERN, PERCENT_PATTERN
from specfleet_checks.files import json_records
from specfleet_cli.main import app
from specfleet_operator.config import OperatorConfig
from specfleet_operator.manifests.pods import runtime_pod
from specfleet_operator.manifests.runtime_template import runtime_template
from specfleet_operator.revisions import ResolvedRevision, RevisionRecord

CRD = yaml.safe_load((Path(__file__).parents[3] / "crds/speculativedeployment.yaml").read_text())
KEY = {"name": "a", "key": "a"}
LIMIT = {"limit": "1s"}
FULL_SPEC = {
    "gpus": 0,
    "model": {
        "name": "a",
        "adapter": "a",
        "servedNames": ["a"],
        "hubTokenSecretRef": KEY,
        "s3SecretRef": {"name": "a"},
        "registrySecretRef": {"name": "a"},
    },
    "speculation": {
        "drafters": [{"type": "model", "name": "a"}],
        "allowedK": [0],
        "pool": {"model": {"name": "a"}},
        "learning": {"excludedKeys": ["0123abcd"]},
    },
    "slo": {"timePerToken": LIMIT, "timeToFirstToken": LIMIT, "requestLatency": LIMIT},
    "rollout": {"steps": [100], "maxUnavailable": 1, "probes": {"prompts": ["a"]}},
    "disruptionBudget": {},
    "allowedOrigins": ["http://a"],
    "apiKeySecretRef": KEY,
    "tlsSecretRef": {"name": "a"},
    "gateway": {"redaction": "None", "fallbacks": [{"url": "http://a", "apiKeySecretRef": KEY}], "tolerations": [{}]},
    "telemetry": {"headersSecretRef": KEY},
    "golden": {"configMap": KEY},
}
REQUIRED_PREFIXES = {"url": "http://", "otlpEndpoint": "http://", "allowedOrigins": "http://", "schedule": "0 3 * * "}


def value_at(path):
    value = FULL_SPEC
    for key in path:
        value = value[key]
    return value


def text_of_length(path, length):
    name = path[-2] if isinstance(path[-1], int) else path[-1]
    return REQUIRED_PREFIXES.get(name, "").ljust(length, "1")


def list_of_length(path, length):
    if path[-1] == "allowedK":  # Its values must not repeat.
        return list(range(length))
    return value_at(path) * length


def bounds(schema, path=()):
    """The path of each bound, the last value inside it, and the first outside."""
    step = 1 if schema.get("type") == "integer" else 0.001
    for keyword, outward in (("minimum", -step), ("maximum", step)):
        if keyword in schema:
            inside = schema[keyword]
            if schema.get(f"exclusive{keyword.title()}"):
                inside -= outward
            yield path, inside, inside + outward

    for end, outward in (("min", -1), ("max", 1)):
        length = schema.get(f"{end}Length")
        if length and schema.get("pattern") not in (DURATION_PATTERN, PERCENT_PATTERN):
            yield path, text_of_length(path, length), text_of_length(path, length + outward)
        num_items = schema.get(f"{end}Items")
        if num_items:
            yield path, list_of_length(path, num_items), list_of_length(path, num_items + outward)

    if "items" in schema:
        yield from bounds(schema["items"], (*path, 0))
    for name, member in schema.get("properties", {}).items():
        if name != "podTemplate":  # A pod's own rules apply there.
            yield from bounds(member, (*path, name))


BOUNDS = list(bounds(CRD["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]))


def with_value(path, value):
    parent = value_at(path[:-1])
    new = [value] if isinstance(parent, list) else parent | {path[-1]: value}
    return resource(**changed(FULL_SPEC, path[:-1], "replace", new))


def admit(plane, objects):
    for number, one in enumerate(objects):
        one["metadata"]["name"] = f"n{number}"
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    text = plane.kubectl("create", "--dry-run=server", "-f-", "-ojson", stdin=listed)
    return [item for _, found in json_records(text, "kubectl") for item in found.get("items", [found])]


def test_a_value_at_each_bound_is_admitted_and_makes_a_pod_whose_flags_are_taken(plane, tmp_path):
    assert len(BOUNDS) > 90
    resources = admit(plane, [with_value(path, inside) for path, inside, _ in BOUNDS])
    pods = []
    serve = typer.main.get_command(app).commands["serve"]
    (tmp_path / "annotations").touch()
    for stored in resources:
        spec = Spec.model_validate(stored["spec"])
        made = runtime_template(stored["metadata"]["name"], spec, OperatorConfig(image="cuda", cpu_image="cpu"))
        record = RevisionRecord(name="abc", resolved=ResolvedRevision(model=spec.model.name, template=made))
        pods.append(runtime_pod(stored, "abc", record, {}, 300))
        arguments = [re.sub(r"\$\(\w+\)", "0", argument) for argument in pods[-1]["spec"]["containers"][0]["args"][1:]]
        serve.make_context("serve", [*arguments, f"--annotations={tmp_path / 'annotations'}"])
    assert len(admit(plane, pods)) == len(BOUNDS)


def test_a_value_just_past_each_bound_is_refused_by_its_path(plane):
    with pytest.raises(KubectlError) as refusal:
        admit(plane, [with_value(path, outside) for path, _, outside in BOUNDS])
    messages = dict(re.findall(r'"n(\d+)" is invalid: (.*?)(?="n\d+" is invalid|\Z)', str(refusal.value), re.DOTALL))
    for number, (path, *_) in enumerate(BOUNDS):
        assert "spec" + "".join(f".{key}" if key else "[0]" for key in path) in messages[str(number)]
