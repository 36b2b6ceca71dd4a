"""What the operator finds out about its cluster, and a Lease that outlives a request that hangs."""

import asyncio
import json

from api_proxy import Proxy
from specfleet_operator.config import OperatorConfig
from specfleet_operator.controller import leader_election
from specfleet_operator.controller.platform import with_detected_settings
from specfleet_operator.kube.client import KubeClient, connect


def crd(group, version):
    schema = {"openAPIV3Schema": {"type": "object"}}
    spec = {"group": group, "scope": "Cluster", "names": {"plural": "marks", "kind": "Mark"}}
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    kind = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return kind | {"metadata": {"name": f"marks.{group}"}, "spec": spec}


async def test_ipv6_openshift_and_cilium_are_detected_unless_the_chart_decides(plane, api, monkeypatch):
    async def detect(**given):
        config = await with_detected_settings(OperatorConfig(image="a", cpu_image="b", **given), KubeClient(api))
        return config.listen_host, config.fixed_user, config.drain_by_readiness

    monkeypatch.setenv("SPECFLEET_POD_IP", "10.0.0.5")
    assert await detect() == ("0.0.0.0", True, False)

    monkeypatch.setenv("SPECFLEET_POD_IP", "fd00::5")
    apis = json.dumps(
        {"apiVersion": "v1", "kind": "List", "items": [crd("security.openshift.io", "v1"), crd("cilium.io", "v2")]}
    )
    plane.kubectl("create", "-f-", stdin=apis)
    try:
        async with asyncio.timeout(60):
            while await detect() != ("::", False, True):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        given = await detect(listen_host="0.0.0.0", fixed_user=True, drain_by_readiness=False)
        assert given == ("0.0.0.0", True, False)
    finally:
        plane.kubectl("delete", "-f-", stdin=apis)


async def test_one_request_that_hangs_does_not_cost_the_lease(plane, api, namespace, monkeypatch):
    monkeypatch.setattr(leader_election, "RETRY_PERIOD_SECONDS", 0.01)
    monkeypatch.setattr(leader_election, "ATTEMPT_TIMEOUT_SECONDS", 1)
    hung = asyncio.Event()
    renewed = asyncio.Event()

    async def hang_on_the_first_renewal(request, forward):
        if request.method == "PUT" and not hung.is_set():
            hung.set()
            await asyncio.Event().wait()
        response = await forward(request)
        if request.method == "PUT" and response.status == 200:
            renewed.set()
        return response

    async with Proxy(plane, hang_on_the_first_renewal) as proxy, await connect() as proxied:
        proxied.configuration.host = f"https://127.0.0.1:{proxy.port}"
        elector = leader_election.LeaderElector(KubeClient(proxied, namespace), "leader")
        await elector.acquire()
        tasks = [asyncio.create_task(elector.renew_until_lost()), asyncio.create_task(renewed.wait())]
        _, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
    assert pending == {tasks[0]}
