"""Runs the sections that are named, or all that it can. Results replace those of the same section in the file."""

import argparse
import asyncio
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from cpu_bench import against_k0, against_peers, against_pinned_k, plots
from cpu_bench.figures import SpeedRatio
from cpu_bench.server import DRAFTERS, MODEL, send_burst, serving
from cpu_bench.setup import BenchSetup
from specfleet_api.settings import Weights
from specfleet_checks import workload
from specfleet_checks.bench.load_generator import WARM_UP_PROMPT

RESULTS = Path("benchmarks/results")
PEER_SECTIONS = {
    "one-stream": against_peers.one_stream,
    "rewriting": against_peers.rewriting,
    "streams": against_peers.streams,
    "prefill": against_peers.prefill,
}
SECTIONS = PEER_SECTIONS | {
    "spread": against_k0.spread,
    "categories": against_k0.categories,
    "temperatures": against_k0.temperatures,
    "loads": against_k0.loads,
    "fleet": against_pinned_k.fleet,
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("cpu_bench", description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--peer", action="append", default=[], help="a Q8_0 server's URL; repeats")
    parser.add_argument("--f16-peer", action="append", default=[])
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's question.jsonl, or any file that `bench` reads")
    parser.add_argument("--limit", type=int, default=13, help="prompts for one-stream and for spread")
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 100), metavar="N")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--drafter", action="append")
    parser.add_argument("--weights", default="fp8", choices=get_args(Weights))
    parser.add_argument("--avx2", action="store_true", help="our server uses no instructions beyond AVX2")
    parser.add_argument("--results", type=Path, help="a folder; by default one for each format, in benchmarks/results")
    args = parser.parse_args()

    if args.results is None:
        variant = f"{args.weights}-avx2" if args.avx2 else args.weights
        args.results = RESULTS if variant == "fp8" else RESULTS / variant

    for name in args.sections:
        if name not in SECTIONS:
            parser.error(f"there is no section {name}")
        if name in PEER_SECTIONS and not args.peer:
            parser.error(f"{name} needs --peer")
    runnable = [name for name in SECTIONS if args.peer or name not in PEER_SECTIONS]
    args.sections = [name for name in runnable if name in args.sections or not args.sections]
    return args


async def run(args: argparse.Namespace) -> int:
    prompts = workload.spread(workload.read(args.prompts) if args.prompts else workload.built_in(), None)
    args.results.mkdir(parents=True, exist_ok=True)
    results_file = args.results / "cpu.json"
    saved = json.loads(results_file.read_text()) if results_file.exists() else {}

    with serving(args.model, args.drafter or DRAFTERS, args.weights, args.avx2) as server:
        for url in (server.url, *args.peer, *args.f16_peer):
            await send_burst(url, [WARM_UP_PROMPT], max_tokens=8)
        setup = BenchSetup(
            server=server,
            model=args.model,
            q8_peer_urls=args.peer,
            f16_peer_urls=args.f16_peer,
            prompts=prompts,
            num_prompts=args.limit,
            num_rounds=args.rounds,
        )
        for name in args.sections:
            saved[name] = []
            async for row in SECTIONS[name](setup):
                print(row, flush=True)
                saved[name].append(asdict(row))
            results_file.write_text(json.dumps(saved, indent=1) + "\n")

    rows_by_section = {name: [SpeedRatio(**row) for row in rows] for name, rows in saved.items()}
    plots.draw(rows_by_section, args.results)
    new_rows = [row for name in args.sections for row in rows_by_section[name]]
    worst = min(new_rows, key=lambda row: (row.met, row.ratio / row.target))
    print(f"Closest to its target, or furthest under it:\n{worst}")
    return 0 if worst.met else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(run(parse_args())))
