"""The dashboard's, the alerts' and KEDA's queries, in a real Prometheus that scrapes each real part."""

import asyncio
import contextlib
import json
import math
import re
import time
import urllib.parse

import pytest
import yaml

import tiny_model
from chart import ROOT, rendered, scrape_config
from control_plane import free_port, manifest, process
from fake_kubelet import FakeKubelet
from gateways import BreakingLink, RoutesFileGateway, revision
from serving import Server, fetch
from specfleet_api.resource import Spec
from specfleet_api.routes import Backend, Mirror
from specfleet_api.status import Status
from specfleet_operator.config import OperatorConfig
from specfleet_operator.kube.client import KubeClient
from specfleet_operator.manifests.gateway import pod_template
from specfleet_operator.manifests.revision import resolve_revision
from specfleet_operator.revisions import RevisionRecord

COMPLETIONS = "/v1/completions"
MONITORING = {"podMonitors": True, "alerts": True, "dashboard": True, "interval": "1s", "labels": {"release": "x"}}


def queries(objects, namespace):
    """Each must return data. An alert's expression returns none while all is well, so its selectors stand in for it."""
    dashboard = json.loads(objects["ConfigMap", "dashboard"]["data"]["specfleet.json"])
    found = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found.append(f'{series} and on ({label}) label_replace(vector(1), "{label}", "${label}", "", "")')
    for group in objects["PrometheusRule", "alerts"]["spec"]["groups"]:
        for rule in group["rules"]:
            selectors = re.findall(r"[\w:]+\{[^}]*\}", rule["expr"])
            found += [
                re.sub(r'type="(Stalled|Reconciling|GoldenPassed|PoolReady)"[^}]*', 'type="Ready", reason!=""', s)
                for s in selectors
            ]
    _, scaled = yaml.safe_load_all((ROOT / "examples/keda/autoscaled.yaml").read_text())
    found.append(scaled["spec"]["triggers"][0]["metadata"]["query"].replace('"models"', '"$namespace"'))
    variables = {"$namespace": namespace, "$deployment": "chat", "$__rate_interval": "2m"}
    return {re.sub(r"\$[a-z_]+", lambda match: variables[match[0]], query) for query in found}


def returns_data(address, query):
    status, text = fetch(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}")
    assert status in (200, 503), (query, text)
    samples = json.loads(text)["data"]["result"] if status == 200 else []
    return bool(samples) and all(math.isfinite(float(sample["value"][1])) for sample in samples)


def gateway_pod():
    spec = Spec.model_validate({"model": {"name": "org/model"}, "gateway": {"redaction": "None"}})
    config = OperatorConfig(image="runtime:1", cpu_image="runtime:1-cpu", gateway_image="gateway:1")
    record = RevisionRecord(name="r", resolved=resolve_revision("chat", spec, config))
    return pod_template("chat", spec, Status(stable_revision="r"), {"r": record}, config)


def send_traffic(gateway, link):
    """Two streams, redacted and mirrored, of which one is retried and one resumed. Then a refusal by each part."""
    request = {"prompt": "one two ada@example.org " * 4, "max_tokens": 200, "temperature": 0, "ignore_eos": True}
    for allowance in (0, 3000):
        link.allowance = allowance
        link.num_breaks_left = 1
        assert gateway.ask(request | {"stream": True}, path=COMPLETIONS).status == 200
    assert gateway.ask(request | {"model": "another"}, path=COMPLETIONS).status == 404
    assert gateway.ask(request, path="/v1/unknown").status == 404


def queries_without_data(gateway, link, address, pending):
    deadline = time.monotonic() + 120
    while pending and time.monotonic() < deadline:
        send_traffic(gateway, link)
        time.sleep(1)
        with contextlib.suppress(OSError):  # Prometheus is starting
            pending = {query for query in pending if not returns_data(address, query)}
    return pending


@pytest.fixture
def runtime(tmp_path):
    model = tiny_model.write(tmp_path / "model", max_position_embeddings=512)
    with Server(tmp_path, model, "--served-model-name=chat", "--kv-cache-size=8Mi") as server:
        yield server


@pytest.fixture
def link(runtime):
    with BreakingLink(runtime.ready().url) as link:
        yield link


@pytest.fixture
def gateway(runtime, link, tmp_path):
    with RoutesFileGateway(tmp_path, "--no-names", redact="personal-data", resume_timeout="120s") as gateway:
        gateway.set_routes()
        assert gateway.ask().status == 503
        mirror = Mirror(revision="canary", backend=Backend(url=runtime.url), source=link.url)
        gateway.set_routes(revision(link), mirror=mirror)
        yield gateway


@pytest.fixture
async def pod(plane, api, namespace):
    """A deployment's pod as the operator made it, and the address of that operator's metrics."""
    port = free_port()
    async with FakeKubelet(KubeClient(api, namespace)) as kubelet:
        kubelet.behaviours["org/good"].speedup = 1.5
        with plane.operator(options=[f"--health-port={port}", f"--namespace={namespace}"]):
            plane.kubectl("apply", "-n", namespace, "-f-", stdin=manifest(slo={"errorRate": "1%"}))
            async with asyncio.timeout(120):
                pods = []
                while not pods:
                    await asyncio.sleep(0.3)
                    pods = await kubelet.kube.list_objects("pods")
            yield pods[0], f"127.0.0.1:{port}"
        plane.kubectl("delete", "-n", namespace, "specdep/chat")


async def test_every_query_returns_data(programs, checkers, runtime, gateway, link, pod, namespace, tmp_path):
    listed = rendered(programs, monitoring=MONITORING)
    objects = {(each["kind"], each["metadata"]["name"].removeprefix("fleet-")): each for each in listed}
    assert objects["ConfigMap", "dashboard"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert objects["PodMonitor", "runtime"]["metadata"]["labels"]["release"] == "x"
    operator_pod = objects["Deployment", "operator"]["spec"]["template"]
    jobs = [
        scrape_config(objects["PodMonitor", "operator"], operator_pod, "fleet", pod[1]),
        scrape_config(objects["PodMonitor", "runtime"], pod[0], namespace, runtime.admin.removeprefix("http://")),
        scrape_config(
            objects["PodMonitor", "gateway"], gateway_pod(), namespace, gateway.admin.removeprefix("http://")
        ),
    ]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": jobs}))
    address = f"127.0.0.1:{free_port()}"
    wanted = queries(objects, namespace)
    assert len(wanted) > 40
    flags = [f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data"]
    with process([checkers / "prometheus", *flags, f"--web.listen-address={address}"], tmp_path / "prometheus.log"):
        assert await asyncio.to_thread(queries_without_data, gateway, link, address, wanted) == set()
        assert not returns_data(address, 'specfleet_k{deployment="another"}')
