"""Compares drafters by how often their first draft token is right, on requests that none of them has trained on."""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specfleet_api.stats import Probes
from specfleet_runtime.sequence import Sequence
from specfleet_runtime.spec_decode.drafters.recurrent.drafter import RecurrentDrafter
from specfleet_runtime.spec_decode.learning.reservoir import Samples
from specfleet_runtime.spec_decode.learning.trainer import ChainReader, batch_size
from specfleet_runtime.spec_decode.training.precision import mixed_precision
from specfleet_runtime.spec_decode.training.recurrent import Chains, RecurrentModule

MIN_STANDARD_ERRORS = 1.28  # A lead this large arises by chance one time in ten.
BASELINE_DECAY = 0.5  # of the probes from before the last trial


@dataclass(frozen=True)
class Score:
    acceptance: float
    num_tokens: float
    is_right: NDArray[np.bool_] | None = None  # for each of the trial's tokens, if it was scored on those

    def beats(self, other: "Score") -> bool:
        if self.is_right is not None and other.is_right is not None:
            # Scored on the same tokens, two drafters differ only where one is right and the other is wrong.
            standard_error = math.sqrt((self.is_right != other.is_right).sum()) / self.num_tokens
        else:
            standard_error = math.sqrt(self._variance + other._variance)
        return self.acceptance - other.acceptance > MIN_STANDARD_ERRORS * standard_error

    @property
    def _variance(self) -> float:
        """Two imagined tokens, one of them right, keep a small sample from looking certain."""
        acceptance = (self.acceptance * self.num_tokens + 1) / (self.num_tokens + 2)
        return acceptance * (1 - acceptance) / (self.num_tokens + 2)


class Baseline:
    """The acceptance of the engine's own drafters, from the probes that were made while no learned head drafted."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._count = 0.0
        self._matched = 0.0
        self.skip_probes()

    @property
    def score(self) -> Score:
        return Score(self._matched / self._count if self._count else 0.0, self._count)

    def add_probes(self) -> None:
        """Adds the probes since the last call of either method."""
        self._count = self._count * BASELINE_DECAY + self._probes.count - self._seen_count
        self._matched = self._matched * BASELINE_DECAY + self._probes.matched - self._seen_matched
        self.skip_probes()

    def skip_probes(self) -> None:
        self._seen_count = self._probes.count
        self._seen_matched = self._probes.matched


class Trial:
    """It copies its samples, since the reservoir moves on while they are scored."""

    def __init__(self, drafter: RecurrentDrafter, reader: ChainReader, samples: Samples) -> None:
        """Each of the samples must have a next. The `drafter` only lends its sampler."""
        self._drafter = drafter
        self._device = reader.device
        reservoir = reader.reservoir
        self._right_tokens = reservoir.tokens(reservoir.next_samples(samples))

        self._batches: list[tuple[Chains, list[tuple[Sequence, int]]]] = []
        size = 2 * batch_size(reader.device)  # This takes no longer than a batch of training.
        for start in range(0, len(samples), size):
            batch = samples[start : start + size]
            chains = reader.read(batch, [size])
            assert chains is not None
            self._batches.append((chains, reservoir.sample_positions(reservoir.next_samples(batch))))

    def score(self, tensors: Mapping[str, Tensor]) -> Generator[None, None, Score]:
        head = RecurrentModule.from_tensors(self._drafter.config, tensors, self._device)
        draft_tokens = []
        for chains, positions in self._batches:
            yield
            draft_tokens.append(self._draft(head, chains, positions).cpu().numpy())
        is_right = np.concatenate(draft_tokens) == self._right_tokens
        return Score(float(is_right.mean()), len(is_right), is_right)

    @torch.no_grad()
    def _draft(self, head: RecurrentModule, chains: Chains, positions: list[tuple[Sequence, int]]) -> Tensor:
        """A head is scored as it would draft, which is with the noise that the target sampled with."""
        with mixed_precision(self._device):
            if all(sequence.sampling.is_greedy for sequence, _ in positions):
                return head.draft(chains)[0]
            [logits] = head.stored_logits(chains)
        return self._drafter.sample_for_other_head(logits, head.target_ids, positions)
