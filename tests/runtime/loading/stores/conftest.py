import json
import os
import shutil

import pytest
from huggingface_hub import constants

import model_stores
from specfleet_runtime.loading.stores import download


@pytest.fixture(scope="package")
def s3(can_run_sandbox, tmp_path_factory):
    with model_stores.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="package")
def registry(can_run_sandbox, tmp_path_factory):
    with model_stores.token_registry(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    """Each test is a new pod with no credentials. Calling this makes it another."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "ORAS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0,))
    return lambda: shutil.rmtree(tmp_path / "cache")


@pytest.fixture
def signed_in_s3(s3, monkeypatch):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    return s3


@pytest.fixture
def docker_login(tmp_path):
    def login(host, auth=model_stores.BASIC):
        (tmp_path / "config.json").write_text(json.dumps({"auths": {host: {"auth": auth}}}))

    return login
