"""Passes a learned drafter from one pod's admin port to another pod.

The weights hold traces of users' text, and the admin port needs no key. So they are only ever sent encrypted, with
HPKE, to a public key that the operator has listed for the sender. The receiver trusts the digest that the operator
gave it, and not the sender. The pods share no secret, so a pod that started before learning was turned on takes part.

The body is a series of chunks that are encrypted separately, so that the event loop is never held for long.
"""

import asyncio
import hashlib
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Self

import aiohttp
from aiohttp import web
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

DRAFTER_PATH = "/drafter"
MAX_DRAFTER_BYTES = 2**28
CHUNK_BYTES = 2**20
CHUNK_OVERHEAD_BYTES = 48  # The encapsulated key and the tag.
SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
TIMEOUT_SECONDS = 120
FETCH_TIMEOUT = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS, sock_connect=5, sock_read=10)


class FetchError(Exception):
    """The message completes a sentence about the source."""


@dataclass(frozen=True)
class DrafterWeights:
    """The default stands for no drafter."""

    data: bytes = field(default=b"", repr=False)
    digest: str = ""

    @classmethod
    async def of(cls, data: bytes) -> Self:
        if not data:
            return cls()
        sha256 = await asyncio.to_thread(hashlib.sha256, data)
        return cls(data, sha256.hexdigest())


async def send(request: web.Request, weights: DrafterWeights, readers: tuple[str, ...]) -> web.StreamResponse:
    reader = request.query.get("reader")
    if reader is None or reader not in readers:
        raise web.HTTPForbidden(text="The operator has not listed this reader.")
    if not weights.data or request.query.get("digest") != weights.digest:
        raise web.HTTPNotFound(text="This pod does not have that drafter.")

    public_key = X25519PublicKey.from_public_bytes(bytes.fromhex(reader))
    starts = range(0, len(weights.data), CHUNK_BYTES)
    response = web.StreamResponse()
    response.content_length = len(weights.data) + len(starts) * CHUNK_OVERHEAD_BYTES
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await response.prepare(request)
            for start in starts:
                await response.write(SUITE.encrypt(weights.data[start : start + CHUNK_BYTES], public_key))
                await asyncio.sleep(0)  # A fast reader would never make the write wait.
    except (TimeoutError, ConnectionError):
        response.force_close()
    return response


class Receiver:
    """Its private key never leaves the process."""

    def __init__(self) -> None:
        self._private_key = X25519PrivateKey.generate()
        self.public_key = self._private_key.public_key().public_bytes_raw().hex()

    async def fetch(self, source: str, digest: str) -> DrafterWeights:
        query = {"digest": digest, "reader": self.public_key}
        try:
            async with (
                aiohttp.ClientSession(timeout=FETCH_TIMEOUT, auto_decompress=False) as session,
                session.get(f"{source}{DRAFTER_PATH}", params=query, allow_redirects=False) as response,
            ):
                chunks = await self._read_chunks(response)
        except (aiohttp.ClientError, TimeoutError, asyncio.IncompleteReadError) as error:
            raise FetchError(f"gave no whole response ({type(error).__name__})") from None
        except InvalidTag:
            raise FetchError("sent what was not encrypted to this pod") from None

        weights = await DrafterWeights.of(await asyncio.to_thread(b"".join, chunks))
        if weights.digest != digest:
            raise FetchError("sent weights with another digest")
        return weights

    async def _read_chunks(self, response: aiohttp.ClientResponse) -> list[bytes]:
        if response.status != HTTPStatus.OK:
            raise FetchError(f"responded with status {response.status}")
        sealed_chunk_bytes = CHUNK_BYTES + CHUNK_OVERHEAD_BYTES
        num_bytes = response.content_length or 0
        if num_bytes > MAX_DRAFTER_BYTES // CHUNK_BYTES * sealed_chunk_bytes:
            raise FetchError(f"offered more than {MAX_DRAFTER_BYTES >> 20} MiB")

        chunks = []
        for start in range(0, num_bytes, sealed_chunk_bytes):
            sealed = await response.content.readexactly(min(sealed_chunk_bytes, num_bytes - start))
            chunks.append(SUITE.decrypt(sealed, self._private_key))
        return chunks
