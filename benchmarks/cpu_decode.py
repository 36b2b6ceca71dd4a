"""One stream's decode rate and peak memory on the CPU, beside a peer that serves the same model. Linux only."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

SPECFLEET = str(Path(sys.executable).with_name("specfleet"))
MODEL, DRAFTER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE_GIB, MEMORY_GIB, RATIO = 0.5, 3.5, 1.5
SERVE = f"""serve {MODEL} --device cpu --weights fp8 --kv-cache fp8 --kv-cache-size {CACHE_GIB}Gi
    --drafter model:{DRAFTER} --drafter suffix --port 0 --grpc-port 0""".split()


def wait_until_ready(server: subprocess.Popen[str]) -> str:
    log = ""
    for line in server.stderr or ():
        print(line, end="", file=sys.stderr)
        log += line
        if "Ready in" in line:
            return "http://" + re.findall(r"HTTP on (\S+)", log)[0]
    sys.exit("The server did not start.")


def peak_gib(pid: int) -> float:
    """The peak resident sizes of a process and its children, added up, so pages that they share count twice."""
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 2**20
    children = [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return peak + sum(peak_gib(int(child)) for child in children)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the URL of llama.cpp's server, or any other")
    parser.add_argument("--prompts", required=True, help="Spec-Bench's question.jsonl, or any file that `bench` reads")
    parser.add_argument("--limit", default="26")
    args = parser.parse_args()
    with subprocess.Popen([SPECFLEET, *SERVE], stderr=subprocess.PIPE, text=True) as server:
        try:
            options = ["--peer", args.peer, "--prompts", args.prompts, "--limit", args.limit, "--min-ratio", str(RATIO)]
            command = [SPECFLEET, "bench", wait_until_ready(server), *options]
            bench = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            peak = peak_gib(server.pid)
        finally:
            server.terminate()
    print(f"Peak memory: {peak:.2f} GiB, cache included; the limit is {MEMORY_GIB} GiB plus {CACHE_GIB} of cache.")
    print(bench.stdout, end="")
    return bench.returncode or int(peak > MEMORY_GIB + CACHE_GIB)


if __name__ == "__main__":
    sys.exit(main())
