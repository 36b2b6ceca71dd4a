"""The settings that decide a run's result.

Each field is a flag of `specfleet train`. Its name is also a key in the work folder's manifest, so it cannot change.
"""

from dataclasses import dataclass

from specfleet_api.settings import Activations, Weights


class TrainingError(Exception):
    """The run cannot go on, for a reason that its user can fix."""


@dataclass(frozen=True)
class DataSettings:
    """These decide the corpus, from which heads of either kind can learn."""

    weights: Weights
    answers: int  # completions of each prompt: the greedy one, then sampled ones
    temperature: float
    max_prompt_tokens: int
    max_tokens: int
    held_out: float  # a share of the prompts
    seed: int
    activations: Activations | None = None


@dataclass(frozen=True)
class FitSettings:
    kind: str  # "recurrent", "medusa" or "eagle3"
    depth: int
    draft_vocabulary: int  # the most tokens in it
    epochs: int
    batch: int  # completions in a step
    learning_rate: float
