"""The certificates that the pods of a revision may show. No certificate names a pod's address, so they are pinned.

A renewed certificate reaches each pod and each gateway at a time of its own, up to a minute and a half apart. So older
pins are kept, and a pod that gets the new certificate first announces it over a connection that is already trusted.
"""

import asyncio
import hashlib

import aiohttp

MAX_PINS = 3
UNMATCHABLE_DIGEST = bytes(32)  # No pod is trusted until the certificate's file can be read.


class CertificatePins(aiohttp.Fingerprint):
    """aiohttp reuses a connection only for the same object, so this one changes in place."""

    def __init__(self) -> None:
        super().__init__(UNMATCHABLE_DIGEST)
        self.digests: tuple[bytes, ...] = (UNMATCHABLE_DIGEST,)  # SHA-256, with the newest last

    def add(self, digest: bytes) -> None:
        if digest not in self.digests:
            self.digests = (*self.digests, digest)[-MAX_PINS:]

    def check(self, transport: asyncio.Transport) -> None:
        tls = transport.get_extra_info("ssl_object")
        if tls is None:
            return
        digest = hashlib.sha256(tls.getpeercert(binary_form=True)).digest()
        if digest not in self.digests:
            host, port, *_ = transport.get_extra_info("peername")
            raise aiohttp.ServerFingerprintMismatch(self.digests[-1], digest, host, port)
