"""The supervisor starts each node's namespaces and cleans up after them. It is the only process outside them.

The cluster ends when the supervisor is signalled or killed, or the first node ends. A cluster may also have an owner,
the process that asked for it, and then ends when the owner does, however that happens. The kernel then kills whatever
ran in the namespaces and drops their mounts and network. Only cgroups and files remain. The supervisor removes them, or
if it was killed, the next `up` or `down` does.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from specfleet_sandbox import programs
from specfleet_sandbox.host import HOME, ISOLATED, LOGS, STATE
from specfleet_sandbox.node import cgroups, init, layout, network
from specfleet_sandbox.node.layout import FIRST_NODE, Hardware, Node
from specfleet_sandbox.shell import SandboxError, wait_for

# The supervisor holds a lock on this file for as long as it lives, so a stale pid is never trusted.
PID_FILE = HOME / "keeper.pid"
POWER_SIGNAL = signal.SIGUSR1  # It tells the supervisor to look at the workers' power files.


def pid() -> int | None:
    """Returns the supervisor's pid, or None if it is not running."""
    try:
        with PID_FILE.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read())
    except FileNotFoundError:
        pass
    return None


def start(models: Path, hardware: Hardware, *, owned: bool, ipv6: bool = False) -> None:
    """Pods will see the folder `models` as their hub cache. An owned cluster ends with the calling process."""
    _clean_up()
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir()
    STATE.mkdir(mode=0o700)
    models.mkdir(parents=True, exist_ok=True)
    init.MODELS.symlink_to(models)
    FIRST_NODE.set_hardware(hardware)
    if ipv6:
        network.IPV6_FILE.touch()

    owner_pids = [str(os.getpid())] if owned else []
    with PID_FILE.open("w") as lock, (LOGS / "node.log").open("w") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The supervisor inherits the lock, so it counts as running at once.
        supervisor = subprocess.Popen(
            [sys.executable, "-m", __name__, *owner_pids],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=HOME,
            env=network.without_proxies(programs.environment()) | {"SPECFLEET_CACHE": str(HOME.parent)},
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        lock.write(str(supervisor.pid))


def stop() -> None:
    supervisor_pid = pid()
    if supervisor_pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(supervisor_pid, signal.SIGTERM)
        wait_for("the sandbox to stop", lambda: pid() is None, timeout=90, interval=0.1)
    _clean_up()


def power_on(worker: Node) -> None:
    worker.power_file.touch()
    _signal_power_change()


def power_off(worker: Node) -> None:
    worker.power_file.unlink(missing_ok=True)
    _signal_power_change()
    wait_for(f"{worker.name} to stop", lambda: not worker.pid_file.exists(), timeout=90, interval=0.1)


def _signal_power_change() -> None:
    supervisor_pid = pid()
    if not supervisor_pid:
        raise SandboxError("The sandbox has stopped.")
    os.kill(supervisor_pid, POWER_SIGNAL)


def _clean_up() -> None:
    # The first node comes last, since its plan has the controllers that the others use too.
    for node in reversed(layout.all_nodes()):
        _remove_cgroups(node)
    shutil.rmtree(STATE, ignore_errors=True)


def _create_cgroups(node: Node) -> list[str]:
    # The plan is stored before it is carried out, so that it can be undone whenever this process dies.
    plan = cgroups.plan(f"specfleet-{hashlib.sha256(bytes(HOME)).hexdigest()[:8]}-{node.number}")
    (node.folder / "cgroups.json").write_text(json.dumps(asdict(plan)))
    cgroups.create(plan)
    return plan.groups


def _remove_cgroups(node: Node) -> None:
    stored_plan = node.folder / "cgroups.json"
    if stored_plan.exists():
        cgroups.remove(cgroups.CgroupPlan(**json.loads(stored_plan.read_text())))


class RunningNode:
    def __init__(self, node: Node) -> None:
        self.node = node
        # The first process joins the cgroups and only then makes its cgroup namespace, which takes them as its root.
        script = 'while [ "$1" != -- ]; do echo 0 > "$1/cgroup.procs" || exit; shift; done; exec unshare --cgroup "$@"'
        in_namespaces = [*ISOLATED, "--net", "--uts", "--ipc"]
        in_cgroups = ["sh", "-c", script, "-", *_create_cgroups(node), "--"]
        run_init = [sys.executable, "-m", init.__name__, str(node.number)]
        self.process = subprocess.Popen([*in_namespaces, *in_cgroups, *run_init])
        node.pid_file.write_text(str(self.process.pid))

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def kill(self) -> None:
        """Kills all of the node's processes at once."""
        self.node.booted_file.unlink(missing_ok=True)
        self.process.kill()
        self.process.wait()

    def release(self) -> None:
        """Leaves a killed worker ready to boot again."""
        _remove_cgroups(self.node)
        for file in (self.node.join_file, self.node.power_file, self.node.pid_file):
            file.unlink(missing_ok=True)


def _follow_power_files(running: dict[Node, RunningNode]) -> None:
    for worker in layout.workers():
        has_power = worker.power_file.exists()
        if worker not in running:
            if has_power:
                running[worker] = RunningNode(worker)
        elif not has_power or running[worker].has_ended():
            running[worker].kill()
            running.pop(worker).release()


def _supervise(owner_pids: list[int]) -> None:
    """Runs the nodes until a signal to stop arrives, an owner ends, or the first node ends."""
    signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(signal_writer)
    stop_signals = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    for signal_number in (*stop_signals, signal.SIGCHLD, POWER_SIGNAL):
        signal.signal(signal_number, lambda *_: None)  # The wakeup pipe is written only for a signal with a handler.
    owner_fds = [os.pidfd_open(owner_pid) for owner_pid in owner_pids]

    running = {FIRST_NODE: RunningNode(FIRST_NODE)}
    try:
        while not running[FIRST_NODE].has_ended():
            readable, _, _ = select.select([signal_reader, *owner_fds], [], [])
            if readable != [signal_reader] or stop_signals.intersection(os.read(signal_reader, 1024)):
                return
            _follow_power_files(running)
    finally:
        for running_node in running.values():
            running_node.kill()


if __name__ == "__main__":
    try:
        _supervise([int(argument) for argument in sys.argv[1:]])
    except SandboxError as error:
        sys.exit(str(error))
    finally:
        _clean_up()
