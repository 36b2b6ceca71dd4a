"""What OpenShift and Cilium need of our pods, as far as a plain cluster can show it."""

import base64
import contextlib
import json
import shutil
import ssl
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from certificates import issue
from sandbox_network import in_the_sandboxs_network
from specfleet_operator.kube.labels import IN_SERVICE_GATE, SERVING_LABEL
from specfleet_sandbox import nodes
from specfleet_sandbox.demo import traffic
from specfleet_sandbox.demo.watch import is_condition_true
from specfleet_sandbox.host import POD_CACHE
from specfleet_sandbox.sandbox import CHART_VALUES, OPERATOR_NAMESPACE
from specfleet_sandbox.shell import wait_for
from tiny_deployment import GOLDEN_CASE, NAME, QUESTION, TIMEOUT_SECONDS, questions

pytestmark = pytest.mark.slow

UID = 1_000_680_000


class AssignsUsers(BaseHTTPRequestHandler):
    """An admission webhook. Like `restricted-v2`, it refuses a pod that names a user, and gives the others one."""

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pod_spec = json.dumps(review["request"]["object"]["spec"])
        response = {
            "uid": review["request"]["uid"],
            "allowed": '"runAsUser"' not in pod_spec and '"fsGroup"' not in pod_spec,
        }
        if response["allowed"]:
            ids = {"runAsUser": UID, "runAsGroup": 0, "fsGroup": UID}
            patch = [{"op": "add", "path": f"/spec/securityContext/{name}", "value": id_} for name, id_ in ids.items()]
            response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review | {"request": None, "response": response}).encode())


@contextlib.contextmanager
def users_assigned(cluster, folder):
    """In the test's namespace and in the operator's."""
    certificate = issue(folder / "webhook")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate / "tls.crt", certificate / "tls.key")
    with in_the_sandboxs_network():
        server = ThreadingHTTPServer(("127.0.0.1", 0), AssignsUsers)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    namespaces = {
        "key": "kubernetes.io/metadata.name",
        "operator": "In",
        "values": [cluster.namespace, OPERATOR_NAMESPACE],
    }
    webhook = {
        "name": "users.specfleet.dev",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "namespaceSelector": {"matchExpressions": [namespaces]},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        "clientConfig": {
            "url": f"https://127.0.0.1:{server.server_port}",
            "caBundle": base64.b64encode((certificate / "tls.crt").read_bytes()).decode(),
        },
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    system = replace(cluster, namespace=OPERATOR_NAMESPACE)
    try:
        with cluster.applied(kind | {"metadata": {"name": cluster.namespace}, "webhooks": [webhook]}):
            system.install_chart(CHART_VALUES | {"runtime": CHART_VALUES["runtime"] | {"fixedUser": False}})
            wait_for("the old operator to go", lambda: len(system.items("pods")) == 1, TIMEOUT_SECONDS)
            yield system
    finally:
        server.shutdown()
        server.server_close()
        system.install_chart(CHART_VALUES)


@contextlib.contextmanager
def claim_on(cluster, folder):
    """The restricted level forbids a hostPath volume, but not a claim that is bound to one."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o777)
    common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = common | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
    claim = common | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": cluster.namespace}
    metadata = {"apiVersion": "v1", "metadata": {"name": cluster.namespace}}
    with cluster.applied(metadata | {"kind": "PersistentVolume", "spec": volume}):
        cluster.apply(metadata | {"kind": "PersistentVolumeClaim", "spec": claim})
        yield cluster.namespace


def test_every_kind_of_pod_runs_as_an_assigned_user_at_the_restricted_level(chat, tmp_path):
    cluster = chat.cluster
    chat.allow(nodes.names()[0])
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    cluster.kubectl("create", "secret", "generic", "keys", "--from-literal=api=sesame")
    cluster.kubectl("create", "configmap", "cases", f"--from-literal=set.jsonl={GOLDEN_CASE}")
    cache = tmp_path / "cache"
    shutil.copytree(chat.folder, cache / "model")
    with contextlib.suppress(FileNotFoundError):
        shutil.copytree(POD_CACHE / "numba", cache / "numba")  # This only saves time.

    with claim_on(cluster, cache) as claim, users_assigned(cluster, tmp_path) as system:
        chat.apply(
            model={"name": "/cache/model", "kvCache": {"size": "8Mi"}, "cacheClaim": claim},
            podTemplate={"spec": {"nodeSelector": chat.node_selector}},  # The usual one has a hostPath volume.
            apiKeySecretRef={"name": "keys", "key": "api"},
            gateway={
                "redaction": "PersonalData",
                "replicas": 1,
                "nodeSelector": chat.node_selector,
                "resources": {"requests": {"cpu": "20m"}},
            },
            golden={"configMap": {"name": "cases", "key": "set.jsonl"}, "maxTokens": 4},
        )
        chat.until_ready()
        chat.until("a Job checked it", lambda status: is_condition_true(status, "GoldenPassed"))
        request = ["--oauth2-bearer", "sesame", "--json", json.dumps(QUESTION), "--retry", "30", "--retry-connrefused"]
        answer = cluster.run(
            "curl", "-sf", *request, f"http://{NAME}.{cluster.namespace}.svc.cluster.local:8000/v1/completions"
        )
        assert json.loads(answer)["usage"]["completion_tokens"] == QUESTION["max_tokens"]

        pods = [*system.items("pods"), *cluster.items("pods")]
        users = {pod["spec"]["containers"][0]["name"]: pod["spec"]["securityContext"]["runAsUser"] for pod in pods}
        assert users == dict.fromkeys(("operator", "runtime", "gateway", "golden"), UID)


def test_a_pod_with_the_gate_drains_as_an_unready_endpoint_and_can_come_back(chat):
    def endpoints():
        slices = chat.cluster.items("endpointslices", f"--selector=kubernetes.io/service-name={NAME}")
        listed = [endpoint for each in slices for endpoint in each["endpoints"] or ()]
        return {endpoint["targetRef"]["name"]: endpoint["conditions"]["ready"] for endpoint in listed}

    def apply(edition):
        rollout = {"steps": [100], "stepDuration": "1h"}
        chat.apply(edition, pod={"readinessGates": [{"conditionType": IN_SERVICE_GATE}]}, rollout=rollout)

    chat.allow(nodes.names()[0])
    apply("1")
    chat.until_ready()
    (stable,) = wait_for("the endpoint", endpoints, TIMEOUT_SECONDS)
    with traffic.to_service(chat.cluster, NAME) as user, user.sending(questions()):
        apply("2")
        wait_for("it to turn unready", lambda: endpoints().get(stable) is False, TIMEOUT_SECONDS, interval=0.2)
        wait_for("it to lose its label", lambda: stable not in endpoints(), TIMEOUT_SECONDS)
        assert chat.cluster.get("pod", stable)["metadata"]["labels"][SERVING_LABEL] == "false"

        apply("1")
        wait_for("it to serve alone again", lambda: endpoints() == {stable: True}, TIMEOUT_SECONDS)
    assert user.completions and user.failures == []
