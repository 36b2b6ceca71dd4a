"""What a runtime asks of its pod before it downloads any weights."""

import json
import shutil

import pytest
from huggingface_hub import constants

from fake_hub import fake_hub
from specfleet_api.pod import DISK_REQUEST_VARIABLE, MEMORY_REQUEST_VARIABLE, Exit, PodSize, StartError
from specfleet_api.settings import DrafterSettings, EngineSettings
from specfleet_runtime.loading import hub
from specfleet_runtime.server.processes.pod_size import check_pod_size

GIB = 2**30
LLAMA_70B = {f"model-{index:05}-of-00030.safetensors": 4_703_580_000 for index in range(30)}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Starts on a hub that lists these files. It returns the error, if any, and checks that no weights were fetched."""
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"torch_dtype": "bfloat16"}))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def check(files, memory="1", disk="1", **fields):
        if memory is not None:
            monkeypatch.setenv(MEMORY_REQUEST_VARIABLE, memory)
            monkeypatch.setenv(DISK_REQUEST_VARIABLE, disk)
        settings = EngineSettings("owner/model", **fields)
        with fake_hub(folder, files) as (url, downloaded):
            monkeypatch.setattr(constants, "ENDPOINT", url)
            monkeypatch.setattr(
                constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
            )
            try:
                check_pod_size(settings, hub.fetch(settings.model, None, weights=False))
            except StartError as error:
                return error
            finally:
                assert set(downloaded) <= {"config.json"}
        return None

    return check


@pytest.mark.parametrize(
    ("fields", "memory_gib", "disk_gib"),
    [
        ({"device": "cuda", "tensor_parallel": 2}, 14, 132),
        ({"device": "cuda", "swap_size": 0}, 3, 132),
        ({"device": "cuda", "pipeline_parallel": 2}, 7, 75),
        ({"device": "cuda", "drafters": (DrafterSettings("model", "owner/draft"),)}, 7, 264),
        ({"device": "cpu"}, 136, 132),
        ({"device": "cpu", "weights": "fp8", "kv_cache_size": 10 * GIB}, 76, 132),
    ],
)
def test_a_70b_model_asks_for_a_larger_pod(check, fields, memory_gib, disk_gib):
    error = check(LLAMA_70B, **fields)
    assert (error.code, PodSize.from_message(error.message)) == (Exit.NEEDS_LARGER_POD, PodSize(memory_gib, disk_gib))


def test_a_small_model_starts_in_the_smallest_pod(check):
    assert check({"model.safetensors": 269_060_552, "onnx.safetensors": 50 * GIB}, device="cpu") is None


@pytest.mark.parametrize(("memory", "disk"), [("7", "2"), ("", ""), (None, None)])
def test_a_pod_that_is_large_enough_or_sized_by_its_user_starts(check, memory, disk):
    assert check({"model.safetensors": GIB}, memory, disk, device="cuda") is None


def test_a_download_that_would_fill_the_disk_does_not_begin(check, tmp_path):
    error = check({"model.safetensors": 2 * shutil.disk_usage(tmp_path).total}, "", "")
    assert error.code == Exit.DISK_FULL
    assert "GiB more of the cache's disk" in error.message


def test_a_folder_needs_memory_and_no_disk(tmp_path, monkeypatch):
    monkeypatch.setenv(MEMORY_REQUEST_VARIABLE, "1")
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(2 * GIB)
    with pytest.raises(StartError, match="needs 5Gi of memory and 1Gi of disk"):
        check_pod_size(EngineSettings(str(tmp_path), device="cpu"), hub.fetch(str(tmp_path), None, weights=False))
