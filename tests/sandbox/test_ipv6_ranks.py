"""A pipeline over two nodes, its draft pool and a golden Job, with only IPv6 addresses. The sandbox must be down."""

import json
import shutil

import pytest

from specfleet_api.pod import ADMIN_PORT
from specfleet_operator.kube.labels import STAGE_LABEL
from specfleet_sandbox import nodes, sandbox
from specfleet_sandbox.demo import traffic
from specfleet_sandbox.demo.watch import is_condition_true
from specfleet_sandbox.display import Display
from specfleet_sandbox.shell import wait_for
from tiny_deployment import GOLDEN_CASE, NAME, QUESTION, TIMEOUT_SECONDS, TinyDeployment


@pytest.mark.slow
def test_stages_a_pool_and_a_job_reach_each_other(can_run_sandbox, tiny, tmp_path):
    with sandbox.running([], Display(), sandbox.Topology(num_nodes=2, ipv6=True)) as cluster:
        chat = TinyDeployment(cluster, shutil.copytree(tiny, tmp_path / "model"))
        for node in nodes.names():
            chat.allow(node)
        cases = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cases"}}
        cluster.apply(cases | {"data": {"set.jsonl": GOLDEN_CASE}})
        chat.apply(
            pipelineParallel=2,
            speculation={"pool": {"model": {"name": "/model", "kvCacheSize": "8Mi"}}},
            golden={"configMap": {"name": "cases", "key": "set.jsonl"}, "maxTokens": 4},
        )
        for condition in ("Ready", "PoolReady", "GoldenPassed"):
            chat.until(condition, lambda status, condition=condition: is_condition_true(status, condition))
        stages = sorted(cluster.items("pods", f"--selector={STAGE_LABEL}"), key=lambda pod: pod["metadata"]["name"])
        assert len({stage["spec"]["nodeName"] for stage in stages}) == 2
        assert all(":" in stage["status"]["podIP"] for stage in stages)

        stats = f"/api/v1/namespaces/{cluster.namespace}/pods/{stages[0]['metadata']['name']}:{ADMIN_PORT}/proxy/stats"

        def is_connected():
            return json.loads(cluster.kubectl("get", f"--raw={stats}"))["engine"]["pool"]["connected"]

        wait_for("the pool's connection", is_connected, TIMEOUT_SECONDS)
        with traffic.to_service(cluster, NAME) as user:
            assert user.send(QUESTION).text
        cluster.kubectl("delete", "specdep", NAME)
