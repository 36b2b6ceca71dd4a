"""What is killed next, and how. Of each pair of pods one is always spared, so that it lives through the run."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from soak import processes
from soak.deployments import DIRECT, VIA_GATEWAY, SoakedDeployment, are_all_ready, eventually
from specfleet_operator.kube.client import JsonObject, KubeClient
from specfleet_sandbox import nodes
from specfleet_sandbox.cluster import OPERATOR_LABEL
from specfleet_sandbox.node.layout import FIRST_NODE

RUNTIME = "runtime"
NODE = "node"
OPERATOR = "operator"
GATEWAY = "gateway"
API_SERVER = "API server"
COMPONENTS = (RUNTIME, NODE, OPERATOR, GATEWAY, API_SERVER)

DELETED = "pod deleted"
SHORT_NOTICE = "pod given 2 s of notice"
FORCE_DELETED = "pod deleted by force"
DELETE_OPTIONS: dict[str, JsonObject] = {
    DELETED: {},
    SHORT_NOTICE: {"gracePeriodSeconds": 2},
    FORCE_DELETED: {"gracePeriodSeconds": 0},
}
POD_FROZEN = "pod frozen"
ENGINE_FROZEN = "engine frozen"
STOPPED = "power cut"
CUT_OFF = "cut off"

FROZEN_SECONDS = 15

PodLister = Callable[[], Awaitable[list[JsonObject]]]

# Between these shares of the run one operator is left alive, so that its memory can be judged. The API server is spared
# too, since the operator exits if that is away for 12 s.
OPERATOR_SPARED_FROM = 0.3
OPERATOR_SPARED_UNTIL = 0.85


@dataclass(frozen=True)
class Kill:
    component: str
    method: str  # one of those above, or the kind of process that gets SIGKILL
    route: str  # on which long streams are in flight meanwhile

    def __str__(self) -> str:
        where = f" behind the {self.route}" if self.component == RUNTIME else ""
        is_sigkill = self.method in (*processes.PRODUCT_KINDS, API_SERVER)
        how = f"SIGKILL to the {self.method}" if is_sigkill else self.method
        return f"{self.component}{where}: {how}"

    @property
    def tests_resuming(self) -> bool:
        """Whether it takes a runtime pod from behind the gateway, whose streams must then go on."""
        return self.component in (RUNTIME, NODE) and self.route == VIA_GATEWAY

    def may_fail(self, route: str) -> bool:
        """Whether a request may end with an error because of this kill."""
        if self.component in (OPERATOR, API_SERVER) or self.method == DELETED or self.tests_resuming:
            return False
        return route == self.route


KILLS_BY_COMPONENT = {
    RUNTIME: [
        Kill(RUNTIME, "server", VIA_GATEWAY),
        Kill(RUNTIME, "engine", DIRECT),
        Kill(RUNTIME, POD_FROZEN, VIA_GATEWAY),
        Kill(RUNTIME, SHORT_NOTICE, VIA_GATEWAY),
        Kill(RUNTIME, FORCE_DELETED, DIRECT),
        Kill(RUNTIME, "engine", VIA_GATEWAY),
        Kill(RUNTIME, ENGINE_FROZEN, VIA_GATEWAY),
        Kill(RUNTIME, "server", DIRECT),
        Kill(RUNTIME, FORCE_DELETED, VIA_GATEWAY),
        Kill(RUNTIME, DELETED, VIA_GATEWAY),
        Kill(RUNTIME, DELETED, DIRECT),
    ],
    NODE: [Kill(NODE, method, VIA_GATEWAY) for method in (STOPPED, CUT_OFF)],
    OPERATOR: [Kill(OPERATOR, "operator", DIRECT), Kill(OPERATOR, FORCE_DELETED, VIA_GATEWAY)],
    GATEWAY: [Kill(GATEWAY, method, VIA_GATEWAY) for method in ("router", FORCE_DELETED, "Envoy", DELETED)],
    API_SERVER: [Kill(API_SERVER, "API server", route) for route in (VIA_GATEWAY, DIRECT)],
}


def schedule(progress: Callable[[], float]) -> Iterator[Kill]:
    """`progress` runs from 0 to 1. Even the shortest run kills each component once."""
    remaining = {component: itertools.cycle(kills) for component, kills in KILLS_BY_COMPONENT.items()}
    for component in COMPONENTS:
        yield next(remaining[component])

    # The runtime has the most kills, so it comes most often.
    for component in itertools.cycle(
        (RUNTIME, RUNTIME, NODE, RUNTIME, OPERATOR, RUNTIME, GATEWAY, RUNTIME, API_SERVER)
    ):
        if progress() >= 1:
            return
        is_spared = component in (OPERATOR, API_SERVER) and OPERATOR_SPARED_FROM <= progress() < OPERATOR_SPARED_UNTIL
        if not is_spared:
            yield next(remaining[component])


@dataclass(frozen=True)
class PreparedKill:
    """The process or pod is found beforehand, so that the kill itself is quick and falls while the streams run."""

    execute: Callable[[], Awaitable[None]]  # It lasts as long as the fault does.
    has_recovered: Callable[[], Awaitable[bool]]


async def prepare(kill: Kill, deployments: Mapping[str, SoakedDeployment], operator_kube: KubeClient) -> PreparedKill:
    async def operator_pods() -> list[JsonObject]:
        return await operator_kube.list_objects("pods", OPERATOR_LABEL)

    async def api_server_responds() -> bool:
        return bool(await operator_pods())

    if kill.component == API_SERVER:
        return PreparedKill(_prepare_sigkill(kill.method), api_server_responds)

    soaked = deployments[kill.route]
    pod_listers: dict[str, PodLister] = {
        RUNTIME: soaked.deployment.pods,
        NODE: soaked.deployment.pods,
        GATEWAY: soaked.gateway_pods,
        OPERATOR: operator_pods,
    }
    list_pods = pod_listers[kill.component]
    pods_before = await list_pods()
    victim = max(pods_before, key=_victim_rank)
    container_id = _container_id(victim)

    async def are_ready() -> bool:
        return are_all_ready(await list_pods(), len(pods_before))

    async def is_replaced() -> bool:
        pods = await list_pods()
        return are_all_ready(pods, len(pods_before)) and container_id not in map(_container_id, pods)

    if kill.method == STOPPED:
        return PreparedKill(partial(_stop_node, victim["spec"]["nodeName"], list_pods), is_replaced)
    if kill.method == CUT_OFF:
        return PreparedKill(partial(_cut_off_node, victim["spec"]["nodeName"], list_pods), are_ready)
    if kill.method == POD_FROZEN:
        return PreparedKill(partial(_freeze, processes.in_container(container_id)), are_ready)
    if kill.method == ENGINE_FROZEN:
        return PreparedKill(partial(_freeze, [processes.find("engine", container_id)]), are_ready)
    if kill.method in DELETE_OPTIONS:
        kube = operator_kube if kill.component == OPERATOR else soaked.deployment.kube
        delete = partial(kube.delete, f"pods/{victim['metadata']['name']}", **DELETE_OPTIONS[kill.method])
        return PreparedKill(delete, is_replaced)
    return PreparedKill(_prepare_sigkill(kill.method, container_id), is_replaced)


def _victim_rank(pod: JsonObject) -> tuple[bool, str, str]:
    """A pod on a worker is chosen first, and otherwise the youngest."""
    is_on_worker = pod["spec"]["nodeName"] != FIRST_NODE.name
    return is_on_worker, pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]


async def _stop_node(name: str, list_pods: PodLister) -> None:
    """The node stays off until its pod has been replaced on another."""

    async def is_replaced_elsewhere() -> bool:
        return are_all_ready([pod for pod in await list_pods() if pod["spec"].get("nodeName") != name])

    await asyncio.to_thread(nodes.stop, name)
    if not await eventually(is_replaced_elsewhere):
        raise RuntimeError(f"The pod on {name} was never replaced.")
    await asyncio.to_thread(nodes.start, name)


async def _cut_off_node(name: str, list_pods: PodLister) -> None:
    """The node comes back once Kubernetes has missed it, with its pod still running."""

    async def is_missed() -> bool:
        return not are_all_ready(await list_pods())

    await asyncio.to_thread(nodes.cut_off, name)
    if not await eventually(is_missed):
        raise RuntimeError(f"Kubernetes never missed {name}.")
    await asyncio.to_thread(nodes.reconnect, name)


async def _freeze(victims: list[psutil.Process]) -> None:
    for process in victims:
        process.suspend()
    await asyncio.sleep(FROZEN_SECONDS)
    for process in victims:
        with suppress(psutil.NoSuchProcess):  # The pod may have restarted meanwhile.
            process.resume()


def _prepare_sigkill(process_kind: str, container_id: str = "") -> Callable[[], Awaitable[None]]:
    process = processes.find(process_kind, container_id)

    async def execute() -> None:
        process.kill()  # psutil refuses if the id has passed to another process.

    return execute


def _container_id(pod: JsonObject) -> str:
    return pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
