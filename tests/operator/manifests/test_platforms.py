"""What every kind of pod gets for IPv6, OpenShift, Istio and dead nodes, and the requests of a runtime pod."""

import pytest

from specfleet_api.pod import DISK_REQUEST_VARIABLE, MEMORY_REQUEST_VARIABLE, PodSize
from specfleet_api.resource import Spec
from specfleet_api.status import Status
from specfleet_operator.config import OperatorConfig
from specfleet_operator.manifests import gateway, network
from specfleet_operator.manifests.common.autoscalers import DO_NOT_DISRUPT_ANNOTATION, eviction_annotations
from specfleet_operator.manifests.common.jobs import PodEndpoint
from specfleet_operator.manifests.golden_jobs import CheckedPod, GoldenJobBuilder
from specfleet_operator.manifests.pod_requests import with_requests
from specfleet_operator.manifests.pods import pool_pod, runtime_pod
from specfleet_operator.manifests.probe_job import probe_job
from specfleet_operator.manifests.revision import resolve_revision
from specfleet_operator.revisions import RevisionRecord
from specfleet_operator.snapshot import GoldenCheck

RESOURCE = {"metadata": {"name": "chat", "namespace": "team", "uid": "1"}}
ENDPOINT = PodEndpoint("fd00::5", None)
SPEC = {
    "model": {"name": "org/big"},
    "gateway": {"redaction": "None"},
    "golden": {},
    "rollout": {"probes": {}},
    "speculation": {"pool": {"model": {"name": "org/small"}}},
}
UNREACHABLE = "node.kubernetes.io/unreachable"


def pods(fields=(), **settings):
    config = OperatorConfig(image="runtime", cpu_image="runtime-cpu", **settings)
    spec = Spec.model_validate(SPEC | dict(fields))
    resolved = resolve_revision("chat", spec, config)
    record = RevisionRecord(name="r", resolved=resolved)
    golden = GoldenJobBuilder(RESOURCE, spec.golden, config, 60)
    return {
        "runtime": runtime_pod(RESOURCE, "r", record, {}, 60),
        "pool": pool_pod(RESOURCE, resolved.pool),
        "gateway": gateway.pod_template("chat", spec, Status(stable_revision="r"), {"r": record}, config),
        "probe": probe_job(RESOURCE, resolved, spec.rollout.probes, [ENDPOINT], config)["spec"]["template"],
        "golden": golden.job(GoldenCheck("s", "r", "p", 0), CheckedPod(resolved, ENDPOINT), None)["spec"]["template"],
    }


def test_on_ipv6_servers_listen_on_it_and_jobs_can_name_a_pod():
    for kind, pod in pods(listen_host="::").items():
        expected = "http://[fd00::5]:8000" if kind in ("probe", "golden") else "--host=::"
        assert expected in pod["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("fixed_user", [True, False])
def test_a_cluster_that_assigns_users_is_given_no_ids(fixed_user):
    for pod in pods(fixed_user=fixed_user).values():
        context = pod["spec"]["securityContext"]
        assert context["runAsNonRoot"]
        assert [field in context for field in ("runAsUser", "runAsGroup", "fsGroup")] == [fixed_user] * 3


def test_every_pod_leaves_a_dead_node_soon_unless_the_user_says_otherwise():
    def seconds(pod):
        tolerations = [each for each in pod["spec"]["tolerations"] if each.get("key") in (UNREACHABLE, None)]
        return [toleration.get("tolerationSeconds") for toleration in tolerations]

    assert [seconds(pod) for pod in pods().values()] == [[20]] * 5
    patient = {"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 900}
    for toleration, expected in ((patient, [900]), ({"operator": "Exists"}, [None])):
        assert seconds(pods({"podTemplate": {"spec": {"tolerations": [toleration]}}})["runtime"]) == expected


def test_under_istio_prompts_stay_in_the_mesh_and_the_other_ports_leave_it():
    def istio_annotations(pod):
        annotations = pod["metadata"]["annotations"]
        return {key.rpartition("/")[2]: value for key, value in annotations.items() if "istio.io" in key}

    assert not any(istio_annotations(pod) for pod in pods().values())
    meshed = {kind: istio_annotations(pod) for kind, pod in pods({"pipelineParallel": 2}, service_mesh="istio").items()}
    assert meshed["runtime"].pop("includeInboundPorts") == "8000,9000,9001"
    assert list(meshed.values()) == [{"nativeSidecar": "true", "excludeInboundPorts": "8001"}] * 5

    service = network.pods_service(RESOURCE)["spec"]
    assert (service["clusterIP"], [port["port"] for port in service["ports"]]) == ("None", [8000, 9000])
    assert service["selector"].items() <= pods()["runtime"]["metadata"]["labels"].items()


def test_a_users_own_word_to_an_autoscaler_stands():
    assert eviction_annotations({"metadata": {}}, is_protected=True)[DO_NOT_DISRUPT_ANNOTATION] == "true"
    template = {"metadata": {"annotations": {DO_NOT_DISRUPT_ANNOTATION: "false"}}}
    assert eviction_annotations(template, is_protected=True) == {}


def with_claim_at(path, **variables):
    container = {
        "name": "runtime",
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "volumeMounts": [{"name": "models", "mountPath": path}],
    }
    volume = {"name": "models", "persistentVolumeClaim": {"claimName": "models"}}
    return {"podTemplate": {"spec": {"containers": [container], "volumes": [volume]}}}


@pytest.mark.parametrize(
    ("fields", "requests", "variables"),
    [
        ({}, {"memory": "14Gi", "ephemeral-storage": "132Gi"}, ["14", "132"]),
        ({"resources": {"requests": {"memory": "2Gi"}}}, {"memory": "2Gi", "ephemeral-storage": "132Gi"}, ["", "132"]),
        ({"resources": {"limits": {"memory": "2Gi", "ephemeral-storage": "9Gi"}}}, None, ["", ""]),
        ({"model": {"name": "org/big", "cacheClaim": "models"}}, {"memory": "14Gi"}, ["14", ""]),
        (with_claim_at("/cache"), {"memory": "14Gi"}, ["14", ""]),
        (with_claim_at("/cache/huggingface/hub/"), {"memory": "14Gi"}, ["14", ""]),
        (with_claim_at("/models", HF_HOME="/models"), {"memory": "14Gi"}, ["14", ""]),
        (with_claim_at("/models", HF_HUB_CACHE="/models/hub"), {"memory": "14Gi"}, ["14", ""]),
        (with_claim_at("/cache/hugging"), {"memory": "14Gi", "ephemeral-storage": "132Gi"}, ["14", "132"]),
    ],
)
def test_a_pod_requests_what_its_model_needs_and_its_user_has_left_open(fields, requests, variables):
    (container,) = with_requests(pods(fields)["runtime"], PodSize(14, 132))["spec"]["containers"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert container["resources"].get("requests") == requests
    assert [env[MEMORY_REQUEST_VARIABLE], env[DISK_REQUEST_VARIABLE]] == variables
