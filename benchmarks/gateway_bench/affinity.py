"""Prefix hits on multi-turn chat over four real servers, as their own caches count them.

The model is tiny and random, and has a token for each byte: hits depend on the text and the pages, not on the weights.
"""

import asyncio
import itertools
import random
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path

import aiohttp

import launcher
from gateway_bench.gateway import gateway
from serving_bench import servers
from specfleet_checks.client import Client

TARGET = 2
PODS, CHATS, AT_ONCE = 4, 80, 16
TURNS, LONG_TURNS = range(2, 7), range(12, 13)
SYSTEM = {"role": "system", "content": "You are a helpful assistant. Answer briefly, and say so when you do not know."}
WORDS = servers.SENTENCE.split()

Chat = list[dict[str, str]]


def _chats(turns: range, count: int) -> list[Chat]:
    """The assistant's turns are written beforehand too, so that every policy sends the same prompts."""
    rng = random.Random(0)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(words // 2, 2 * words)))}

    def turn() -> Chat:
        return [message("user", 20), message("assistant", 40)]

    return [[SYSTEM, *(one for _ in range(rng.choice(turns)) for one in turn())] for _ in range(count)]


async def _talk(chats: Sequence[Chat], urls: Sequence[str], choose: Callable[[int], int], salt: str) -> None:
    """`choose` gives the index of a URL for a chat's next turn."""
    waiting, rng = enumerate(chats), random.Random(0)
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Client(url)) for url in urls]

        async def user() -> None:
            for number, chat in waiting:
                for end in range(2, len(chat), 2):
                    await clients[choose(number)].generate(chat[:end], max_tokens=16, ignore_eos=True, cache_salt=salt)
                    await asyncio.sleep(rng.uniform(0, 0.2))  # or chats would march in step with round robin

        await asyncio.gather(*(user() for _ in range(AT_ONCE)))


async def _counts(pods: Sequence[launcher.Launched]) -> list[tuple[int, int]]:
    """Each pod's prompt tokens, and those that it found in its cache."""
    async with aiohttp.ClientSession() as session:
        engines = [(await (await session.get(f"{pod.admin}/stats")).json())["engine"] for pod in pods]
    return [(engine["prefix_queries"], engine["prefix_hits"]) for engine in engines]


async def _compare(pods: Sequence[launcher.Launched], front: str, turns: range, count: int) -> float:
    chats, direct, requests = _chats(turns, count), [pod.url for pod in pods], itertools.count()
    policies: dict[str, tuple[Sequence[str], Callable[[int], int]]] = {
        "round robin": (direct, lambda _: next(requests) % PODS),
        "the gateway": ([front], lambda _: 0),
        "each chat tied to a pod": (direct, lambda chat: chat % PODS),
    }
    print(f"{count} chats of {' to '.join(map(str, sorted({turns[0], turns[-1]})))} turns, {AT_ONCE} at a time")
    hits = {}
    for policy, (urls, choose) in policies.items():
        before = await _counts(pods)
        await _talk(chats, urls, choose, salt=f"{policy} {turns}")
        gains = [(now[0] - then[0], now[1] - then[1]) for now, then in zip(await _counts(pods), before, strict=True)]
        tokens, hits[policy] = (sum(column) for column in zip(*gains, strict=True))
        busiest = max(read for read, _ in gains) / tokens
        print(f"  {policy}: {hits[policy] / tokens:.1%} of {tokens:,} tokens hit; the busiest pod had {busiest:.0%}")
    ratio = hits["the gateway"] / hits["round robin"]
    print(f"  The gateway has {ratio:.2f}x the hits of round robin")
    return ratio


def measure() -> servers.Result:
    import tiny_model  # which imports torch

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = tiny_model.write(Path(folder), max_position_embeddings=8192)
        flags = "--device=cpu", "--kv-cache-size=64Mi", "--drain-timeout=0"
        serve = partial(launcher.serve, model, *flags, environment={"OMP_NUM_THREADS": "1"})
        pods = [stack.enter_context(serve()).ready() for _ in range(PODS)]
        backends = [f"--backend={pod.url},admin-port={pod.admin.rpartition(':')[2]}" for pod in pods]
        front = stack.enter_context(gateway(*backends, "--redact=secrets")).url
        ratio = asyncio.run(_compare(pods, front, TURNS, CHATS))
        asyncio.run(_compare(pods, front, LONG_TURNS, AT_ONCE))  # no target: round robin catches up as chats grow
    return ratio >= TARGET, f"multi-turn chat has {ratio:.2f}x the prefix hits of round robin"
