"""Every container that holds API keys gets them as a file that the kubelet keeps current."""

from pathlib import PurePosixPath

from specfleet_api.resource import Spec
from specfleet_api.status import Status
from specfleet_operator.config import OperatorConfig
from specfleet_operator.manifests import gateway
from specfleet_operator.manifests.common.jobs import PodEndpoint
from specfleet_operator.manifests.golden_jobs import CheckedPod, GoldenJobBuilder
from specfleet_operator.manifests.pods import runtime_pod
from specfleet_operator.manifests.probe_job import probe_job
from specfleet_operator.manifests.revision import resolve_revision
from specfleet_operator.revisions import RevisionRecord
from specfleet_operator.snapshot import GoldenCheck

CONFIG = OperatorConfig(image="runtime", cpu_image="runtime-cpu")
RESOURCE = {"metadata": {"name": "chat", "namespace": "team", "uid": "1"}}
ENDPOINT = PodEndpoint("10.0.0.1", None)
KEYS = {"name": "keys", "key": "api"}
COMMON = {
    "model": {"name": "org/big"},
    "gateway": {"redaction": "None"},
    "golden": {},
    "rollout": {"probes": {}},
}


def pods(**fields):
    """The pod specs of the runtime, the gateway, the probe Job and the golden Job, which compares with `earlier`."""
    spec = Spec.model_validate(COMMON | fields)
    earlier = Spec.model_validate(COMMON | {"apiKeySecretRef": {"name": "earlier", "key": "api"}})
    record = RevisionRecord(name="r", resolved=resolve_revision("chat", spec, CONFIG, None))
    canary = CheckedPod(record.resolved, ENDPOINT)
    baseline = CheckedPod(resolve_revision("chat", earlier, CONFIG, None), ENDPOINT)
    check = GoldenJobBuilder(RESOURCE, spec.golden, CONFIG, 60).job(GoldenCheck("s", "r", "p", 0), canary, baseline)
    return {
        "runtime": runtime_pod(RESOURCE, "r", record, {}, 60)["spec"],
        "gateway": gateway.pod_template("chat", spec, Status(stable_revision="r"), {"r": record}, CONFIG)["spec"],
        "probe": probe_job(RESOURCE, record.resolved, spec.rollout.probes, [ENDPOINT], CONFIG)["spec"]["template"][
            "spec"
        ],
        "golden": check["spec"]["template"]["spec"],
    }


def variables(pod):
    return {variable["name"]: variable for variable in pod["containers"][0]["env"]}


def file_of(pod, variable):
    """The source of the volume that holds the variable's file, and the file's path in it."""
    path = PurePosixPath(variables(pod)[f"{variable}_FILE"]["value"])
    (mount,) = (mount for mount in pod["containers"][0]["volumeMounts"] if path.is_relative_to(mount["mountPath"]))
    (volume,) = (volume for volume in pod["volumes"] if volume["name"] == mount["name"])
    assert "subPath" not in mount  # the kubelet would never update it
    return volume, str(path.relative_to(mount["mountPath"]))


def secret_of(pod, variable):
    volume, path = file_of(pod, variable)
    (item,) = volume["secret"]["items"]
    assert item["path"] == path
    assert volume["secret"]["optional"]  # or deleting the entry would leave its keys in force
    ref = {"name": volume["secret"]["secretName"], "key": item["key"]}
    assert variables(pod)[variable]["valueFrom"]["secretKeyRef"] == ref  # which guards an earlier image
    return ref


def test_runtimes_gateways_and_jobs_mount_the_secret_and_keep_the_variable():
    fallback = {"url": "https://west.example", "apiKeySecretRef": {"name": "west", "key": "k"}}
    built = pods(apiKeySecretRef=KEYS, gateway={"redaction": "None", "fallbacks": [fallback]})
    for pod in built.values():
        assert secret_of(pod, "SPECFLEET_API_KEY") == KEYS
    assert secret_of(built["golden"], "SPECFLEET_AGAINST_API_KEY")["name"] == "earlier"
    variable = min(name for name in variables(built["gateway"]) if "FALLBACK" in name)
    assert secret_of(built["gateway"], variable) == fallback["apiKeySecretRef"]


def test_a_secret_that_the_pod_template_names_is_followed_too():
    env = [{"name": "SPECFLEET_API_KEY", "valueFrom": {"secretKeyRef": KEYS}}]
    for pod in pods(podTemplate={"spec": {"containers": [{"name": "runtime", "env": env}]}}).values():
        assert secret_of(pod, "SPECFLEET_API_KEY") == KEYS


def test_a_key_file_from_a_users_own_volume_guards_the_gateway_too():
    container = {
        "name": "runtime",
        "env": [{"name": "SPECFLEET_API_KEY_FILE", "value": "/vault/team/keys"}],
        "volumeMounts": [{"name": "vault", "mountPath": "/vault"}],
    }
    source = {"driver": "secrets-store.csi.k8s.io", "readOnly": True}
    template = {"spec": {"containers": [container], "volumes": [{"name": "vault", "csi": source}]}}
    for pod in pods(podTemplate=template).values():
        volume, path = file_of(pod, "SPECFLEET_API_KEY")
        assert (volume["csi"], path) == (source, "team/keys")


def test_a_key_file_that_a_sidecar_writes_is_read_where_the_template_says():
    container = {
        "name": "runtime",
        "env": [{"name": "SPECFLEET_API_KEY_FILE", "value": "/vault/keys"}],
        "volumeMounts": [{"name": "vault", "mountPath": "/vault"}],
    }
    volume = {"name": "vault", "emptyDir": {}}
    runtime = pods(podTemplate={"spec": {"containers": [container], "volumes": [volume]}})["runtime"]
    assert file_of(runtime, "SPECFLEET_API_KEY") == (volume, "keys")


def test_without_keys_no_container_looks_for_a_file():
    assert not any("SPECFLEET_API_KEY_FILE" in variables(pod) for pod in pods().values())
