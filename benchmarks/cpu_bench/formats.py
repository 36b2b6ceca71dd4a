"""Compares INT8 with FP8. Both servers are up at once, and take turns on the same requests."""

import argparse
import asyncio
import secrets
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer

from cpu_bench import traffic
from cpu_bench.figures import SpeedRatio, compare_rates
from cpu_bench.server import DRAFTERS, MODEL, Burst, CpuServer, decode_rate, serving
from specfleet_api.settings import DEFAULT_K
from specfleet_checks import workload
from specfleet_checks.bench.load_generator import WARM_UP_PROMPT
from specfleet_checks.client import Client
from specfleet_checks.workload import Prompt

NUM_STREAMS = 16
MIN_RATIO = 1.0
MIN_RATIO_AT_K0 = 0.95  # Both formats read about a byte for each weight, and that is all that limits one token.


async def one_stream(servers: Sequence[CpuServer], prompts: list[Prompt], k: int, max_tokens: int) -> list[float]:
    bursts: dict[CpuServer, list[Burst]] = {server: [] for server in servers}
    order = list(servers)
    for server in servers:
        await server.set_k(k)
    for prompt in prompts:
        for server in order:
            bursts[server].append(await server.send_uncached([prompt], max_tokens=max_tokens))
        order.reverse()
    return [decode_rate(bursts[server]) for server in servers]


async def many_streams(servers: Sequence[CpuServer], prompts: list[Prompt]) -> list[float]:
    burst = list(islice(traffic.short_prompts(prompts), NUM_STREAMS))
    return [(await server.send_uncached(burst, max_tokens=64)).throughput for server in servers]


async def prefill(servers: Sequence[CpuServer], text: str) -> list[float]:
    rates = []
    for server in servers:
        async with Client(server.url) as client:
            completion = await client.generate(text, max_tokens=1, ignore_eos=True, cache_salt=secrets.token_hex(8))
        rates.append(completion.prompt_tokens / completion.first_token_seconds)
    return rates


async def run(args: argparse.Namespace) -> int:
    prompts = workload.spread(workload.read(args.prompts) if args.prompts else workload.built_in(), None)
    tokenizer = Tokenizer.from_pretrained(args.model)
    long_text = tokenizer.encode(Path(__file__).parents[1].joinpath("accuracy.txt").read_text()).ids
    rows: list[SpeedRatio] = []

    def report(what: str, rates: list[float], target: float = MIN_RATIO) -> None:
        int8_rate, fp8_rate = rates
        rows.append(compare_rates(f"{what}, INT8 against FP8", int8_rate, fp8_rate, target))
        print(rows[-1], flush=True)

    with (
        serving(args.model, DRAFTERS, "int8", args.avx2) as int8_server,
        serving(args.model, DRAFTERS, "fp8", args.avx2) as fp8_server,
    ):
        servers = (int8_server, fp8_server)
        for server in servers:
            await server.send_uncached([WARM_UP_PROMPT], max_tokens=8)
        report("One stream at K = 0", await one_stream(servers, prompts[:2], 0, max_tokens=48), MIN_RATIO_AT_K0)
        report("One stream with speculation", await one_stream(servers, prompts[:6], DEFAULT_K, max_tokens=64))
        report(f"{NUM_STREAMS} streams, with prefill", await many_streams(servers, prompts))
        for num_tokens in args.prefill:
            report(f"Prefill of {num_tokens} tokens", await prefill(servers, tokenizer.decode(long_text[:num_tokens])))
    return 0 if all(row.met for row in rows) else 1


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("cpu_bench.formats", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's question.jsonl, or any file that `bench` reads")
    parser.add_argument("--prefill", type=int, nargs="*", default=[512, 2048], help="the lengths of prompts to time")
    parser.add_argument("--avx2", action="store_true", help="use no instructions beyond AVX2")
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(asyncio.run(run(parse_args())))
