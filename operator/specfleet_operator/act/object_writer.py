"""Creates, updates and deletes the objects that a deployment owns.

The API server may reject a write for a lasting reason, such as a quota. That does not fail the reconcile, because the
work queue's back-off would then slow down rollbacks too. The rejection is remembered instead: the next snapshot
reports it in status, and only that write is paused.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from specfleet_api.resource import GROUP
from specfleet_api.units import format_time
from specfleet_operator.act import diff
from specfleet_operator.kube.client import JsonObject, KubeApiError, KubeClient, without_object_name
from specfleet_operator.kube.labels import IN_SERVICE_GATE, REPEATED_ANNOTATION
from specfleet_operator.kube.ownership import is_terminating
from specfleet_operator.observe.live_objects import LiveObjects
from specfleet_operator.observe.pods import find_condition, has_gate

# An invalid pod template, a quota and an admission policy all give one of these.
REJECTION_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
REJECTION_RETRY_SECONDS = 10.0
REPEAT_AFTER_SECONDS = 2.0
MAX_MESSAGE_LENGTH = 1000

log = logging.getLogger(__name__)


@dataclass
class WriteHistory:
    """What is remembered of a deployment's writes from one reconcile to the next. A new leader can do without it."""

    rejections: dict[str, str] = field(default_factory=dict)  # Messages, keyed as in `Snapshot.api_errors`.
    retry_at: dict[str, float] = field(default_factory=dict)  # By the same keys.
    annotated_at: dict[str, float] = field(default_factory=dict)  # By pod uid, until the write has been repeated.


class ObjectWriter:
    """Makes the writes of one reconcile."""

    def __init__(self, kube: KubeClient, live: LiveObjects, history: WriteHistory, now: float) -> None:
        self.kube = kube
        self.live = live
        self.history = history
        self.now = now
        self.has_written = False  # If so, `live` is outdated, and the next reconcile must fetch it again.
        self._applied_paths: set[str] = set()

    async def apply(self, path: str, body: JsonObject) -> None:
        self.has_written = True
        await self.kube.apply(path, body)
        self._applied_paths.add(path)

    async def patch(self, path: str, body: JsonObject) -> None:
        self.has_written = True
        await self.kube.patch(path, body)

    async def replace(self, path: str, body: JsonObject) -> None:
        self.has_written = True
        await self.kube.replace(path, body)

    async def delete(self, path: str, **options: Any) -> None:
        self.has_written = True
        await self.kube.delete(path, **options)

    async def create_all(self, plural: str, bodies: list[JsonObject], rejection_key: str) -> None:
        """Stops at the first rejection. The next reconcile deletes a pipeline group that is left incomplete."""
        if self._is_backing_off(rejection_key):
            return
        try:
            for body in bodies:
                self.has_written = True
                await self.kube.create(plural, body)
        except KubeApiError as error:
            self._record_rejection(rejection_key, error, without_object_name(error.message), REJECTION_RETRY_SECONDS)
        else:
            self.clear_rejection(rejection_key)

    async def sync(
        self,
        plural: str,
        desired: list[JsonObject],
        *,
        keep: Collection[str] = (),
        retry_seconds: float = REJECTION_RETRY_SECONDS,
    ) -> None:
        """Creates or updates the desired objects, and deletes our others of that kind unless `keep` names them."""
        if self._is_backing_off(plural):
            return
        desired_names = {body["metadata"]["name"] for body in desired}
        try:
            for body in desired:
                await self._create_or_update(plural, body)
            for obj in self.live.owned(plural):
                name = obj["metadata"]["name"]
                if name not in desired_names and name not in keep and not is_terminating(obj):
                    await self.delete(f"{plural}/{name}")
        except KubeApiError as error:
            self._record_rejection(plural, error, error.message, retry_seconds)
        else:
            self.clear_rejection(plural)

    def is_up_to_date(self, plural: str, desired: JsonObject) -> bool:
        """Whether the object is ours and as desired, or was made so in this reconcile."""
        name = desired["metadata"]["name"]
        if f"{plural}/{name}" in self._applied_paths:
            return True
        existing = self.live.by_kind[plural].get(name)
        return existing is not None and self.live.is_ours(existing) and not diff.needs_update(existing, desired)

    async def update_pod(self, pod: JsonObject, annotations: JsonObject, labels: JsonObject | None = None) -> None:
        """Sets a pod's annotations and labels, if any of them differs. A value of None removes one."""
        labels = labels or {}
        annotations_differ = _differs(pod["metadata"].get("annotations", {}), annotations)
        labels_differ = _differs(pod["metadata"].get("labels", {}), labels)
        if annotations_differ or labels_differ:
            await self._patch_pod_metadata(pod, {"annotations": annotations, "labels": labels})

        # The pod itself reads only our own annotations.
        followed = {key: value for key, value in annotations.items() if key.startswith(f"{GROUP}/")}
        if _differs(pod["metadata"].get("annotations", {}), followed):
            self.history.annotated_at[pod["metadata"]["uid"]] = self.now

    async def set_gate(self, pod: JsonObject, *, is_open: bool) -> None:
        """Sets the condition of our readiness gate, if the pod has that gate."""
        status = "True" if is_open else "False"
        if has_gate(pod) and find_condition(pod, IN_SERVICE_GATE).get("status") != status:
            self.has_written = True
            patch = {"status": {"conditions": [{"type": IN_SERVICE_GATE, "status": status}]}}
            await self.kube.strategic_patch(f"pods/{pod['metadata']['name']}/status", patch)

    async def repeat_annotation_writes(self) -> None:
        """Writes once more to each pod whose annotations changed a moment ago.

        A pod reads its annotations from a downward-API file. Now and then the kubelet misses a change, and updates the
        file a minute late unless another write follows.
        """
        annotated_at = self.history.annotated_at
        due_uids = {uid for uid, time in annotated_at.items() if self.now - time >= REPEAT_AFTER_SECONDS}
        for pod in (*self.live.pods.values(), *self.live.gateway_pods):
            if pod["metadata"]["uid"] in due_uids:
                await self._patch_pod_metadata(pod, {"annotations": {REPEATED_ANNOTATION: format_time(self.now)}})
        for uid in due_uids:
            del annotated_at[uid]

    def clear_rejection(self, key: str) -> None:
        self.history.rejections.pop(key, None)

    async def _create_or_update(self, plural: str, desired: JsonObject) -> None:
        name = desired["metadata"]["name"]
        path = f"{plural}/{name}"
        # Objects are listed by our label, so someone else's object of the same name has to be looked up.
        existing = self.live.by_kind[plural].get(name) or await self.kube.get(path)
        if existing is not None:
            if not self.live.is_ours(existing) or not diff.needs_update(existing, desired):
                return
            patch = diff.patch_before_apply(existing, desired)
            if patch:
                await self.patch(path, patch)
        await self.apply(path, desired)

    async def _patch_pod_metadata(self, pod: JsonObject, changes: JsonObject) -> None:
        # The uid makes the patch fail if another pod has taken the name.
        metadata = pod["metadata"]
        await self.patch(f"pods/{metadata['name']}", {"metadata": {"uid": metadata["uid"], **changes}})

    def _is_backing_off(self, key: str) -> bool:
        return self.now < self.history.retry_at.get(key, 0)

    def _record_rejection(self, key: str, error: KubeApiError, message: str, retry_seconds: float) -> None:
        """Raises any error that is not a rejection."""
        if error.status not in REJECTION_STATUSES:
            raise error
        if key not in self.history.rejections:
            log.warning("A write was refused: %s", error)
        self.history.rejections[key] = message[:MAX_MESSAGE_LENGTH]
        self.history.retry_at[key] = self.now + retry_seconds


def _differs(current: JsonObject, desired: JsonObject) -> bool:
    return any(current.get(key) != value for key, value in desired.items())
