"""Decides when a busy engine may stop for a slice of learning, which delays the next token of every running request.

The 99th percentile of the time per token must not notice. So a slice runs only if the gap that it makes is no longer
than many gaps already are, such as those of steps that also prefill. Where there are no such gaps, slices are so rare
that they lie beyond that percentile.
"""

from collections import deque

MAX_TIME_SHARE = 0.05  # of the time of the steps
USUAL_GAP_QUANTILE = 0.95
NUM_RECENT_STEPS = 256
NUM_RECENT_SLICES = 8
MAX_STEPS_WITHOUT_SLICE = 400


class Pacer:
    def __init__(self) -> None:
        self._step_seconds: deque[float] = deque(maxlen=NUM_RECENT_STEPS)
        self._slice_seconds: deque[float] = deque(maxlen=NUM_RECENT_SLICES)
        self._num_steps_since_slice = 0
        self._seconds_since_slice = 0.0

    def record_step(self, seconds: float) -> None:
        self._step_seconds.append(seconds)
        self._num_steps_since_slice += 1
        self._seconds_since_slice += seconds

    def record_slice(self, seconds: float) -> None:
        self._slice_seconds.append(seconds)
        self._num_steps_since_slice = 0
        self._seconds_since_slice = 0.0

    def allows_slice(self, has_queue: bool, time_per_token: float) -> bool:
        """`has_queue` says that requests are waiting to start, and `time_per_token` is the SLO."""
        if self._num_steps_since_slice >= MAX_STEPS_WITHOUT_SLICE:
            return True
        if has_queue or not self._slice_seconds or self._slice_seconds[-1] > MAX_TIME_SHARE * self._seconds_since_slice:
            return False
        # The longest slice is left out, since a swap is rare and would otherwise hold up the many slices after it.
        slice_seconds = sorted(self._slice_seconds)[-2:][0]
        usual_gap = sorted(self._step_seconds)[int(USUAL_GAP_QUANTILE * (len(self._step_seconds) - 1))]
        return self._step_seconds[-1] + slice_seconds <= min(usual_gap, time_per_token)
