"""The resource that runs a layout."""

import re
from typing import Any

from pydantic import ValidationError

from specfleet_api.pod import StartError
from specfleet_api.resource import CONTAINER, GROUP, KIND, VERSION, Spec
from specfleet_runtime.sizing.footprint import Described
from specfleet_runtime.sizing.layouts import Prediction, Question

CLAIM, MOUNT = "models", "/models"
LONGEST_NAME = 63  # a Service's


def manifest(question: Question, chosen: Prediction, name: str | None, replicas: int, revision: str | None) -> Any:
    """A checkpoint that is not on the hub is expected on the claim `CLAIM`, in a folder of its own name."""
    target, draft = question.model, question.draft
    model: dict[str, Any] = {"name": _source(target)} | (
        {"revision": revision} if revision and not target.local else {}
    )
    model |= {"weights": "fp8"} if target.fp8 else {}
    model |= {} if question.load.fp8_cache else {"kvCache": {"dtype": "bf16"}}
    model |= {"maxContext": question.max_context} if question.max_context else {}
    spec: dict[str, Any] = {"replicas": replicas, "gpus": chosen.ranks}
    spec |= ({"pipelineParallel": chosen.stages} if chosen.stages > 1 else {}) | {"model": model}
    if draft and question.pooled:
        spec["speculation"] = {"pool": {"model": {"name": _source(draft)}}}
    elif draft:
        spec["speculation"] = {"drafters": [{"type": "model", "name": _source(draft)}, {"type": "suffix"}]}
    if target.local or (draft and draft.local):
        spec["podTemplate"] = _mounting()  # a pool's pods follow it too
    try:
        Spec.model_validate(spec)
    except ValidationError as error:
        first = error.errors()[0]
        raise StartError(
            f"No manifest can hold this: spec.{'.'.join(map(str, first['loc']))}: {first['msg']}."
        ) from None
    metadata = {"name": _name(name, _source(target))}
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": metadata, "spec": spec}


def _source(model: Described) -> str:
    return f"{MOUNT}/{re.sub(r'[^A-Za-z0-9_.+=-]+', '-', model.stem)}" if model.local else model.name


def _name(given: str | None, source: str) -> str:
    if given is None:
        words = re.sub(r"[^a-z0-9]+", "-", source.rpartition("/")[2].lower())
        return (words if words[:1].isalpha() else f"model-{words.lstrip('-')}")[:LONGEST_NAME].rstrip("-")
    if len(given) > LONGEST_NAME or not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", given):
        raise StartError(f"A name has up to {LONGEST_NAME} lower-case letters, digits and dashes, a letter first.")
    return given


def _mounting() -> dict[str, Any]:
    volume = {"name": CLAIM, "persistentVolumeClaim": {"claimName": CLAIM, "readOnly": True}}
    container = {"name": CONTAINER, "volumeMounts": [{"name": CLAIM, "mountPath": MOUNT}]}
    return {"spec": {"volumes": [volume], "containers": [container]}}
