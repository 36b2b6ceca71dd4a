"""Moves built images into the nodes' containerds, sending only the layers that each lacks.

Only the first node unpacks a layer. A worker gets hard links to those files, which take no room.
"""

import hashlib
import json
import re
import secrets
import tarfile
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from specfleet_sandbox import programs
from specfleet_sandbox.cluster import Manifest
from specfleet_sandbox.host import BUILDS
from specfleet_sandbox.images import Buildah
from specfleet_sandbox.node import layout
from specfleet_sandbox.node.layout import FIRST_NODE, Node
from specfleet_sandbox.shell import run, succeeds, wait_for

# Images are exported to an OCI layout. It is kept between runs, so that an unchanged layer is packed only once.
LAYOUT = BUILDS / "export"
BLOBS = LAYOUT / "blobs/sha256"
INDEX = LAYOUT / "index.json"
NAME_ANNOTATION = "org.opencontainers.image.ref.name"


def load(images: Sequence[str]) -> set[str]:
    """Loads them on every running node. Returns the images that were new to the first, or replaced another build."""
    changed = _load_on_first_node(_export(images))
    for worker in layout.workers():
        if changed and worker.join_file.exists():
            share_with(worker)
    return changed


def share_with(worker: Node) -> None:
    """Gives the worker the images that were last loaded. containerd needs no blob of a layer that it has unpacked."""
    _wait_for_containerd(worker)
    blobs = []
    for entry in _index_entries():
        manifest = _read_manifest(entry)
        config = _blob(manifest["config"])
        blobs += [_blob(entry), config]
        _link_layers(worker, _chain_ids(json.loads(config.read_text())["rootfs"]["diff_ids"]))
    if blobs:
        _import(worker, blobs)


def manifests() -> dict[str, Manifest]:
    """Returns the OCI manifests of the images that were last loaded, by name."""
    return {entry["annotations"][NAME_ANNOTATION]: _read_manifest(entry) for entry in _index_entries()}


def _load_on_first_node(new_digests: dict[str, str]) -> set[str]:
    _wait_for_containerd(FIRST_NODE)
    old_digests = _digests_on(FIRST_NODE)
    changed = [image for image, digest in new_digests.items() if old_digests.get(image) != digest]
    if not changed:
        return set()

    # A second tag keeps an older build's layers from being collected while the new one is unpacked on top of them.
    replaced = {image: old_digests[image] for image in changed if image in old_digests}
    for image in replaced:
        _ctr(FIRST_NODE, "images", "tag", "--force", image, f"{image}-replaced")

    blobs_on_node = set(_ctr(FIRST_NODE, "content", "list", "--quiet").split())
    _import(FIRST_NODE, [blob for blob in BLOBS.iterdir() if f"sha256:{blob.name}" not in blobs_on_node])

    stale = [name for name, digest in _digests_on(FIRST_NODE).items() if digest in replaced.values()]
    if stale:
        _ctr(FIRST_NODE, "images", "remove", *stale)
    return set(changed)


def _chain_ids(diff_ids: list[str]) -> list[str]:
    """containerd names an unpacked layer by its OCI chain id, a hash of it and all the layers below."""
    chain_ids = diff_ids[:1]
    for diff_id in diff_ids[1:]:
        digest = hashlib.sha256(f"{chain_ids[-1]} {diff_id}".encode())
        chain_ids.append(f"sha256:{digest.hexdigest()}")
    return chain_ids


def _link_layers(worker: Node, chain_ids: list[str]) -> None:
    """Makes a snapshot on the worker for each layer of one image, from the bottom up."""
    present = _ctr(worker, "snapshots", "list").split()
    if chain_ids[-1] in present:
        return
    # The mounts of an empty snapshot on top of the image name all of its layers.
    key = f"link-{secrets.token_hex(4)}"
    mounts = _ctr(FIRST_NODE, "snapshots", "prepare", "--mounts", key, chain_ids[-1])
    _ctr(FIRST_NODE, "snapshots", "remove", key)
    originals = reversed(_layer_folders(FIRST_NODE, mounts)[1:])

    parent: list[str] = []
    for chain_id, original in zip(chain_ids, originals, strict=True):
        if chain_id not in present:
            mounts = _ctr(worker, "snapshots", "prepare", "--mounts", key, *parent)
            run(["cp", "--archive", "--link", f"{original}/.", _layer_folders(worker, mounts)[0]])
            _ctr(worker, "snapshots", "commit", chain_id, key)
        parent = [chain_id]


def _layer_folders(node: Node, mounts: str) -> list[Path]:
    """Returns the folders that a snapshot's mounts name, with the top layer first."""
    snapshots = node.containerd_root / "io.containerd.snapshotter.v1.overlayfs/snapshots"
    return [snapshots / folder for folder in re.findall(r"/snapshots/(\d+/fs)", mounts)]


def _ctr_command(node: Node, *arguments: str) -> list[str]:
    return ["ctr", f"--address={node.containerd_socket}", "--namespace=k8s.io", *arguments]


def _ctr(node: Node, *arguments: str) -> str:
    return run(_ctr_command(node, *arguments), env=programs.environment())


def _wait_for_containerd(node: Node) -> None:
    wait_for("containerd", lambda: succeeds(_ctr_command(node, "version"), programs.environment()), timeout=120)


def _digests_on(node: Node) -> dict[str, str]:
    lines = _ctr(node, "images", "list").splitlines()
    rows = [line.split() for line in lines[1:]]  # The first line is a header.
    return {name: digest for name, _, digest, *_ in rows}


def _import(node: Node, blobs: Iterable[Path]) -> None:
    with tempfile.NamedTemporaryFile(dir=BUILDS / "tmp") as archive:
        with tarfile.open(archive.name, "w") as tar:
            for path in (LAYOUT / "oci-layout", INDEX, *blobs):
                tar.add(path, str(path.relative_to(LAYOUT)))
        _ctr(node, "images", "import", archive.name)


def _index_entries() -> list[Manifest]:
    return json.loads(INDEX.read_text())["manifests"] if INDEX.exists() else []


def _blob(descriptor: Manifest) -> Path:
    return BLOBS / descriptor["digest"].removeprefix("sha256:")


def _read_manifest(index_entry: Manifest) -> Manifest:
    return json.loads(_blob(index_entry).read_text())


def _export(images: Sequence[str]) -> dict[str, str]:
    """Leaves just these images in the layout, and returns the digest of each."""
    builder = Buildah()
    exported_ids = {image: manifest["config"]["digest"] for image, manifest in manifests().items()}
    if exported_ids != {image: builder.ids[image] for image in images}:
        INDEX.unlink(missing_ok=True)
        for image in images:
            builder.export(image, LAYOUT)

    index = json.loads(INDEX.read_text())
    digests = {}
    used_blobs = set()
    for entry in index["manifests"]:
        image = entry["annotations"][NAME_ANNOTATION]
        entry["annotations"]["io.containerd.image.name"] = image
        digests[image] = entry["digest"]
        manifest = _read_manifest(entry)
        used_blobs |= {part["digest"] for part in (entry, manifest["config"], *manifest["layers"])}
    INDEX.write_text(json.dumps(index))

    for blob in BLOBS.iterdir():
        if f"sha256:{blob.name}" not in used_blobs:
            blob.unlink()
    return digests
