"""The input and the output of canary analysis."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto

from specfleet_api.status import Cause, RolloutProgress
from specfleet_operator.decide.progress import is_at_mirror_step
from specfleet_operator.series import StatsInterval, total_since
from specfleet_operator.snapshot import Snapshot

SMALLER_CACHE_RATIO = 0.9  # A KV cache below this share of stable's counts as smaller.
MIN_PAIRS = 10  # A step of 0 with fewer answers than this says too little about the revision.


class AnalysisVerdict(IntEnum):
    """The most severe comes first."""

    UNREADABLE = auto()  # No ready pod of the revision can be scraped.
    BREACH = auto()  # The revision is responsible for a breach.
    DRAFTS_TOO_COSTLY = auto()  # There is a marginal breach, which a lower K should end.
    EXTERNAL_BREACH = auto()  # There is a breach, but load or a missing draft pool explains it.
    SUSPECT = auto()  # There are signs of a breach, but not yet enough evidence.
    CLEAR = auto()


@dataclass(frozen=True)
class AnalysisResult:
    verdict: AnalysisVerdict
    cause: Cause | None = None  # None only for SUSPECT and CLEAR.
    onset: float | None = None  # When the evidence of a breach began.
    lower_k: int = 0  # For DRAFTS_TOO_COSTLY, the K to try.
    is_node_independent: bool = False  # No node could have caused the breach, so a retry on another is pointless.
    failed_node: str | None = None  # The one node on which the revision's pods crash or hang, and so serve nothing.


CLEAR = AnalysisResult(AnalysisVerdict.CLEAR)
SUSPECT = AnalysisResult(AnalysisVerdict.SUSPECT)


def most_severe(results: Iterable[AnalysisResult | None]) -> AnalysisResult:
    """Of equally severe results, the first wins."""
    return min((result for result in results if result), key=lambda result: result.verdict, default=CLEAR)


@dataclass(frozen=True)
class AnalysisContext:
    """Two revisions to compare. In the watch window, `canary` has been promoted and `stable` is the one before it."""

    snapshot: Snapshot
    progress: RolloutProgress
    stable: str
    now: float

    @property
    def canary(self) -> str:
        return self.progress.revision

    @property
    def is_promoted(self) -> bool:
        return self.progress.phase == "Watching"

    @property
    def is_mirrored(self) -> bool:
        return is_at_mirror_step(self.snapshot.spec, self.progress)

    @property
    def has_pairs(self) -> bool:
        """Whether the canary is being compared with stable on the same requests, or has passed that comparison."""
        if self.is_mirrored:
            return self.snapshot.gateway.mirror.num_started > 0
        answers = self.progress.mirrored_answers
        return answers is not None and answers.compared >= MIN_PAIRS

    def total_traffic(self, revision: str, since: float) -> StatsInterval:
        return total_since(self.snapshot.series_of(revision), since)

    def intervals(self, revision: str, since: float) -> list[StatsInterval]:
        """Those of all the revision's pods, including the intervals that had nothing but refusals."""
        return [interval for series in self.snapshot.series_of(revision) for interval in series.intervals_since(since)]

    def describe_smaller_cache(self) -> str | None:
        canary_tokens = self._kv_cache_tokens(self.canary)
        stable_tokens = self._kv_cache_tokens(self.stable)
        if canary_tokens and stable_tokens and canary_tokens < SMALLER_CACHE_RATIO * stable_tokens:
            return f"a KV cache of {canary_tokens} tokens, where the stable revision has {stable_tokens}"
        return None

    def describe_lost_pods(self) -> str | None:
        """Says so if the rollout itself has reduced the number of pods that serve."""
        num_serving = len(self.snapshot.serving_replicas)
        may_remove_pods = self.snapshot.spec.rollout.max_unavailable or self.snapshot.status.held_replicas
        if may_remove_pods and num_serving < self.progress.capacity:
            return f"the rollout left {num_serving} pods serving, of {self.progress.capacity} before"
        return None

    def _kv_cache_tokens(self, revision: str) -> int | None:
        record = self.snapshot.records.get(revision)
        return record.findings.kv_tokens if record and record.findings else None
