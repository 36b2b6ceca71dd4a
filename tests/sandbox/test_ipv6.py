"""A deployment and its gateway on two nodes that have only IPv6 addresses. The sandbox must be down."""

from ipaddress import ip_address

import pytest

from specfleet_sandbox import sandbox
from specfleet_sandbox.demo import traffic, workload
from specfleet_sandbox.demo.watch import DeploymentWatch, is_condition_true
from specfleet_sandbox.display import Display

ON_WORKER = {"spec": {"nodeSelector": {"kubernetes.io/hostname": "sandbox-2"}}}
ON_FIRST_NODE = {"nodeSelector": {"kubernetes.io/hostname": "sandbox"}}


@pytest.mark.slow
def test_a_client_is_answered_through_a_gateway_by_a_pod_on_another_node(can_run_sandbox):
    manifest = workload.deployment("six", gateway=workload.GATEWAY | ON_FIRST_NODE, podTemplate=ON_WORKER)
    topology = sandbox.Topology(num_nodes=2, ipv6=True)
    with sandbox.running([workload.MODEL], Display(), topology) as cluster, cluster.applied(manifest):
        watch = DeploymentWatch(cluster, "six")
        watch.until("it was Ready", lambda status: is_condition_true(status, "Ready"), timeout=900)
        with traffic.to_service(cluster, "six") as user:
            assert "Paris" in user.send(workload.chat(workload.QUESTIONS[0])).text
            with user.sending(workload.copying()):
                watch.until("the operator read the pod", lambda status: status.acceptance_rate is not None)

        addresses = [pod["status"]["podIP"] for pod in watch.pods()]
        addresses += cluster.get("service", "six")["spec"]["clusterIPs"]
        assert {ip_address(address).version for address in addresses} == {6}
