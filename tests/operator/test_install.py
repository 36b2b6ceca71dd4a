"""The chart, and `specfleet manifests`."""

import json
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from specfleet_cli.main import app
from specfleet_operator import install
from specfleet_operator.config import RuntimeConfig

CHART = Path(__file__).parents[2] / "charts/specfleet"


def by_kind(text):
    return {document["kind"]: document for document in yaml.load_all(text, yaml.CSafeLoader) if document}


def runtime_config(deployment):
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    value = next(variable["value"] for variable in container["env"] if variable["name"] == "SPECFLEET_RUNTIME")
    return RuntimeConfig.model_validate_json(value.replace("$$", "$"))  # as the kubelet reads it


def helm_template(programs, values):
    command = [programs / "helm", "template", "fleet", CHART, "--kube-version=1.34.0", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def test_manifests_are_for_the_namespace_and_registry_asked_for():
    text = CliRunner().invoke(app, ["manifests", "--namespace=123", "--registry=registry.example:5000/ml"]).output
    objects = by_kind(text)
    assert {"CustomResourceDefinition", "Namespace", "ServiceAccount", "ClusterRoleBinding"} <= set(objects)
    assert objects["Deployment"]["metadata"]["namespace"] == objects["Namespace"]["metadata"]["name"] == "123"
    expected = f"registry.example:5000/ml/specfleet-runtime:{version('specfleet')}-cpu"
    assert runtime_config(objects["Deployment"]).cpu_image == expected


def test_a_value_that_would_break_out_of_its_field_is_refused():
    result = CliRunner().invoke(app, ["manifests", '--tag=1"\nkind: Pod'])
    assert result.exit_code == 2
    assert "not a valid tag" in result.output


def test_the_operator_may_read_no_secret_and_write_no_spec():
    rules = by_kind(install.manifests(namespace="a", registry="localhost", tag="1"))["ClusterRole"]["rules"]
    verbs = {resource: set(rule["verbs"]) for rule in rules for resource in rule["resources"]}
    assert not {"secrets", "configmaps", "*"} & set(verbs)
    assert verbs["speculativedeployments"] == {"get", "list", "watch"}


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("specfleet")


def test_the_manifests_have_not_drifted_from_the_chart(programs):
    shipped = Path(install.__file__).with_suffix(".yaml").read_text()
    assert shipped == install.render(CHART, str(programs / "helm")), "run `python -m specfleet_operator.install`"


@pytest.mark.parametrize("secret", ["pull", {"name": "pull"}])
def test_the_charts_values_reach_the_operator_as_written(programs, secret):
    runtime = {"runtimeClassName": "nvidia", "gpuResource": "a.b/gpu", "cacheVolume": {"hostPath": {"path": "/c"}}}
    runtime["env"] = [{"name": "A", "value": '$(HOME) "quoted"\n'}]
    rendered = helm_template(
        programs, {"registry": "r.example", "tag": "2", "imagePullSecrets": [secret], "runtime": runtime}
    )
    config = runtime_config(by_kind(rendered.stdout)["Deployment"])
    assert (config.image, config.image_pull_secrets) == ("r.example/specfleet-runtime:2", [{"name": "pull"}])
    assert runtime.items() <= config.model_dump(by_alias=True).items()


def test_helm_names_a_misspelt_value(programs):
    assert "runtimeClasName" in helm_template(programs, {"runtime": {"runtimeClasName": "nvidia"}}).stderr
