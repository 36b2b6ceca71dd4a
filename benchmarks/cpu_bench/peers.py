"""Beside other servers. Each sees a prompt once; they take turns, in alternating order, and the best peer counts."""

from collections.abc import AsyncIterator, Sequence
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from cpu_bench import traffic
from cpu_bench.figures import Row, beside
from cpu_bench.server import CACHE_GIB, Burst, burst
from cpu_bench.setting import Setting
from specfleet_checks.client import Client
from specfleet_checks.workload import Prompt

MEMORY_GIB = 3.5  # beside the cache


async def one_stream(setting: Setting) -> AsyncIterator[Row]:
    urls, prompts = [*setting.peers, *setting.f16_peers], setting.prompts[: setting.limit]
    runs = await _in_turn([setting.server.url, *urls], [[prompt] for prompt in prompts], max_tokens=128)
    ours, *theirs = (1 / _joined(bursts).time_per_token for bursts in runs)
    best = max(range(len(setting.peers)), key=theirs.__getitem__)
    categories = {
        name: [
            1 / _joined([b for b, p in zip(run, prompts, strict=True) if p.category == name]).time_per_token
            for run in (runs[0], runs[1 + best])
        ]
        for name in dict.fromkeys(prompt.category for prompt in prompts)
    }
    yield beside("One stream, against Q8_0", ours, theirs[best], 2.0, categories=categories, peers=theirs)
    if setting.f16_peers:
        yield beside("One stream, against F16", ours, max(theirs[len(setting.peers) :]), 2.8)
    peak, allowed = setting.server.peak_gib(), MEMORY_GIB + CACHE_GIB
    yield Row(
        "Memory", allowed / peak, 1.0, peak <= allowed, f"{peak:.2f} GiB at most, {CACHE_GIB} of it allowed for cache"
    )


async def rewriting(setting: Setting) -> AsyncIterator[Row]:
    runs = await _in_turn([setting.server.url, *setting.peers], [[p] for p in traffic.REWRITES], max_tokens=128)
    ours, *theirs = (1 / _joined(bursts).time_per_token for bursts in runs)
    yield beside("Rewriting", ours, max(theirs), 2.0, peers=theirs)


async def streams(setting: Setting) -> AsyncIterator[Row]:
    """Streams that start one after another decode faster each, so the rate with prefill has to hold as well."""
    prompts = traffic.short(setting.prompts)
    for count in (4, 16):
        runs = await _in_turn(
            [setting.server.url, *setting.peers], [list(islice(prompts, count))], max_tokens=96, ignore_eos=True
        )
        (ours,), *theirs = runs
        peer = max((run[0] for run in theirs), key=lambda run: run.throughput)
        point = {"streams": count, "throughput": peer.throughput, "time_per_token": peer.time_per_token}
        yield beside(
            f"{count} streams, decoding", count / ours.time_per_token, count / peer.time_per_token, 1.5, peer=point
        )
        yield beside(f"{count} streams, with prefill", ours.throughput, peer.throughput, 1.5)


async def prefill(setting: Setting) -> AsyncIterator[Row]:
    tokenizer = Tokenizer.from_pretrained(setting.model)
    tokens = iter(tokenizer.encode("\n\n".join(str(prompt.content) for prompt in reversed(setting.prompts))).ids)
    for length in (512, 2048):
        text, rates = tokenizer.decode(list(islice(tokens, length))), []
        for url in (setting.server.url, *setting.peers):
            async with Client(url) as client:
                answer = await client.generate(text, max_tokens=1, temperature=0, ignore_eos=True)
            rates.append(answer.prompt_tokens / answer.first_token_seconds)
        yield beside(f"Prefill of {length} tokens", rates[0], max(rates[1:]), 1.2)


async def _in_turn(urls: list[str], groups: Sequence[list[Prompt]], **options: Any) -> list[list[Burst]]:
    runs: list[list[Burst]] = [[] for _ in urls]
    for turn, prompts in enumerate(groups):
        for index in range(len(urls))[:: -1 if turn % 2 else 1]:
            runs[index].append(await burst(urls[index], prompts, **options))
    return runs


def _joined(bursts: list[Burst]) -> Burst:
    return Burst([answer for one in bursts for answer in one.answers], sum(one.seconds for one in bursts))
