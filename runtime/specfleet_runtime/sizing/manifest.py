"""Writes the SpeculativeDeployment that runs a layout."""

import re
from typing import Any

from pydantic import ValidationError

from specfleet_api.pod import StartError
from specfleet_api.resource import GROUP, KIND, RUNTIME_CONTAINER, VERSION, Spec
from specfleet_runtime.sizing.layouts import LayoutPrediction, SizingQuery
from specfleet_runtime.sizing.planned_model import PlannedModel

# A model that is not on the hub is expected on this volume claim, in a folder of its own name.
MODELS_CLAIM = "models"
MODELS_MOUNT_PATH = "/models"
MAX_NAME_LENGTH = 63  # The resource's name is also a Service's.


def build_manifest(
    query: SizingQuery, layout: LayoutPrediction, name: str | None, replicas: int, revision: str | None
) -> dict[str, Any]:
    spec: dict[str, Any] = {"replicas": replicas, "gpus": layout.tp_size}
    if layout.pp_size > 1:
        spec["pipelineParallel"] = layout.pp_size
    spec["model"] = _model_section(query, revision)
    speculation = _speculation_section(query)
    if speculation:
        spec["speculation"] = speculation
    if query.max_num_seqs:
        spec["maxNumSeqs"] = query.max_num_seqs
    if query.max_num_batched_tokens:
        spec["maxNumBatchedTokens"] = query.max_num_batched_tokens
    if needs_models_claim(query):
        spec["podTemplate"] = _pod_template_with_claim()  # A draft pool's pods follow it too.

    try:
        Spec.model_validate(spec)
    except ValidationError as error:
        first = error.errors()[0]
        path = ".".join(map(str, first["loc"]))
        raise StartError(f"No manifest can hold this: spec.{path}: {first['msg']}.") from None

    if name is None:
        name = _default_name(_name_in_pod(query.model))
    else:
        _check_name(name)
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": name}, "spec": spec}


def needs_models_claim(query: SizingQuery) -> bool:
    adapter = query.model.adapter
    has_local_adapter = adapter is not None and adapter.commit is None
    return has_local_adapter or any(model is not None and model.is_local for model in (query.model, query.draft_model))


def _model_section(query: SizingQuery, revision: str | None) -> dict[str, Any]:
    model = query.model
    section: dict[str, Any] = {"name": _name_in_pod(model)}
    if revision and not model.is_local:
        section["revision"] = revision
    if adapter := model.adapter:
        section["adapter"] = adapter.name if adapter.commit else _path_in_pod(adapter.folder.resolve().name)
        if model.adapter_revision and adapter.commit:
            section["adapterRevision"] = model.adapter_revision
    if model.requested_format.is_quantized:
        section["weights"] = model.requested_format.name
    if query.workload.activations != model.activations_on(query.device):
        section["activations"] = query.workload.activations
    if query.workload.kv_cache_dtype != "fp8":
        section["kvCache"] = {"dtype": query.workload.kv_cache_dtype}
    if query.max_model_len:
        section["maxContext"] = query.max_model_len
    return section


def _speculation_section(query: SizingQuery) -> dict[str, Any]:
    if query.local_draft_model:
        return {"drafters": [{"type": "model", "name": _name_in_pod(query.local_draft_model)}, {"type": "suffix"}]}

    section: dict[str, Any] = {}
    if not query.allows_mtp:
        section["drafters"] = [{"type": "suffix"}]
    if query.draft_model:
        section["pool"] = {"model": {"name": _name_in_pod(query.draft_model)}}
    return section


def _name_in_pod(model: PlannedModel) -> str:
    return _path_in_pod(model.folder_name) if model.is_local else model.name


def _path_in_pod(folder_name: str) -> str:
    folder_name = re.sub(r"[^A-Za-z0-9_.+=-]+", "-", folder_name)
    return f"{MODELS_MOUNT_PATH}/{folder_name}"


def _default_name(model_name: str) -> str:
    last_part = model_name.rstrip("/").rpartition("/")[2]
    without_tag = re.split("[:@]", last_part)[0]
    name = re.sub(r"[^a-z0-9]+", "-", without_tag.lower())
    if not name[:1].isalpha():
        name = f"model-{name.lstrip('-')}"
    return name[:MAX_NAME_LENGTH].rstrip("-")


def _check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
        raise StartError(f"A name has up to {MAX_NAME_LENGTH} lower-case letters, digits and dashes, a letter first.")


def _pod_template_with_claim() -> dict[str, Any]:
    volume = {"name": MODELS_CLAIM, "persistentVolumeClaim": {"claimName": MODELS_CLAIM, "readOnly": True}}
    container = {"name": RUNTIME_CONTAINER, "volumeMounts": [{"name": MODELS_CLAIM, "mountPath": MODELS_MOUNT_PATH}]}
    return {"spec": {"volumes": [volume], "containers": [container]}}
