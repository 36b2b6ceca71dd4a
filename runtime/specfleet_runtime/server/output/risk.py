"""The hallucination-risk score: how unsure the model was of its own answer."""

import math
from collections.abc import Iterable


class Risk:
    """One less the geometric mean of the probabilities that the model gave to the answer's tokens."""

    def __init__(self) -> None:
        self._count = 0
        self._total = 0.0

    def add(self, logprobs: Iterable[float]) -> None:
        for logprob in logprobs:  # one at a time, so that the sum's bits do not depend on how K grouped them
            self._count += 1
            self._total += logprob

    @property
    def score(self) -> float | None:
        """From 0 to 1. An answer with no tokens has none, and a model that gives NaN has the worst."""
        if not self._count:
            return None
        return 1.0 if math.isnan(self._total) else 1 - math.exp(min(self._total / self._count, 0))
