"""What speculation is worth, for status. The pods measure it, as their `runner/speedup.py` explains.

Every change is a write to the API server. So the figures are brought up to date only every few minutes, or sooner if
the speed-up has clearly moved.
"""

from collections.abc import Iterable
from typing import NamedTuple

from specfleet_operator.decide.reconcile_state import ReconcileState
from specfleet_operator.series import StatsSeries

WINDOW_SECONDS = 300
MIN_DECODE_SECONDS = 5.0  # Less decoding than this in a window says too little.
MIN_UPDATE_SECONDS = 30
MAX_UPDATE_SECONDS = 600
TOLERANCE = 0.03  # As a share of the speed-up.
SECONDS_PER_HOUR = 3600


class _Decoding(NamedTuple):
    seconds: float
    plain_seconds: float


def update_speedup(state: ReconcileState) -> None:
    status = state.status
    measured_at = status.speedup_measured_at or 0.0
    age = state.now - measured_at
    if age < MIN_UPDATE_SECONDS:
        return

    recent = _decoding_since(state.snapshot.series_of(status.stable_revision), state.now - WINDOW_SECONDS)
    if recent.seconds < MIN_DECODE_SECONDS:
        return
    speedup = recent.plain_seconds / recent.seconds
    if status.speedup and abs(speedup / status.speedup - 1) < TOLERANCE and age < MAX_UPDATE_SECONDS:
        return

    hours_saved = (status.device_hours_saved or 0.0) + _device_seconds_saved(state, measured_at) / SECONDS_PER_HOUR
    status.speedup = round(speedup, 2)
    status.device_hours_saved = round(hours_saved, 4)
    status.speedup_measured_at = state.now


def _device_seconds_saved(state: ReconcileState, since: float) -> float:
    """Counts the pods of every revision. The last minutes of a pod that has gone are lost."""
    devices_per_pod = max(state.snapshot.spec.gpus, 1)
    saved = 0.0
    for replica in state.snapshot.replicas:
        decoding = _decoding_since([replica.series], since)
        saved += (decoding.plain_seconds - decoding.seconds) * devices_per_pod * replica.num_stages
    return saved


def _decoding_since(all_series: Iterable[StatsSeries], since: float) -> _Decoding:
    """Old intervals are merged, so one that began earlier counts with the share of it that came later."""
    seconds = 0.0
    plain_seconds = 0.0
    for series in all_series:
        for interval in series.intervals:
            if interval.end > since:
                share = 1.0 if interval.start >= since else (interval.end - since) / (interval.end - interval.start)
                seconds += share * interval.decode_seconds
                plain_seconds += share * interval.plain_seconds
    return _Decoding(seconds, plain_seconds)
