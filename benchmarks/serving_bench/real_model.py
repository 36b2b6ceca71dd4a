"""SmolLM2-1.7B in FP8 on the CPU: what a cached prefix saves, and how long a restart takes."""

import statistics
from contextlib import closing
from http.client import HTTPConnection

from serving_bench import servers
from serving_bench.first_token import over_http

TARGET_SPEEDUP, TARGET_RESTART_SECONDS = 10, 15
RUNS, PREFIX_TOKENS = 3, 1000
QUESTIONS = ("\n\nWhere does the river end?", "\n\nHow many people live in the town?")


def prefix() -> servers.Result:
    """Each run has a salt of its own, so its first request finds nothing in the cache."""
    speedups = []
    with servers.real() as server, closing(HTTPConnection(server.http)) as connection:
        text = server.ask("/detokenize", {"tokens": server.tokens(PREFIX_TOKENS)})["prompt"]
        print(f"First token after a prefix of {PREFIX_TOKENS:,} tokens and one of two questions, on {servers.LARGE}")
        for run in range(RUNS):
            requests = ({"prompt": text + question, "max_tokens": 1, "cache_salt": str(run)} for question in QUESTIONS)
            cold, warm = (over_http(connection, request) for request in requests)
            print(f"  {cold:.2f} s, then {warm:.3f} s")
            speedups.append(cold / warm)
    speedup = statistics.median(speedups)
    return speedup >= TARGET_SPEEDUP, f"a repeated prefix is answered {speedup:.1f}x sooner"


def restart() -> servers.Result:
    """The first start fills the caches: the download, the compiled kernels and the system's copy of the files."""
    seconds = []
    for _ in range(1 + RUNS):
        with servers.real() as server:
            seconds.append(server.start_seconds)
    print(f"From the command to ready, for {servers.LARGE}: {', '.join(f'{one:.1f} s' for one in seconds[1:])}")
    return max(seconds[1:]) <= TARGET_RESTART_SECONDS, f"a restart takes at most {max(seconds[1:]):.1f} s"
