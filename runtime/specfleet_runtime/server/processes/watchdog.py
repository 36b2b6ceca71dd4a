"""Tells an engine that has stopped running from one that is in a long step.

A long step uses processor time, even on a GPU, for which the host spins. An engine is *stalled* when its process is
stopped, or has work and uses no processor time. That shows within a moment, and may be a false alarm, so it only lets a
gateway try its requests elsewhere too. It is *frozen* once it has stalled for long, or has spun for far longer.
"""

from enum import Enum

import psutil

CHECK_SECONDS = 0.1
# Checks are counted and no clock is read, so that a pause of the whole machine does not blame the engine.
STALLED_CHECKS = 4
FROZEN_CHECKS = 150
HUNG_CHECKS = 3000  # No step takes five minutes.

_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class EngineHealth(Enum):
    RUNNING = "running"
    STALLED = "stalled"
    FROZEN = "frozen"


class EngineWatchdog:
    def __init__(self, pid: int, waits_for_ranks: bool) -> None:
        """The driver of a sharded model may sleep while other ranks work. Their heartbeats cover that."""
        self._process = psutil.Process(pid)
        self._waits_for_ranks = waits_for_ranks
        self._cpu_seconds = 0.0
        self._has_reported = False  # since the last check
        self._num_silent_checks = 0  # In these the engine had work, and finished no step.
        self._num_still_checks = 0  # In these it did not run.

    def record_report(self) -> None:
        self._has_reported = True

    def check(self, has_work: bool) -> EngineHealth:
        """Must be called once in each `CHECK_SECONDS`."""
        if self._has_reported:
            self._has_reported = False
            self._num_silent_checks = 0
            self._num_still_checks = 0
            return EngineHealth.RUNNING

        self._num_silent_checks += has_work
        self._num_still_checks = self._num_still_checks + 1 if self._is_still(has_work) else 0
        # Finding children reads all of /proc, so it is done only before a verdict.
        if self._num_still_checks in (STALLED_CHECKS, FROZEN_CHECKS) and self._waits_for_running_child():
            self._num_still_checks = 0
        if self._num_still_checks >= FROZEN_CHECKS or self._num_silent_checks >= HUNG_CHECKS:
            return EngineHealth.FROZEN
        return EngineHealth.STALLED if self._num_still_checks >= STALLED_CHECKS else EngineHealth.RUNNING

    def _is_still(self, has_work: bool) -> bool:
        try:
            status = self._process.status()
            times = self._process.cpu_times()
        except psutil.NoSuchProcess:
            return False  # Its exit is reported elsewhere.
        has_run = times.user + times.system > self._cpu_seconds
        self._cpu_seconds = times.user + times.system

        if status in _STOPPED:
            return True
        # On a crowded machine, a process that is ready to run may have had no turn.
        is_blocked = not has_run and status != psutil.STATUS_RUNNING
        return has_work and is_blocked and not self._waits_for_ranks

    def _waits_for_running_child(self) -> bool:
        """Triton compiles a kernel in other programs, and the engine sleeps meanwhile."""
        try:
            if self._process.status() in _STOPPED:
                return False
            return any(child.status() == psutil.STATUS_RUNNING for child in self._process.children(recursive=True))
        except psutil.NoSuchProcess:
            return True  # It ran until a moment ago.
