"""What the operator tells a pod about learning a drafter. It is the JSON in one annotation, and holds no secret."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from specfleet_api.routes import Url
from specfleet_api.sections.learning import KeyFingerprint

LEARNING_ANNOTATION = "specfleet.dev/learning"
DRAFTER_DIR_VARIABLE = "SPECFLEET_DRAFTER_DIR"  # A runtime keeps its learned drafter in this folder.
DIGEST_PATTERN = r"^([0-9a-f]{64})?$"  # The SHA-256 of a drafter's weights. It is empty for no drafter.
PUBLIC_KEY_PATTERN = r"^[0-9a-f]{64}$"


class LearningConfig(BaseModel):
    # Unknown fields are ignored, because a revision keeps its image when the operator is upgraded.
    model_config = ConfigDict(frozen=True)

    # Pods may share a drafter only if they have the same lineage. A pod whose lineage changes forgets what it learned.
    lineage: str = Field(pattern=r"^[0-9a-z]{1,32}$")
    trains: bool = False
    excluded_keys: tuple[KeyFingerprint, ...] = ()

    # The drafter that the pod must change to, and the admin ports of pods that have it. With None, it keeps its own.
    drafter: str | None = Field(default=None, pattern=DIGEST_PATTERN)
    sources: tuple[Url, ...] = ()
    # The public keys of the pods that may fetch this pod's drafter.
    readers: tuple[Annotated[str, Field(pattern=PUBLIC_KEY_PATTERN)], ...] = ()
