"""Names the nodes, and says where each keeps its files.

The first node runs the control plane as well as pods. The others are workers, which can come and go.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from specfleet_sandbox.host import CONTAINERD, LOGS, STATE

FIRST_NODE_NAME = "sandbox"
MAX_NODES = 16
WORKERS = STATE / "workers"


@dataclass(frozen=True)
class Hardware:
    gpus: int = 0  # They are only a number in the node's status.
    disk_bytes: int | None = None  # It bounds the kubelet's folder, which holds emptyDirs. None is the host's disk.


@dataclass(frozen=True)
class Node:
    number: int  # The first node is 1.

    @property
    def is_first(self) -> bool:
        return self.number == 1

    @property
    def name(self) -> str:
        return FIRST_NODE_NAME if self.is_first else f"{FIRST_NODE_NAME}-{self.number}"

    @property
    def folder(self) -> Path:
        return STATE if self.is_first else WORKERS / str(self.number)

    @property
    def logs(self) -> Path:
        return LOGS if self.is_first else LOGS / self.name

    @property
    def containerd_root(self) -> Path:
        """Only the first node's images outlast the cluster. Workers get hard links to them."""
        return CONTAINERD if self.is_first else self.folder / "containerd"

    @property
    def power_file(self) -> Path:
        """The supervisor runs a worker while this file exists."""
        return self.folder / "power"

    @property
    def pid_file(self) -> Path:
        """It exists while the node runs, and names a process in the node's namespaces."""
        return self.folder / "node.pid"

    @property
    def booted_file(self) -> Path:
        """It exists once the node's namespaces may be entered."""
        return self.folder / "booted"

    @property
    def join_file(self) -> Path:
        """A worker starts its kubelet once this file exists, so that no pod arrives before its image."""
        return self.folder / "join"

    @property
    def pid(self) -> int:
        return int(self.pid_file.read_text())

    @property
    def containerd_socket(self) -> Path:
        return Path(f"/proc/{self.pid}/root/run/containerd/containerd.sock")

    @property
    def hardware(self) -> Hardware:
        return Hardware(**json.loads((self.folder / "hardware.json").read_text()))

    def set_hardware(self, hardware: Hardware) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "hardware.json").write_text(json.dumps(asdict(hardware)))


FIRST_NODE = Node(1)


def workers() -> list[Node]:
    """Returns every worker, whether it runs or not."""
    numbers = sorted(int(folder.name) for folder in WORKERS.glob("*"))
    return [Node(number) for number in numbers]


def all_nodes() -> list[Node]:
    return [FIRST_NODE, *workers()]
