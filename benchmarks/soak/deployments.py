"""The two deployments under test, of two pods each: one behind its Service alone, and one behind two gateways.

The first node, which is never lost, has the clients, the gateways, the first deployment, and one pod of the second. Its
other pod is always on a worker. So the loss of that worker is the loss of a runtime pod, and of nothing else.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import aiohttp
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers.utils.logging import disable_progress_bar

import tiny_model
from harness.cluster import BenchDeployment, deployed, fetch_stats
from soak.traffic import SoakRoute
from specfleet_api.pod import ADMIN_PORT
from specfleet_api.resource import KIND, PLURAL, RUNTIME_CONTAINER
from specfleet_api.stats import PodStats
from specfleet_api.status import Status
from specfleet_operator.kube.client import API_FAILURES, JsonObject
from specfleet_operator.kube.labels import GATEWAY_LABEL
from specfleet_operator.observe.pods import is_ready
from specfleet_sandbox.demo.watch import is_condition_true
from specfleet_sandbox.node.layout import FIRST_NODE

# The names of the two routes.
DIRECT = "Service"
VIA_GATEWAY = "gateway"

NUM_NODES = 3
REPLICAS = 2
CLUSTER_TIMEOUT_SECONDS = 600  # for anything that the cluster has to do
IDLE_TIMEOUT_SECONDS = 30

RESUMED_METRIC = "specfleet_gateway_streams_resumed"

T = TypeVar("T")

CONTAINER: JsonObject = {"name": RUNTIME_CONTAINER, "volumeMounts": [{"name": "models", "mountPath": "/models"}]}
SECOND_REVISION: JsonObject = {
    "replicas": REPLICAS,
    # The limits are so wide that a busy machine stays within them. The error rate is held to its default.
    "slo": {"timePerToken": {"limit": "10s"}, "timeToFirstToken": {"limit": "60s"}},
    "rollout": {"steps": [100], "stepDuration": "1s", "maxSurge": REPLICAS, "keepWarm": "0s", "watchWindow": "1000h"},
}
HOSTNAME_LABEL = "kubernetes.io/hostname"
ON_FIRST_NODE = {HOSTNAME_LABEL: FIRST_NODE.name}
APART = {"soak": "apart"}  # No two pods with this label share a node.
ONE_POD_ON_FIRST_NODE: JsonObject = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"labelSelector": {"matchLabels": APART}, "topologyKey": HOSTNAME_LABEL}
        ]
    },
    "nodeAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {
                "weight": 100,
                "preference": {
                    "matchExpressions": [{"key": HOSTNAME_LABEL, "operator": "In", "values": [FIRST_NODE.name]}]
                },
            }
        ]
    },
}
# Each cache has about 30 pages, and each swap pool a third of that, so some preempted requests are recomputed.
SPEC_BY_ROUTE: dict[str, JsonObject] = {
    DIRECT: {
        "model": {"kvCache": {"size": "1Mi", "swapSize": "360Ki"}},
        "speculation": {"drafters": [{"type": "model", "name": "/models/draft"}, {"type": "suffix"}]},
        # K is forced, since the planner would rightly find that a draft model as large as its target never pays.
        "podTemplate": {
            "spec": {
                "containers": [CONTAINER | {"env": [{"name": "SPECFLEET_FORCE_K", "value": "1"}]}],
                "nodeSelector": ON_FIRST_NODE,
            }
        },
    },
    VIA_GATEWAY: {
        "model": {"kvCache": {"size": "512Ki", "swapSize": "180Ki"}},
        "podTemplate": {"metadata": {"labels": APART}, "spec": {"affinity": ONE_POD_ON_FIRST_NODE}},
        "gateway": {
            "nodeSelector": ON_FIRST_NODE,
            "replicas": REPLICAS,
            "redaction": "PersonalData",
            "names": False,
            "resources": {"requests": {"cpu": "100m"}},
        },
    },
}


@dataclass(frozen=True)
class SoakedDeployment:
    route: SoakRoute
    deployment: BenchDeployment
    session: aiohttp.ClientSession

    async def status(self) -> Status:
        """It is empty until the operator has seen the latest spec."""
        body = await self.deployment.kube.get(f"{PLURAL}/{self.deployment.name}")
        if not body:
            return Status()
        status = Status.model_validate(body["status"])
        return status if status.observed_generation == body["metadata"]["generation"] else Status()

    async def gateway_pods(self) -> list[JsonObject]:
        return await self.deployment.kube.list_objects("pods", f"{GATEWAY_LABEL}={self.deployment.name}")

    async def count_resumed_streams(self) -> Counter[str]:
        """Each gateway pod's count since its start."""
        counts: Counter[str] = Counter()
        for pod in await self.gateway_pods():
            async with self.session.get(f"http://{pod['status']['podIP']}:{ADMIN_PORT}/metrics") as response:
                families = text_string_to_metric_families(await response.text())
            for family in families:
                if family.name == RESUMED_METRIC:
                    counts[pod["metadata"]["name"]] += int(sum(sample.value for sample in family.samples))
        return counts

    async def warning_events(self) -> list[str]:
        """The operator emits one for each stall and each breach, however brief."""
        warnings = []
        for event in await self.deployment.kube.list_objects("events"):
            subject = event["involvedObject"]
            if subject["kind"] == KIND and subject["name"] == self.deployment.name and event["type"] == "Warning":
                warnings.append(f"{event['reason']}: {event['message']}")
        return warnings

    async def stats(self) -> dict[str, PodStats]:
        return {pod["metadata"]["name"]: await fetch_stats(self.session, pod) for pod in await self.deployment.pods()}

    async def stats_once_idle(self) -> dict[str, PodStats]:
        """Waits until every pod has freed everything, or until it is plain that one never will."""
        deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        while True:
            stats_by_pod = await self.stats()
            if all(map(is_idle, stats_by_pod.values())) or time.monotonic() >= deadline:
                return stats_by_pod
            await asyncio.sleep(0.2)

    async def set_k_and_check_ready(self, allowed_k: list[int]) -> bool:
        """Whether it is Ready at full size. That every engine has the new K proves that an operator is at work."""
        await self.deployment.patch({"spec": {"speculation": {"allowedK": allowed_k}}})
        status = await self.status()
        if not is_condition_true(status, "Ready") or status.ready_replicas != REPLICAS or status.k not in allowed_k:
            return False
        if not are_all_ready(await self.deployment.pods()):
            return False
        if self.route.has_gateway and not are_all_ready(await self.gateway_pods()):
            return False
        return all(stats.engine.k == status.k for stats in (await self.stats()).values())

    async def roll_out_second_revision(self) -> None:
        """The soak then runs in a watch window. A first revision would have nothing to be rolled back to."""
        await self.deployment.patch({"spec": SECOND_REVISION | SPEC_BY_ROUTE[self.route.name]})
        await self.deployment.wait_for(
            lambda status: status.previous_revision and is_condition_true(status, "Ready"), CLUSTER_TIMEOUT_SECONDS
        )


def is_idle(stats: PodStats) -> bool:
    engine = stats.engine
    return not (engine.running or engine.waiting or engine.kv_usage or engine.swapped_pages)


def are_all_ready(pods: list[JsonObject], num_expected: int = REPLICAS) -> bool:
    is_any_terminating = any("deletionTimestamp" in pod["metadata"] for pod in pods)
    return len(pods) == num_expected and not is_any_terminating and all(map(is_ready, pods))


async def eventually(check: Callable[[], Awaitable[T]]) -> T | None:
    """Returns the check's first true result, or None on a timeout.

    Errors are retried, since a component may be down, or a new pod may not have its status yet.
    """
    deadline = time.monotonic() + CLUSTER_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(*API_FAILURES, ValueError, LookupError):
            result = await check()
            if result:
                return result
        await asyncio.sleep(1)
    return None


def _write_models(folder: Path) -> None:
    """The draft model is a noisy copy of the target, so that its tokens are often accepted and often rejected."""

    def add_noise(model: torch.nn.Module) -> None:
        for parameter in model.parameters():
            parameter.mul_(1 + 0.1 * torch.randn_like(parameter))

    disable_progress_bar()
    tiny_model.write(folder / "target", max_position_embeddings=1024)
    tiny_model.write(folder / "draft", max_position_embeddings=1024, edit=add_noise)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)


@asynccontextmanager
async def first_revisions() -> AsyncIterator[dict[str, SoakedDeployment]]:
    """Yields the deployments by route. Each has one pod, no speculation, and a cache that holds everything."""
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory())
        _write_models(Path(folder))
        session = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(60)))
        pod = {"volumes": [{"name": "models", "hostPath": {"path": folder}}], "containers": [CONTAINER]}
        spec: JsonObject = {
            "model": "/models/target",
            "speculation": {"allowedK": [0]},
            "resources": {"requests": {"cpu": "200m"}, "limits": {"cpu": 1}},
            "podTemplate": {"spec": pod},
        }

        async def deploy(route_name: str) -> SoakedDeployment:
            deployment = await stack.enter_async_context(deployed(**spec))
            service = await deployment.kube.get(f"services/{deployment.name}")
            assert service
            route = SoakRoute(route_name, service["spec"]["clusterIP"], has_gateway=route_name == VIA_GATEWAY)
            return SoakedDeployment(route, deployment, session)

        deployments = await asyncio.gather(*map(deploy, SPEC_BY_ROUTE))
        yield {soaked.route.name: soaked for soaked in deployments}
