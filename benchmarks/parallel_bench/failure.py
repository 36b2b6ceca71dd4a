"""From a signal to a rank until its request has an error, and until no process of the group is left."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from parallel_bench import groups
from serving import fetch

TARGET_SECONDS = 10
SENDING_SECONDS = 0.3
CASES = ((2, 1, 1, signal.SIGKILL), (2, 1, 1, signal.SIGSTOP), (1, 2, 0, signal.SIGSTOP))  # ranks, stages, victim


def measure(model: str, _: str) -> groups.Result:
    ends = []
    with groups.tiny(model) as tiny:
        for ranks, stages, victim, number in CASES:
            with groups.start(tiny, ranks, stages) as server:
                processes, url = groups.processes(server), f"{server.url}/v1/completions"
                processes[victim].suspend()  # or the request might be answered, or find the port closed
                start = time.monotonic()
                with ThreadPoolExecutor() as pool:
                    answer = pool.submit(fetch, url, {"prompt": "a"})
                    time.sleep(SENDING_SECONDS)
                    if number == signal.SIGKILL:
                        start = time.monotonic()
                        processes[victim].kill()
                (status, text), told = answer.result(), time.monotonic() - start
                server.process.wait()
                ends.append(time.monotonic() - start)
                if status != 500 or psutil.wait_procs(processes, 0)[1]:
                    raise SystemExit(f"The answer was {status} {text}, or a rank was left.")
            case = f"{number.name} to rank {victim} of tensor {ranks}, pipeline {stages}"
            print(f"{case}: an error after {told:.2f} s, and all gone after {ends[-1]:.2f} s")
    return max(ends) <= TARGET_SECONDS, f"a failed group is gone in {max(ends):.1f} s"
