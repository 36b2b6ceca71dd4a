"""Moves built images into the node's containerd, sending only the layers that it lacks."""

import json
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from specfleet_sandbox import programs
from specfleet_sandbox.cluster import Manifest
from specfleet_sandbox.host import BUILDS
from specfleet_sandbox.images import Buildah
from specfleet_sandbox.shell import run, succeeds, wait_for

LAYOUT = BUILDS / "export"  # an OCI layout, kept so that an unchanged layer is packed only once
BLOBS = LAYOUT / "blobs/sha256"
INDEX = LAYOUT / "index.json"
NAME = "org.opencontainers.image.ref.name"


def load(images: Sequence[str], socket: Path) -> set[str]:
    """Returns the images that the node did not yet have in this form."""
    ctr = ["ctr", f"--address={socket}", "--namespace=k8s.io"]
    env = programs.environment()

    def digests() -> dict[str, str]:
        rows = (line.split() for line in run([*ctr, "images", "list"], env=env).splitlines()[1:])
        return {name: digest for name, _, digest, *_ in rows}

    wanted = _export(images)
    wait_for("containerd", lambda: succeeds([*ctr, "version"], env), timeout=60)
    before = digests()
    # A second name keeps an older build's layers from being collected while the new one is unpacked on top of them.
    replaced = {image: before[image] for image in images if before.get(image, wanted[image]) != wanted[image]}
    for image in replaced:
        run([*ctr, "images", "tag", "--force", image, f"{image}-replaced"], env=env)
    if all(before.get(image) == wanted[image] for image in images):
        return set()
    present = set(run([*ctr, "content", "list", "--quiet"], env=env).split())
    with tempfile.NamedTemporaryFile(dir=BUILDS / "tmp") as archive:
        with tarfile.open(archive.name, "w") as tar:
            missing = [blob for blob in BLOBS.iterdir() if f"sha256:{blob.name}" not in present]
            for path in (LAYOUT / "oci-layout", INDEX, *missing):
                tar.add(path, str(path.relative_to(LAYOUT)))
        run([*ctr, "images", "import", archive.name], env=env)

    if stale := [name for name, digest in digests().items() if digest in replaced.values()]:
        run([*ctr, "images", "remove", *stale], env=env)
    return {image for image in images if before.get(image) != wanted[image]}


def manifests() -> dict[str, Manifest]:
    """Of the images that were last loaded, by name."""
    entries = json.loads(INDEX.read_text())["manifests"] if INDEX.exists() else []
    return {entry["annotations"][NAME]: _manifest(entry) for entry in entries}


def _manifest(entry: Manifest) -> Manifest:
    return json.loads((BLOBS / entry["digest"].removeprefix("sha256:")).read_text())


def _export(images: Sequence[str]) -> dict[str, str]:
    """Leaves just these images in the layout, and returns the digest of each."""
    builder = Buildah()
    exported = {image: manifest["config"]["digest"] for image, manifest in manifests().items()}
    if exported != {image: builder.ids[image] for image in images}:
        INDEX.unlink(missing_ok=True)
        for image in images:
            builder.export(image, LAYOUT)
    index = json.loads(INDEX.read_text())
    digests, used = {}, set()
    for entry in index["manifests"]:
        image = entry["annotations"][NAME]
        entry["annotations"]["io.containerd.image.name"] = image
        digests[image] = entry["digest"]
        manifest = _manifest(entry)
        used |= {part["digest"] for part in (entry, manifest["config"], *manifest["layers"])}
    INDEX.write_text(json.dumps(index))
    for blob in BLOBS.iterdir():
        if f"sha256:{blob.name}" not in used:
            blob.unlink()
    return digests
