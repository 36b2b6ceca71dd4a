"""`spec.speculation.learning` and `status.learning`. One replica learns a drafter from its traffic, for all of them."""

from typing import Annotated, Literal

from pydantic import Field

from specfleet_api.base import ApiModel
from specfleet_api.units import Timestamp

KeyFingerprint = Annotated[str, Field(max_length=8, pattern=r"^[0-9a-f]{8}$")]


class LearningSpec(ApiModel):
    excluded_keys: list[KeyFingerprint] = Field(default=[], max_length=256)
    """The fingerprints of API keys whose requests are never learned from, as `specfleet fingerprint` prints them. A
    change to this list discards the learned drafter."""


class LearningStatus(ApiModel):
    phase: Literal["Idle", "Learning", "Unsupported"] = "Idle"
    """Whether a replica is learning, or none is able to."""
    message: str = ""
    """Why."""
    since: Timestamp
    """When the phase began or, while learning, when it last made progress."""
    lineage: str
    """A digest of the model and the excluded keys. Only pods that agree in it share a drafter."""
    drafter: str | None = None
    """The SHA-256 of the learned drafter that every replica is given. It is empty if the last one was withdrawn."""
    replicas: int = 0
    """How many of the serving replicas use that drafter."""
    learner: str | None = None
    """The pod that is learning."""
    acceptance_rate: float | None = None
    """The acceptance that learning had reached when it stopped. It starts again when acceptance falls below this."""
    best_acceptance: float | None = None
    """While learning, the acceptance of the drafter that won at `since`. A point more counts as progress."""
    candidates: int = 0
    """How many drafters the learner had scored at `since`."""
    improvements: int = 0
    """How many of the learner's drafters have taken over."""
    reverts: int = 0
    """How many drafters the learner has withdrawn."""
