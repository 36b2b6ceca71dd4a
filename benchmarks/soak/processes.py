"""The sandbox's processes as the host sees them: what each is, and its memory and open files over time."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from specfleet_sandbox.node import supervisor

KIND_BY_SUBCOMMAND = {"operator": "operator", "gateway": "router", "serve": "server"}  # of `specfleet`
KIND_BY_PROGRAM = {"envoy": "Envoy", "kube-apiserver": "API server"}
PRODUCT_KINDS = ("operator", "router", "Envoy", "server", "engine")  # These are checked for leaks.
SAMPLE_SECONDS = 5


@dataclass
class ProcessHistory:
    times: list[float] = field(default_factory=list)
    memory_mib: list[float] = field(default_factory=list)  # resident, less what is shared or backed by a file
    open_files: list[float] = field(default_factory=list)  # sockets included

    @property
    def seconds(self) -> float:
        return self.times[-1] - self.times[0]


Histories = dict[tuple[str, object], ProcessHistory]  # by kind and process


def _kind_of(process: psutil.Process) -> str | None:
    match process.cmdline():
        case [_, program, subcommand, *_] if Path(program).name == "specfleet":
            return KIND_BY_SUBCOMMAND.get(subcommand)
        case [*_, "--multiprocessing-fork"]:
            return "engine"
    return KIND_BY_PROGRAM.get(process.name())


def running() -> Iterator[tuple[str, psutil.Process]]:
    """Looks only at descendants of the sandbox's nodes, so that nothing else on the machine can be taken for one."""
    supervisor_pid = supervisor.pid()
    assert supervisor_pid, "The sandbox has stopped."
    for process in psutil.Process(supervisor_pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            kind = _kind_of(process)
            if kind:
                yield kind, process


def find(kind: str, container_id: str = "") -> psutil.Process:
    for process_kind, process in running():
        if process_kind == kind and container_id in Path(f"/proc/{process.pid}/cgroup").read_text():
            return process
    raise LookupError(f"No {kind} is running.")


def in_container(container_id: str) -> list[psutil.Process]:
    """The server, with its engine and any other process that it started."""
    server = find("server", container_id)
    return [server, *server.children(recursive=True)]


async def sample_forever(histories: Histories) -> None:
    while True:
        for kind, process in await asyncio.to_thread(list, running()):
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                num_files = process.num_fds()
                history = histories.setdefault((kind, process), ProcessHistory())
                history.times.append(time.monotonic())
                history.memory_mib.append((memory.rss - memory.shared) / 2**20)
                history.open_files.append(num_files)
        await asyncio.sleep(SAMPLE_SECONDS)
