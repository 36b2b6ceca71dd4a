import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

from specfleet_sandbox import images, source
from specfleet_sandbox import sandbox as sandbox_module
from specfleet_sandbox.demo.workload import MODEL
from specfleet_sandbox.host import POD_CACHE
from specfleet_sandbox.node.network import node_ip
from specfleet_sandbox.shell import SandboxError, succeeds, wait_for

SPECFLEET = Path(sys.executable).with_name("specfleet")

STATUS_OF = """
import http.client, ssl, sys
connection = http.client.HTTPSConnection(sys.argv[1], context=ssl._create_unverified_context())
connection.request("GET", sys.argv[2])
print(connection.getresponse().status)
"""


def run_pod(cluster, name, image, *command, **spec):
    container = {"name": name, "image": image, "command": command, "volumeMounts": spec.pop("volumeMounts", [])}
    metadata = {"name": name, "labels": {"app": name}}
    spec |= {"containers": [container], "terminationGracePeriodSeconds": 0}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    cluster.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=2m")


def test_a_service_is_reached_by_name_from_a_pod_and_from_exec(cluster):
    run_pod(cluster, "server", sandbox_module.OPERATOR_IMAGE, "python", "-m", "http.server", "8080")
    cluster.kubectl("expose", "pod/server", "--name=web", "--port=80", "--target-port=8080")
    fetch = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=2)"
    outside = [SPECFLEET, "sandbox", "exec", "--", sys.executable, "-c", fetch, f"http://web.{cluster.namespace}/?exec"]
    wait_for("an answer", lambda: succeeds(outside), timeout=60)
    cluster.kubectl("exec", "server", "--", "python", "-c", fetch, "http://web/?pod")
    log = cluster.kubectl("logs", "server")
    assert "GET /?exec" in log
    assert "GET /?pod" in log


@pytest.mark.parametrize(("port", "path"), [(6443, "/api"), (10250, "/pods")])
def test_the_api_server_and_the_kubelet_refuse_a_client_with_no_credentials(sandbox, port, path):
    assert sandbox.run(sys.executable, "-c", STATUS_OF, f"{node_ip()}:{port}", path).strip() == "401"


def test_exec_passes_on_arguments_input_and_exit_status(sandbox):
    script = 'cat; echo "$1"; kubectl get nodes --output=name; helm list --all-namespaces --short; exit 7'
    command = [SPECFLEET, "sandbox", "exec", "--", "sh", "-c", script, "-", "--two words"]
    result = subprocess.run(command, input="typed\n", capture_output=True, text=True)
    assert result.stdout.splitlines() == ["typed", "--two words", "node/sandbox", "specfleet"]
    assert result.returncode == 7


def test_pods_read_the_hosts_models_but_cannot_change_them(cluster):
    volumes = [{"name": "cache", "hostPath": {"path": str(POD_CACHE)}}]
    mounts = [{"name": "cache", "mountPath": "/cache"}]
    root = {"runAsUser": 0}
    run_pod(
        cluster,
        "reader",
        sandbox_module.RUNTIME_IMAGE,
        "sleep",
        "1h",
        volumes=volumes,
        volumeMounts=mounts,
        securityContext=root,
    )
    folder = f"/cache/huggingface/hub/models--{MODEL.replace('/', '--')}"
    assert "snapshots" in cluster.kubectl("exec", "reader", "--", "ls", folder)
    with pytest.raises(SandboxError, match="Read-only file system"):
        cluster.kubectl("exec", "reader", "--", "touch", f"{folder}/new")


@pytest.mark.parametrize(
    ("image", "torch"), [(sandbox_module.OPERATOR_IMAGE, None), (sandbox_module.RUNTIME_IMAGE, "cpu")]
)
def test_images_are_not_root_and_hold_only_what_they_need(cluster, image, torch):
    run_pod(cluster, "image", image, "sleep", "1h")
    assert cluster.kubectl("exec", "image", "--", "id", "-u").strip() == "65532"
    listing = json.loads(cluster.kubectl("exec", "image", "--", "pip", "list", "--format=json"))
    versions = {package["name"].lower(): package["version"] for package in listing}
    assert (versions.get("torch", "").partition("+")[2] or None) == torch
    assert ("torch" in versions) == bool(torch)
    assert not versions.keys() & {"triton", "py-rattler", "hatchling"}
    assert cluster.kubectl("exec", "image", "--", "pip", "config", "list").count("/host") == 0


def test_an_image_is_built_again_only_if_its_source_or_its_tag_has_changed(sandbox, monkeypatch):
    def builds(builder):
        with mock.patch.object(builder, "call", side_effect=SandboxError) as call, suppress(SandboxError):
            builder.build(images.LOCAL_REGISTRY, "operator")
        return call.called

    images.Buildah().build(images.LOCAL_REGISTRY, "operator")
    assert not builds(images.Buildah())
    retagged = images.Buildah()
    retagged.ids[sandbox_module.OPERATOR_IMAGE] = retagged.ids[images.PAUSE_IMAGE]
    assert builds(retagged)

    def edited(context, stage=source.stage):
        stage(context)
        (context / "operator/specfleet_cli/main.py").write_text("")

    monkeypatch.setattr(source, "stage", edited)
    assert builds(images.Buildah())
