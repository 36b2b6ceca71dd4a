"""A checkpoint in an OCI registry: oci://REGISTRY/REPOSITORY, with a tag or a digest. Its commit is the digest.

It may be an artifact with a layer for each file, as ORAS and ModelPack make, or an image that holds the model's folder.
"""

import hashlib
import platform
import re
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus

from pydantic import BaseModel, Field, ValidationError

from specfleet_runtime.loading.stores.interface import CHUNK_BYTES, Blob, Listing, StoreRefusal
from specfleet_runtime.loading.stores.registry_client import RegistryClient

DIGEST = r"sha256:[0-9a-f]{64}"
TAG = r"\w[\w.-]{0,127}"
REFERENCE = re.compile(
    rf"(?P<host>[\w.-]+(:\d+)?)/(?P<repository>[a-z0-9][a-z0-9._/-]*)(:(?P<tag>{TAG}))?(@(?P<digest>{DIGEST}))?",
    re.ASCII,
)
MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
MODELPACK_PATH = "org.cncf.model.filepath"
ORAS_PATH = "org.opencontainers.image.title"
ORAS_UNPACK = "io.deis.oras.content.unpack"  # It marks a folder that ORAS packed.
GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Descriptor(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=f"^{DIGEST}$")
    size: int = Field(ge=0)
    annotations: dict[str, str] = {}
    platform: dict[str, object] = {}

    @property
    def path(self) -> str:
        return self.annotations.get(MODELPACK_PATH) or self.annotations.get(ORAS_PATH, "")

    @property
    def is_archive(self) -> bool:
        if ORAS_PATH in self.annotations and MODELPACK_PATH not in self.annotations:
            # ORAS gives a plain file the media type of a tar file, so the type says nothing.
            return self.annotations.get(ORAS_UNPACK) == "true" or self.path.endswith((".tar", ".tar.gz", ".tgz"))
        return ".tar" in self.media_type


class Manifest(BaseModel):
    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []  # An index has these instead of layers.


class OciStore:
    def __init__(self, location: str) -> None:
        reference = REFERENCE.fullmatch(location)
        if not reference:
            raise StoreRefusal("is not of the form oci://REGISTRY/REPOSITORY, with :TAG or @sha256:DIGEST if any")
        self._tag = reference["tag"] or "latest"
        self._digest = reference["digest"]
        self._client = RegistryClient(reference["host"], reference["repository"])

    def resolve(self, revision: str | None) -> Listing:
        if revision and not re.fullmatch(f"{DIGEST}|{TAG}", revision, re.ASCII):
            raise StoreRefusal(f"has no revision {revision!r}: a revision in a registry is a tag or a sha256 digest")
        if revision and self._digest and revision != self._digest:
            raise StoreRefusal(f"has a digest in its name, so it cannot also be at revision {revision!r}")

        digest, manifest = self._manifest(revision or self._digest or self._tag)
        if manifest.manifests:
            _, manifest = self._manifest(_choose_image(manifest.manifests).digest)
        return Listing(digest, [self._blob(layer) for layer in manifest.layers])

    def _manifest(self, reference: str) -> tuple[str, Manifest]:
        with self._client.get(f"manifests/{reference}", {"Accept": ", ".join(MANIFEST_TYPES)}) as response:
            content = response.content
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        if re.fullmatch(DIGEST, reference) and digest != reference:
            raise StoreRefusal(f"is damaged: the registry gave another manifest for {reference}")
        try:
            return digest, Manifest.model_validate_json(content)
        except ValidationError as error:
            raise StoreRefusal(f"has a manifest that cannot be read: {error.errors()[0]['msg']}") from error

    def _blob(self, layer: Descriptor) -> Blob:
        if layer.media_type.endswith("zstd"):
            raise StoreRefusal("has a layer compressed with zstd. Push it uncompressed or with gzip")
        sha256 = layer.digest.removeprefix("sha256:")
        return Blob(layer.path, layer.size, sha256, partial(self._read, layer.digest), sha256, layer.is_archive)

    def _read(self, digest: str, offset: int) -> Iterator[bytes]:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        with self._client.get(f"blobs/{digest}", headers) as response:
            # A registry may ignore the range, and send the whole blob again.
            num_to_skip = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
            for chunk in response.iter_content(CHUNK_BYTES):
                yield chunk[num_to_skip:]
                num_to_skip = max(num_to_skip - len(chunk), 0)


def _choose_image(images: list[Descriptor]) -> Descriptor:
    """Weights are the same on every platform, so any image will do if this machine's is not among them."""
    architecture = GO_ARCHITECTURES.get(platform.machine(), platform.machine())
    return next((image for image in images if image.platform.get("architecture") == architecture), images[0])
