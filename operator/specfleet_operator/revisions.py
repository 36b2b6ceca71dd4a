"""A revision's name, and the record that lets a rollback bring back exactly what ran."""

import hashlib
import json
from typing import Any, Literal

from pydantic import Field

from specfleet_api.resource import REVISION_FIELDS, Part
from specfleet_api.stats import StepTime

Curve = dict[str, StepTime]  # step time by "ROWS/CONTEXT"
FINDINGS_ANNOTATION = "specfleet.dev/findings"


def revision_of(spec: dict[str, Any]) -> str:
    """Hashes the stored spec and not the typed one, so that no default takes part."""
    written = {}
    for path in REVISION_FIELDS:
        value: Any = spec
        for name in path.split("."):
            value = value.get(name, {})
        if value != {}:
            written[path] = value
    return hashlib.sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()[:10]


class Blueprint(Part):
    """A record's fixed half, the `data` of a ControllerRevision."""

    format: Literal[1] = 1
    model: str
    template: dict[str, Any]  # with the image and every default resolved
    retry_token: str | None = None  # the one in force when it was drawn up


class Findings(Part):
    """What running the revision showed. It is an annotation, since a ControllerRevision's data cannot change."""

    commits: dict[str, str]
    kv_tokens: int
    curve: Curve = Field(default={})


class Record(Part):
    name: str
    blueprint: Blueprint
    findings: Findings | None = None  # None until a pod has served
