"""Checkpoints in a real S3 server and a real registry."""

import json
import random
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from typer.testing import CliRunner

import model_stores
from model_stores import TAR, archive, cutting_proxy, file_layers, files_of
from serving import Server, fetch
from specfleet_api.pod import Exit, StartError
from specfleet_cli.main import app
from specfleet_runtime.loading import hub
from specfleet_runtime.loading.stores.interface import StoreUnavailable
from specfleet_runtime.loading.stores.s3 import S3Store

WEIGHTS = random.Random(0).randbytes(12 * 2**20)
SMALL = {"config.json": b"{}", "tokenizer.json": b"old"}
MODEL = SMALL | {"model.safetensors": b"weights"}
RETRAINED = MODEL | {"model.safetensors": b"retrained"}
GZIP = f"{TAR}+gzip"


def load(url, revision=None):
    return files_of(hub.fetch(url, revision, weights=True).folder)


def refusal(url, revision=None):
    with pytest.raises(StartError) as caught:
        load(url, revision)
    assert caught.value.code == Exit.MISCONFIGURED
    assert model_stores.PASSWORD not in caught.value.message
    return caught.value.message


def under(folder, files):
    return {folder + name: content for name, content in files.items()}


@pytest.fixture(params=["s3", "oci"])
def store(request, monkeypatch):
    """Publishes files and returns their URL, which leads through a proxy. S3's bucket keeps versions."""
    name = secrets.token_hex(4)
    server = request.getfixturevalue("signed_in_s3" if request.param == "s3" else "registry")
    with cutting_proxy(server.port) as proxy:

        def publish(files):
            if request.param == "s3":
                monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.host}")
                return server.upload(f"s3://versioned/{name}", files)
            server.push(f"public/{name}:v1", file_layers(files))
            return f"oci://{proxy.host}/public/{name}:v1"

        publish.proxy = proxy
        yield publish


def test_small_files_come_first_and_other_files_never(store):
    url = store(MODEL | {"README.md": b"", "optimizer.pt": b"", "checkpoint-5/config.json": b"earlier"})
    snapshot = hub.fetch(url, None, weights=False)
    assert files_of(snapshot.folder) == SMALL
    assert hub.weight_file_sizes(url, snapshot) == {"model.safetensors": len(b"weights")}
    assert load(url) == MODEL


def test_a_new_pod_gets_what_the_first_one_loaded(store, empty_cache):
    url = store(MODEL)
    first = hub.fetch(url, None, weights=True).commit
    time.sleep(1)
    store(RETRAINED | {"generation_config.json": b"{}"})
    empty_cache()
    assert load(url, first) == MODEL
    assert load(url)["model.safetensors"] == b"retrained"


def test_a_pinned_start_with_a_warm_cache_needs_no_store(store):
    url = store(MODEL)
    commit = hub.fetch(url, None, weights=True).commit
    store.proxy.bytes_in_all = 0
    assert load(url, commit) == MODEL


def test_a_download_that_keeps_breaking_goes_on_from_where_it_was(store):
    url = store(MODEL | {"model.safetensors": WEIGHTS})
    store.proxy.bytes_per_connection = len(WEIGHTS) // 3
    assert load(url)["model.safetensors"] == WEIGHTS


def test_the_next_start_goes_on_with_a_download_that_was_given_up(store):
    url = store(MODEL | {"model.safetensors": WEIGHTS})
    store.proxy.bytes_in_all = 0.8 * len(WEIGHTS)
    with pytest.raises(StartError, match="could not be downloaded") as caught:
        load(url)
    assert caught.value.code == Exit.UNAVAILABLE

    store.proxy.bytes_in_all = 1.2 * len(WEIGHTS)
    assert load(url)["model.safetensors"] == WEIGHTS


def test_ranks_and_commits_share_one_download(store):
    files = MODEL | {"model.safetensors": WEIGHTS}
    url = store(files)
    with ThreadPoolExecutor() as ranks:
        assert all(loaded == files for loaded in ranks.map(load, [url] * 3))
    assert load(store(files | {"tokenizer.json": b"new"}))["tokenizer.json"] == b"new"
    assert store.proxy.num_bytes < 1.1 * len(WEIGHTS)


def test_a_bucket_without_versions_never_passes_new_files_off_as_the_old(signed_in_s3, empty_cache):
    url = signed_in_s3.upload("s3://models/overwritten", MODEL)
    commit = hub.fetch(url, None, weights=False).commit
    signed_in_s3.upload(url, {"README.md": b"This changes nothing."})
    assert hub.fetch(f"{url}/", None, weights=False).commit == commit

    signed_in_s3.upload(url, RETRAINED)
    message = refusal(url, commit)
    assert "has kept no such version" in message
    assert load(url, message.split("'")[-2]) == RETRAINED


def test_a_file_that_is_overwritten_after_the_listing_is_not_read(signed_in_s3):
    url = signed_in_s3.upload("s3://models/raced", MODEL)
    blobs = {blob.name: blob for blob in S3Store("models/raced").resolve(None).blobs}
    signed_in_s3.upload(url, RETRAINED)
    with pytest.raises(StoreUnavailable, match="changed during its download"):
        next(blobs["model.safetensors"].read_from(1))


def test_a_deleted_file_is_found_among_the_versions(signed_in_s3):
    url = signed_in_s3.upload("s3://versioned/deleted", MODEL)
    commit = hub.fetch(url, None, weights=False).commit
    time.sleep(1)  # S3 says in which second a change was made, and not its order within that second.
    signed_in_s3.client.delete_object(Bucket="versioned", Key="deleted/model.safetensors")
    assert load(url) == SMALL
    assert load(url, commit) == MODEL


def test_s3s_refusals_name_their_cause(signed_in_s3, monkeypatch):
    private = signed_in_s3.upload("s3://models/private", MODEL)
    public = signed_in_s3.upload("s3://public/model", MODEL)
    assert "holds no config.json" in refusal("s3://models/priv")
    assert "NoSuchBucket" in refusal("s3://absent/model")
    assert "Invalid bucket name" in refusal("s3://no such/model")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "with these credentials (SignatureDoesNotMatch)" in refusal(private)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "missing: AWS_SECRET_ACCESS_KEY" in refusal(private)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no AWS credentials were found" in refusal(private)
    assert load(public) == MODEL


@pytest.mark.parametrize("start", [model_stores.token_registry, model_stores.password_registry])
def test_a_private_repository_needs_the_pull_secret(can_run_sandbox, start, tmp_path, docker_login):
    with start(tmp_path) as registry:
        registry.push("team/model:latest", file_layers(MODEL))
        url = f"oci://{registry.host}/team/model"
        assert "accepted no credentials" in refusal(url)
        docker_login(registry.host, auth="d3Jvbmc6d3Jvbmc=")
        assert "accepted no credentials" in refusal(url)
        docker_login(registry.host)
        assert load(url) == MODEL


def modelpack_layers(files, kind):
    pack = {"raw": lambda name, content: content, "tar": lambda name, content: archive({name: content})}[kind]
    media_type = f"application/vnd.cncf.model.weight.v1.{kind}"
    return [(pack(name, content), media_type, {"org.cncf.model.filepath": name}) for name, content in files.items()]


FOLDER = {"org.opencontainers.image.title": "model", "io.deis.oras.content.unpack": "true"}
LAYOUTS = {
    "files in a folder": file_layers(MODEL, "build/model/"),
    "a folder that oras packed": [(archive(under("model/", MODEL), "gz"), GZIP, FOLDER)],
    "modelpack": modelpack_layers(MODEL, "raw"),
    "modelpack with archives": modelpack_layers(SMALL, "tar")
    + modelpack_layers({"model.safetensors": b"weights"}, "raw"),
    "an image": [
        (archive({"etc/config.json": b"base", "bin/sh": b"", "old/model.safetensors": b""}, "gz"), GZIP, {}),
        (archive(under("./models/", RETRAINED | {"modules.json": b""}) | {"old/config.json": b""}), TAR, {}),
        (archive({"models/model.safetensors": b"weights", "models/.wh.modules.json": b"", ".wh.old": b""}), TAR, {}),
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_way_of_packing_a_model_gives_the_same_files(registry, layout):
    digest = registry.push("public/packed:v1", LAYOUTS[layout])["digest"]
    for url in (f"oci://{registry.host}/public/packed:v1", f"oci://{registry.host}/public/packed@{digest}"):
        assert hub.fetch(url, None, weights=False).commit == digest
        assert load(url, digest) == MODEL


def test_an_index_is_pinned_by_its_own_digest(registry):
    image = registry.push("public/index:image", LAYOUTS["an image"]) | {"platform": {"architecture": "s390x"}}
    index = registry.push_manifest("public/index:v1", "application/vnd.oci.image.index.v1+json", {"manifests": [image]})
    snapshot = hub.fetch(f"oci://{registry.host}/public/index", "v1", weights=True)
    assert snapshot.commit == index["digest"]
    assert files_of(snapshot.folder) == MODEL


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (file_layers({"model.gguf": b"GGUF"}), "holds no config.json"),
        (file_layers(MODEL, "a/") + file_layers(MODEL, "b/"), "several models, such as in 'a' and 'b'"),
        ([(archive(under("../", MODEL)), TAR, {})], "leads out of its folder"),
        ([(archive({".wh...": b""}), TAR, {})], "leads out of its folder"),
        ([(b"text", TAR, {})], "not a whole tar file"),
        ([(b"", f"{TAR}+zstd", {})], "compressed with zstd"),
    ],
)
def test_an_artifact_that_is_no_model_is_refused(registry, layers, cause):
    registry.push("public/bad:v1", layers)
    assert cause in refusal(f"oci://{registry.host}/public/bad:v1")


def test_a_wrong_reference_is_refused(registry):
    url = f"oci://{registry.host}/public/absent"
    assert "no such repository, tag or digest" in refusal(url)
    assert "is a tag or a sha256 digest" in refusal(url, "../other")
    assert "cannot also be at revision" in refusal(f"{url}@sha256:{'0' * 64}", "v2")
    assert "is not of the form" in refusal("oci://model")


def test_a_blob_that_has_rotted_in_the_registry_is_never_loaded(registry):
    registry.push("public/rotten:v1", file_layers(MODEL | {"model.safetensors": b"as pushed"}))
    (stored,) = (path for path in registry.storage.rglob("data") if path.read_bytes() == b"as pushed")
    stored.write_bytes(b"has rotte")
    with pytest.raises(StartError, match=r"model\.safetensors arrived with the wrong size or digest"):
        load(f"oci://{registry.host}/public/rotten:v1")


def test_plan_sizes_a_model_in_a_store(signed_in_s3, tiny):
    url = signed_in_s3.upload("s3://models/planned", files_of(tiny))
    result = CliRunner().invoke(app, ["plan", f"{url}/", "--gpu=h100", "--output=yaml"])
    manifest = yaml.safe_load(result.stdout)
    assert manifest["metadata"]["name"] == "planned"
    assert manifest["spec"]["model"]["name"] == f"{url}/"


@pytest.mark.slow
def test_a_server_loads_its_model_from_a_bucket_and_its_drafter_from_a_registry(
    signed_in_s3, registry, docker_login, tiny, tmp_path
):
    model = signed_in_s3.upload("s3://models/tiny", files_of(tiny))
    digest = registry.push("team/drafter:v1", file_layers(files_of(tiny)))["digest"]
    drafter = f"oci://{registry.host}/team/drafter:v1"
    docker_login(registry.host)

    with Server(tmp_path, model, f"--drafter=model:{drafter}", "--force-k", "--kv-cache-size=8Mi") as server:
        server.ready()
        with server.accepting_drafts():
            status, text = fetch(
                f"{server.url}/v1/completions", {"prompt": "abc", "temperature": 0, "ignore_eos": True}
            )
        assert status == 200
        assert json.loads(text)["model"] == model
        assert server.stats().info.commits == {model: hub.fetch(model, None, weights=False).commit, drafter: digest}
