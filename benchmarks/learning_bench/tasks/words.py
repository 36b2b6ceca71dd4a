"""What the kinds of task share."""

import random

from faker import Faker

_faker = Faker("en_US")


def options(text: str) -> list[str]:
    """Splits a list whose entries are separated by semicolons."""
    return [" ".join(entry.split()) for entry in text.split(";")]


def fake(rng: random.Random) -> Faker:
    """A source of names, places and jobs that follows `rng`."""
    _faker.seed_instance(rng.getrandbits(64))
    return _faker


def with_article(noun: str) -> str:
    return f"an {noun}" if noun[0].lower() in "aeiou" else f"a {noun}"
