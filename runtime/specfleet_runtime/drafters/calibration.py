"""Learns from outcomes what a drafter's own signs of confidence are worth."""

from collections.abc import Hashable

PRIOR_WEIGHT = 8.0  # outcomes that a drafter's first guess counts as
MEMORY = 0.995  # about the last 200 outcomes under a cue matter
ANY = None  # the cue under which every outcome is recorded too


class Calibration:
    def __init__(self) -> None:
        self._outcomes: dict[Hashable, tuple[float, float]] = {}

    def chance(self, cue: Hashable, prior: float) -> float:
        hits, tries = self._outcomes.get(cue, (0.0, 0.0))
        return (hits + prior * PRIOR_WEIGHT) / (tries + PRIOR_WEIGHT)

    def record(self, cue: Hashable, hit: bool) -> None:
        for key in (cue, ANY):
            hits, tries = self._outcomes.get(key, (0.0, 0.0))
            self._outcomes[key] = hits * MEMORY + hit, tries * MEMORY + 1
