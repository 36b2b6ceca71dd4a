"""The watchdog looks at real processes. It counts its checks, so no test waits for its limits."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from serving import until
from specfleet_runtime.server.processes.watchdog import (
    FROZEN_CHECKS,
    HUNG_CHECKS,
    STALLED_CHECKS,
    EngineHealth,
    EngineWatchdog,
)

RUNNING, STALLED, FROZEN = EngineHealth
BLOCKED = "input()"
SPINNING = "while True: pass"


@contextmanager
def engine(code, status):
    command = [sys.executable, "-Sc", f"print(flush=True)\n{code}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            if status == psutil.STATUS_STOPPED:
                process.send_signal(signal.SIGSTOP)
            until(lambda: psutil.Process(process.pid).status() == status)
            yield process.pid
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("code", "status", "has_work", "waits_for_ranks", "expected"),
    [
        (SPINNING, psutil.STATUS_STOPPED, False, True, [STALLED, FROZEN, FROZEN]),
        (BLOCKED, psutil.STATUS_SLEEPING, True, False, [STALLED, FROZEN, FROZEN]),
        (BLOCKED, psutil.STATUS_SLEEPING, False, False, [RUNNING, RUNNING, RUNNING]),
        (BLOCKED, psutil.STATUS_SLEEPING, True, True, [RUNNING, RUNNING, FROZEN]),
        (SPINNING, psutil.STATUS_RUNNING, True, False, [RUNNING, RUNNING, FROZEN]),
    ],
    ids=["stopped", "deadlocked", "idle", "waiting for ranks", "in a long step"],
)
def test_an_engine_that_does_not_run_is_told_from_a_slow_one(code, status, has_work, waits_for_ranks, expected):
    with engine(code, status) as pid:
        watchdog = EngineWatchdog(pid, waits_for_ranks)
        verdicts = [watchdog.check(has_work) for _ in range(HUNG_CHECKS + 1)]
        assert verdicts[0] == RUNNING
        assert [verdicts[index] for index in (STALLED_CHECKS, FROZEN_CHECKS, HUNG_CHECKS)] == expected

        watchdog.record_report()
        assert watchdog.check(has_work) == RUNNING


def test_an_engine_that_waits_for_a_compiler_is_not_stalled():
    compiler = [sys.executable, "-Sc", "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"]
    with engine(f"import subprocess; subprocess.run({compiler!r})", psutil.STATUS_SLEEPING) as pid:
        process = psutil.Process(pid)
        until(lambda: any(child.cpu_times().user > 0.1 for child in process.children()))
        watchdog = EngineWatchdog(pid, waits_for_ranks=False)
        assert {watchdog.check(has_work=True) for _ in range(2 * STALLED_CHECKS)} == {RUNNING}
