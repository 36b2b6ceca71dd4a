"""A revision's name, and the record that lets a rollback bring back exactly what ran."""

import hashlib
import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from specfleet_api.parts import Part
from specfleet_api.resource import CONTAINER, REVISION_FIELDS
from specfleet_api.stats import StepTime
from specfleet_api.status import Ending, Pin, Receipt, Stored

FINDINGS_ANNOTATION = "specfleet.dev/findings"
MEMORY_ANNOTATION = "specfleet.dev/memory"
LARGEST = 2**53  # no count or time comes near it, and sums of such are safe

_WORK = re.compile(r"[0-9]{1,12}/[0-9]{1,12}")


def checked_curve(curve: dict[str, StepTime]) -> dict[str, StepTime]:
    for key, time in curve.items():
        if not (_WORK.fullmatch(key) and 0 <= time.count < LARGEST and 0 <= time.seconds < LARGEST):
            raise ValueError("a step time is out of range")
    return curve


Curve = Annotated[dict[str, StepTime], AfterValidator(checked_curve)]  # step time by "ROWS/CONTEXT"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def revision_of(spec: dict[str, Any]) -> str:
    """Hashes the stored spec and not the typed one, so that no default takes part."""
    written = {}
    for path in REVISION_FIELDS:
        value: Any = spec
        for name in path.split("."):
            value = value.get(name, {})
        if value != {}:
            written[path] = value
    return digest(written)


def runtime_of(template: dict[str, Any]) -> dict[str, Any]:
    return next(container for container in template["spec"]["containers"] if container["name"] == CONTAINER)


class PoolBlueprint(Part):
    name: str  # the template's hash
    template: dict[str, Any]
    stages: int
    replicas: int  # when it was drawn up


class Blueprint(Stored):
    """A record's fixed half, the `data` of a ControllerRevision."""

    model: str
    template: dict[str, Any]  # with the image and every default resolved
    retry_token: str | None = None  # the one in force when it was drawn up
    chart_image: Literal["image", "cpu_image"] | None = None  # which of the chart's it runs, if the spec names none
    tls_secret: str | None = None
    stages: int = 1
    sharded: bool = False  # over several ranks, in one pod or more
    pool: PoolBlueprint | None = None

    @property
    def runtime(self) -> dict[str, Any]:
        return runtime_of(self.template)


class Findings(Stored):
    """What running the revision showed. It is an annotation, since a ControllerRevision's data cannot change."""

    commits: dict[str, str]
    kv_tokens: int
    curve: Curve = Field(default={})


class Memory(Stored):
    """The part of status that a backup must not lose. It is an annotation on the stable revision's record."""

    history: list[Ending]
    orders: list[Receipt]
    pin: Pin | None = None
    paused: str | None = None  # the canary that a person had paused


class Record(Part):
    name: str
    blueprint: Blueprint
    findings: Findings | None = None  # None until a pod has served
    memory: Memory | None = None
