"""The manual's ways to install, followed on a real node with no internet, with real registries on loopback."""

import json
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
import yaml

from manual import CHECKOUT, SMALL, labelled, scaled_down
from specfleet_api.resource import KIND
from specfleet_sandbox import programs, sandbox
from specfleet_sandbox.demo.workload import MODELS
from specfleet_sandbox.display import Display
from terminal import Terminal, slow

pytestmark = slow

REMOVE = "kubectl delete specdep --all --cascade=foreground && helm uninstall specfleet -n specfleet-system --wait"


@pytest.fixture
def down(folder):
    assert not sandbox.is_up(), "These tests would take your sandbox down. Run `specfleet sandbox down` first."
    yield
    sandbox.down()


@pytest.mark.parametrize("place", ["sandbox", "nodes"])
def test_the_sandboxs_own_page(down, folder, place):
    (block,) = labelled("slow", place)
    Terminal(folder, dict(os.environ)).follow(block)
    assert not sandbox.is_up()


def test_the_demo_in_a_named_context(down, folder):
    (block,) = labelled("slow", "demo")
    cluster = sandbox.up(MODELS, Display(), owned=True)
    cluster.kubectl("create", "namespace", "trial")
    terminal = Terminal(folder, cluster.env, cluster.prefix)
    terminal.follow(replace(block, text=block.text.replace("staging", cluster.context)))


def examples_on_cpu(folder):
    (folder / "examples").unlink()
    for path in shutil.copytree(CHECKOUT / "examples", folder / "examples").rglob("*.yaml"):
        documents = list(yaml.safe_load_all(scaled_down(path.read_text())))
        for document in documents:
            if document["kind"] == KIND:
                document["spec"]["gpus"] = 0
        path.write_text(yaml.safe_dump_all(documents))


@contextmanager
def registry(terminal, storage, port):
    config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(storage)}}}
    path = terminal.folder / f"registry-{port}.json"
    path.write_text(json.dumps(config | {"http": {"addr": f"127.0.0.1:{port}"}}))
    with terminal.background(f"{programs.fetch_registry()} serve {path}") as server:
        yield server.wait_for_log(r"listening on 127.0.0.1:(\d+)")


def volume(path):
    """Returns the PersistentVolume that a storage class would provide."""
    path.mkdir()
    anywhere = [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]
    spec = {
        "accessModes": ["ReadWriteMany"],
        "capacity": {"storage": "1Ti"},
        "local": {"path": str(path)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": anywhere}},
    }
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "models"}, "spec": spec}


def with_the_hosts_models(block, folder):
    """The sandbox's pods cannot reach the hub, so the online install gives them its cache, as `sandbox up` does."""
    (folder / "values.json").write_text(json.dumps({"runtime": sandbox.CHART_VALUES["runtime"]}))
    return replace(block, text=block.text.replace("helm install", "helm install --values values.json"))


def test_installing_from_a_registry_and_then_offline(down, folder):
    (online,) = labelled("slow", "registry")
    (gather,) = labelled("slow", "outside")
    (offline,) = labelled("slow", "inside")
    examples_on_cpu(folder)
    cluster = sandbox.up([SMALL], Display(), owned=True)  # This also builds the layers that `make images` needs.
    tools = os.pathsep + str(programs.CONDA_ROOT / "bin")  # This folder has skopeo.
    inside = Terminal(folder, cluster.env | {"PATH": cluster.env["PATH"] + tools}, cluster.prefix)
    outside = Terminal(folder, os.environ | {"PATH": os.environ["PATH"] + tools})
    inside.run(REMOVE)

    with registry(inside, folder / "public", 5000):
        assert json.loads(inside.follow(with_the_hosts_models(online, folder)))["choices"][0]["text"]
        inside.run(REMOVE)

    with registry(outside, folder / "public", 0) as port:
        outside.follow(replace(gather, text=gather.text.replace("registry.example", f"localhost:{port}")))

    cluster.apply(volume(folder / "volume"))
    with registry(inside, folder / "mirror", 5001):
        inside.follow(offline)
    (pod,) = cluster.items("pods", "--selector=specfleet.dev/deployment=chat")
    assert pod["spec"]["containers"][0]["image"].startswith("localhost:5001/")
    assert not any("hostPath" in each for each in pod["spec"]["volumes"])
    assert '"choices"' in inside.run("""curl http://chat:8000/v1/completions -d '{"prompt": "Hi"}'""")
    for block in labelled("run", "cluster"):
        if block.page.name == "runbook.md":  # Its commands read logs, which only real pods have.
            inside.follow(block)
