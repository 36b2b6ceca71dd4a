"""Compares with other servers. Each sees a prompt once, they take turns in alternating order, and the best counts."""

from collections.abc import AsyncIterator, Sequence
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from cpu_bench import traffic
from cpu_bench.figures import SpeedRatio, compare_rates
from cpu_bench.server import CACHE_GIB, Burst, decode_rate, peak_memory_gib, send_burst
from cpu_bench.setup import BenchSetup
from specfleet_checks.client import Client
from specfleet_checks.workload import Prompt

MAX_MEMORY_GIB = 3.5  # not counting the KV cache


async def one_stream(setup: BenchSetup) -> AsyncIterator[SpeedRatio]:
    urls = [setup.server.url, *setup.q8_peer_urls, *setup.f16_peer_urls]
    prompts = setup.prompts[: setup.num_prompts]
    our_run, *peer_runs = await _run_in_turn(urls, [[prompt] for prompt in prompts], max_tokens=128)

    our_rate = decode_rate(our_run)
    peer_rates = [decode_rate(run) for run in peer_runs]
    num_q8_peers = len(setup.q8_peer_urls)
    best = max(range(num_q8_peers), key=lambda index: peer_rates[index])
    rates_by_category = {}
    for category in traffic.categories_of(prompts):
        indices = [index for index, prompt in enumerate(prompts) if prompt.category == category]
        rates_by_category[category] = [decode_rate([run[i] for i in indices]) for run in (our_run, peer_runs[best])]

    plot_data = {"categories": rates_by_category, "peers": peer_rates}
    yield compare_rates("One stream, against Q8_0", our_rate, peer_rates[best], target=2.0, **plot_data)
    if setup.f16_peer_urls:
        yield compare_rates("One stream, against F16", our_rate, max(peer_rates[num_q8_peers:]), target=2.8)

    peak_gib = peak_memory_gib(setup.server.pid)
    allowed_gib = MAX_MEMORY_GIB + CACHE_GIB
    detail = f"{peak_gib:.2f} GiB at most, {CACHE_GIB} of it allowed for cache"
    yield SpeedRatio("Memory", allowed_gib / peak_gib, target=1.0, met=peak_gib <= allowed_gib, detail=detail)


async def rewriting(setup: BenchSetup) -> AsyncIterator[SpeedRatio]:
    urls = [setup.server.url, *setup.q8_peer_urls]
    runs = await _run_in_turn(urls, [[prompt] for prompt in traffic.REWRITES], max_tokens=128)
    our_rate, *peer_rates = map(decode_rate, runs)
    yield compare_rates("Rewriting", our_rate, max(peer_rates), target=2.0, peers=peer_rates)


async def streams(setup: BenchSetup) -> AsyncIterator[SpeedRatio]:
    """A server that starts streams one after another decodes each faster, so the rate with prefill is judged too."""
    urls = [setup.server.url, *setup.q8_peer_urls]
    prompts = traffic.short_prompts(setup.prompts)
    for num_streams in (4, 16):
        runs = await _run_in_turn(urls, [list(islice(prompts, num_streams))], max_tokens=96, ignore_eos=True)
        ours, *peers = (run[0] for run in runs)
        peer = max(peers, key=lambda burst: burst.throughput)

        our_rate = num_streams / ours.time_per_token
        peer_rate = num_streams / peer.time_per_token
        point = {"streams": num_streams, "throughput": peer.throughput, "time_per_token": peer.time_per_token}
        yield compare_rates(f"{num_streams} streams, decoding", our_rate, peer_rate, target=1.5, peer=point)
        yield compare_rates(f"{num_streams} streams, with prefill", ours.throughput, peer.throughput, target=1.5)


async def prefill(setup: BenchSetup) -> AsyncIterator[SpeedRatio]:
    tokenizer = Tokenizer.from_pretrained(setup.model)
    all_text = "\n\n".join(str(prompt.content) for prompt in reversed(setup.prompts))
    tokens = iter(tokenizer.encode(all_text).ids)
    for num_tokens in (512, 2048):
        text = tokenizer.decode(list(islice(tokens, num_tokens)))
        rates = []
        for url in (setup.server.url, *setup.q8_peer_urls):
            async with Client(url) as client:
                completion = await client.generate(text, max_tokens=1, temperature=0, ignore_eos=True)
            rates.append(completion.prompt_tokens / completion.first_token_seconds)
        yield compare_rates(f"Prefill of {num_tokens} tokens", rates[0], max(rates[1:]), target=1.2)


async def _run_in_turn(urls: list[str], rounds: Sequence[list[Prompt]], **options: Any) -> list[list[Burst]]:
    """Returns each server's bursts, one for each round."""
    runs: list[list[Burst]] = [[] for _ in urls]
    order = list(enumerate(urls))
    for prompts in rounds:
        for index, url in order:
            runs[index].append(await send_burst(url, prompts, **options))
        order.reverse()
    return runs
