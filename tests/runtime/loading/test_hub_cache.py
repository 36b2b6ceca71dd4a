"""Downloads that are killed, and those that run out of disk."""

import os
import time

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import WeakFileLock

from fake_hub import fake_hub
from specfleet_api.pod import Exit, StartError
from specfleet_runtime.loading import hub


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    with fake_hub(folder, {}) as (url, _):
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield tmp_path / "cache"


def fail_download(monkeypatch, effect):
    """Calls `effect` with the library's own partial file, in place of the transfer."""

    def transfer(_, file, **__):
        effect(file)

    with monkeypatch.context() as patch, pytest.raises(StartError) as caught:
        patch.setattr(file_download, "http_get", transfer)
        hub.fetch("owner/model", None, weights=True)
    return caught.value


def test_the_next_start_removes_a_killed_download_but_not_one_that_goes_on(cache, monkeypatch):
    seen = []

    def note_names(file):
        seen.extend([*cache.rglob("*.incomplete"), *cache.glob(".locks/*/*.lock")])
        raise OSError("killed")

    fail_download(monkeypatch, note_names)
    partial, lock = seen
    partial.write_bytes(b"wei")
    hub.fetch("owner/model", None, weights=False)
    assert partial.exists()  # It was written a moment ago.

    os.utime(partial, (time.time() - 60,) * 2)
    with WeakFileLock(lock):
        hub.fetch("owner/model", None, weights=False)
    assert partial.exists()

    snapshot = hub.fetch("owner/model", None, weights=True)
    assert not partial.exists()
    assert (snapshot.folder / "model.safetensors").read_bytes() == b"weights"


def test_a_disk_that_fills_up_is_named(cache, monkeypatch):
    def write_to_full_device(_):
        with open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
            full.write(b"w")

    error = fail_download(monkeypatch, write_to_full_device)
    assert (error.code, "No space left on device" in error.message) == (Exit.DISK_FULL, True)
