"""Beside the same server at K = 0. A round does the same work three times, in rotating order: twice at 0, once at 5."""

from collections.abc import AsyncIterator
from itertools import cycle, islice
from statistics import mean
from typing import Any

from cpu_bench import traffic
from cpu_bench.figures import Row, paired
from cpu_bench.server import Burst
from cpu_bench.setting import Setting
from specfleet_api.settings import DEFAULT_K
from specfleet_checks.workload import Prompt

TOKENS = 32
CEILINGS = (DEFAULT_K, 0, 0)


async def spread(setting: Setting) -> AsyncIterator[Row]:
    yield await _cell(setting, "Every category", [[prompt] for prompt in islice(cycle(setting.prompts), setting.limit)])


async def categories(setting: Setting) -> AsyncIterator[Row]:
    for name in dict.fromkeys(prompt.category for prompt in setting.prompts):
        prompts = cycle(prompt for prompt in reversed(setting.prompts) if prompt.category == name)
        yield await _cell(setting, f"Category {name}", [[next(prompts)] for _ in range(setting.rounds)])


async def temperatures(setting: Setting) -> AsyncIterator[Row]:
    prompts = traffic.short(setting.prompts)
    for temperature in (0.7, 1.0, 2.0):
        rounds = [[next(prompts)] for _ in range(setting.rounds)]
        yield await _cell(setting, f"Temperature {temperature}", rounds, temperature=temperature)


async def loads(setting: Setting) -> AsyncIterator[Row]:
    prompts = traffic.short(setting.prompts)
    for count in (1, 2, 4, 8, 16, 32):
        runs = await _runs(setting, [list(islice(prompts, count)) for _ in range(setting.rounds)])
        points: dict[str, Any] = {
            "streams": count,
            "throughput": [mean(one.throughput for one in run) for run in runs[:2]],
        }
        points["time_per_token"] = [mean(one.time_per_token for one in run) for run in runs[:2]]
        yield paired(f"Load {count}, decoding", *([one.time_per_token for one in run] for run in runs), **points)
        yield paired(f"Load {count}, with prefill", *([one.seconds for one in run] for run in runs))


async def _cell(setting: Setting, what: str, rounds: list[list[Prompt]], **options: Any) -> Row:
    return paired(what, *([one.time_per_token for one in run] for run in await _runs(setting, rounds, **options)))


async def _runs(setting: Setting, rounds: list[list[Prompt]], **options: Any) -> list[list[Burst]]:
    runs: list[list[Burst]] = [[] for _ in CEILINGS]
    for turn, prompts in enumerate(rounds):
        for side in ((turn + offset) % len(CEILINGS) for offset in range(len(CEILINGS))):
            await setting.server.set_k(CEILINGS[side])
            runs[side].append(await setting.server.unseen(prompts, max_tokens=TOKENS, **options))
        if len({tuple(answer.text for answer in run[-1].answers) for run in runs}) > 1:
            raise SystemExit("An answer changed with K.")
    return runs
