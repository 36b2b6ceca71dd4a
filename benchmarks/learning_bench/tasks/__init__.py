"""Endless traffic of several kinds, in which no prompt repeats.

A kind is what one product would send: one job, done on different material each time. Its prompts are composed from
independent choices of subject, facts, wording and length, so that two of them seldom have the same answer.
"""

import random
from collections.abc import Callable, Iterator

from learning_bench.tasks import code, sql, support, writing

KINDS: dict[str, Callable[[random.Random], str]] = {
    "support": support.prompt,
    "sql": sql.prompt,
    "code": code.prompt,
    "writing": writing.prompt,
}


def prompts(kind: str, seed: int = 0) -> Iterator[str]:
    rng = random.Random(f"{kind} {seed}")
    seen = set()
    while True:
        prompt = KINDS[kind](rng)
        if prompt not in seen:
            seen.add(prompt)
            yield prompt
