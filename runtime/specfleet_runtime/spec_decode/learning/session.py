"""One stretch of learning: train, take a candidate, score it on later traffic, and keep whichever head is best."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from enum import Enum, auto

from torch import Tensor

from specfleet_api.stats import Improvement, LearningStats, Probes
from specfleet_runtime.spec_decode.learning.reservoir import NO_SAMPLE, Samples
from specfleet_runtime.spec_decode.learning.slot import DrafterSlot
from specfleet_runtime.spec_decode.learning.snapshot import Snapshot, digest_of, serialize, target_fingerprint
from specfleet_runtime.spec_decode.learning.trainer import ChainReader, OnlineTrainer
from specfleet_runtime.spec_decode.learning.trial import Baseline, Score, Trial
from specfleet_runtime.spec_decode.training.target import TargetWeights

MIN_SAMPLES_TO_START = 512
NUM_TRIAL_SAMPLES = 2048
# A trial and a swap take time from training, so candidates are at least this far apart.
MIN_ROUND_SECONDS = 20.0
MIN_ROUND_STEPS = 20


class Pause(Enum):
    """A session yields this when it has done nothing, and None after a slice of work."""

    NEEDS_TRAFFIC = auto()


Slices = Iterator[Pause | None]


class TrainingSession:
    """Training goes on while a candidate waits for its trial, so no traffic has to be set aside for scoring."""

    def __init__(
        self,
        target: TargetWeights,
        reader: ChainReader,
        slot: DrafterSlot,
        stats: LearningStats,
        probes: Probes,
        publish: Callable[[bytes], None],
    ) -> None:
        self._target = target
        self._reader = reader
        self._reservoir = reader.reservoir
        self._slot = slot
        self._stats = stats
        self._baseline = Baseline(probes)
        self._publish = publish
        # From a swap until the next trial, the head that was replaced can win its place back.
        self._is_on_probation = False
        self._replaced: Snapshot | None = None

    def run(self) -> Slices:
        yield from self._wait_for_samples(since=NO_SAMPLE, count=MIN_SAMPLES_TO_START)
        self._slot.prepare()
        yield None
        while True:
            yield from self._train_until_diverged()

    def _train_until_diverged(self) -> Slices:
        """Starts from the incumbent, and ends only if the weights stop being finite."""
        yield from self._wait_for_samples(since=NO_SAMPLE, count=MIN_SAMPLES_TO_START)
        incumbent = self._slot.incumbent
        trainer = OnlineTrainer(self._slot.config, self._target, self._reader, incumbent.tensors if incumbent else None)
        yield None
        yield from trainer.follow_vocabulary()
        yield from self._train(trainer, until=lambda: True)
        while True:
            candidate = yield from trainer.export()
            if self._slot.config.find_fault(candidate):
                return
            # The reservoir may have grown during the export. That only makes the trial wait a little longer.
            samples = yield from self._train_until_trial(trainer, since=self._reservoir.num_arrived)
            yield from self._judge(candidate, Trial(self._slot.prepare(), self._reader, samples))

    def _train_until_trial(self, trainer: OnlineTrainer, since: int) -> Generator[Pause | None, None, Samples]:
        """Returns the latest samples of the requests that began `since` the candidate was taken."""
        earliest_end = time.monotonic() + MIN_ROUND_SECONDS
        yield from trainer.follow_vocabulary()
        yield from self._train(
            trainer, until=lambda: time.monotonic() >= earliest_end and self._has_samples(since, NUM_TRIAL_SAMPLES)
        )
        return self._reservoir.begun_since(since)[-NUM_TRIAL_SAMPLES:]

    def _train(self, trainer: OnlineTrainer, until: Callable[[], bool]) -> Slices:
        num_steps = 0
        while num_steps < MIN_ROUND_STEPS or not until():
            if trainer.can_step:
                yield from trainer.step()
                num_steps += 1
            else:
                yield Pause.NEEDS_TRAFFIC

    def _wait_for_samples(self, since: int, count: int) -> Slices:
        while not self._has_samples(since, count):
            yield Pause.NEEDS_TRAFFIC

    def _has_samples(self, since: int, count: int) -> bool:
        return self._reservoir.num_arrived - since >= count and len(self._reservoir.begun_since(since)) >= count

    def _judge(self, candidate: Mapping[str, Tensor], trial: Trial) -> Slices:
        if self._slot.incumbent is None:
            self._baseline.add_probes()
        best = self._slot.incumbent
        best_score = yield from self._score(best, trial)

        if self._is_on_probation:
            replaced_score = yield from self._score(self._replaced, trial)
            if replaced_score.beats(best_score):
                best = self._replaced
                best_score = replaced_score
                self._swap(best)
                self._stats.num_reverts += 1
        self._is_on_probation = False
        self._replaced = None

        candidate_score = yield from trial.score(candidate)
        if candidate_score.beats(best_score):
            improvement = Improvement(
                best_score.acceptance, candidate_score.acceptance, int(candidate_score.num_tokens)
            )
            yield from self._promote(candidate, improvement)
        self._stats.num_candidates += 1
        yield None

    def _score(self, snapshot: Snapshot | None, trial: Trial) -> Generator[None, None, Score]:
        if snapshot is None:
            return self._baseline.score
        return (yield from trial.score(snapshot.tensors))

    def _promote(self, candidate: Mapping[str, Tensor], improvement: Improvement) -> Slices:
        yield None
        weights = serialize(candidate, target_fingerprint(self._target.checkpoint))
        yield None
        snapshot = Snapshot(candidate, weights, digest_of(weights), improvement)
        yield None
        self._is_on_probation = True
        self._replaced = self._slot.incumbent
        self._swap(snapshot)
        self._stats.num_improvements += 1

    def _swap(self, snapshot: Snapshot | None) -> None:
        self._slot.install(snapshot)
        self._baseline.skip_probes()
        self._publish(snapshot.weights if snapshot else b"")
