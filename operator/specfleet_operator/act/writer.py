"""The ways in which a deployment's children are written, and what the API server refused."""

import logging
from dataclasses import dataclass, field

from specfleet_api.status import Cause
from specfleet_operator.act import children
from specfleet_operator.kube import ApiError, Body, Kube
from specfleet_operator.observe.observer import Objects

REFUSED = (400, 403, 422)  # an invalid template, a quota, an admission policy
REFUSAL_PAUSE = 10.0  # seconds
MAX_MESSAGE = 1000

log = logging.getLogger(__name__)


@dataclass
class Refusals:
    """Why the API server last refused each revision's pod, a Job or a kind of child, and when to ask again."""

    causes: dict[str, Cause] = field(default_factory=dict)
    changes: dict[str, str] = field(default_factory=dict)  # by plural
    retry_at: dict[str, float] = field(default_factory=dict)


@dataclass
class Writer:
    kube: Kube
    objects: Objects
    refusals: Refusals
    now: float
    wrote: bool = False

    def writing(self) -> Kube:
        self.wrote = True
        return self.kube

    async def keep(self, plural: str, wanted: Body, live: Body | None) -> None:
        if live is not None and not (self.objects.is_ours(live) and children.has_drifted(live, wanted)):
            return
        path = f"{plural}/{wanted['metadata']['name']}"
        if live is not None and (patch := children.obstruction(live, wanted)):
            await self.writing().patch(path, patch)
        await self.writing().apply(path, wanted)

    async def keep_all(self, plural: str, wanted: list[Body], live: dict[str, Body]) -> None:
        """Makes these, and deletes our others. A refusal is only noted: back-off would slow the rollbacks too."""
        if self.now < self.refusals.retry_at.get(plural, 0):
            return
        named = {body["metadata"]["name"]: body for body in wanted}
        try:
            for name, body in named.items():
                found = live.get(name) or await self.kube.get(f"{plural}/{name}")  # a stranger's has not our label
                await self.keep(plural, body, found)
            for name, body in live.items():
                if name not in named and self.objects.is_ours(body) and "deletionTimestamp" not in body["metadata"]:
                    await self.writing().delete(f"{plural}/{name}")
        except ApiError as error:
            if error.status not in REFUSED:
                raise
            log.warning("A change to %s was refused: %s", plural, error)
            self.refusals.retry_at[plural] = self.now + 6 * REFUSAL_PAUSE
            self.refusals.changes[plural] = error.message[:MAX_MESSAGE]
        else:
            self.refusals.changes.pop(plural, None)

    async def try_to_create(self, plural: str, bodies: list[Body], key: str, reason: str, what: str) -> None:
        """A group that is left half made is deleted in the next round, like any other that lacks a pod."""
        if self.now < self.refusals.retry_at.get(key, 0):
            return
        try:
            for body in bodies:
                await self.writing().create(plural, body)
        except ApiError as error:
            if error.status not in REFUSED:
                raise
            # Each attempt's pod has a new name, which would make each refusal a new status.
            return self.refuse(key, reason, what, error.message.split('" ', 1)[-1])
        self.refusals.causes.pop(key, None)

    def refuse(self, key: str, reason: str, what: str, why: str) -> None:
        self.refusals.causes[key] = Cause(reason=reason, message=f"{what} cannot be made: {why}"[:MAX_MESSAGE])
        self.refusals.retry_at[key] = self.now + REFUSAL_PAUSE
