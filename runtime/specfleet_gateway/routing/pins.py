"""The certificates that the pods of a revision may show. No certificate names a pod's address, so they are pinned.

A renewed certificate reaches each pod and each gateway at a time of its own, up to a minute and a half apart. So older
pins are kept, and a pod that gets the new certificate first announces it over a connection that is already trusted.
A certificate may have been replaced because it leaked, so all pins but the file's expire once the renewal is over.
"""

import asyncio
import hashlib
import math
import time

import aiohttp

MAX_PINS = 3
REPLACED_PIN_SECONDS = 300  # from when the file changes. No announcement extends it.
UNMATCHABLE_DIGEST = bytes(32)  # No pod is trusted until the certificate's file can be read.


class CertificatePins(aiohttp.Fingerprint):
    """aiohttp reuses a connection only for the same object, so pins are added in place, and expire in a new one."""

    def __init__(self, file_digest: bytes = UNMATCHABLE_DIGEST) -> None:
        super().__init__(UNMATCHABLE_DIGEST)
        self.digests: tuple[bytes, ...] = (file_digest,)  # SHA-256, with the newest last
        self._file_digest = file_digest
        self._replaced_at = math.inf

    def add_from_file(self, digest: bytes) -> None:
        if self._file_digest not in (digest, UNMATCHABLE_DIGEST):
            self._replaced_at = time.monotonic()
        self._file_digest = digest
        self.add(digest)

    def without_expired(self) -> "CertificatePins":
        if time.monotonic() < self._replaced_at + REPLACED_PIN_SECONDS:
            return self
        return CertificatePins(self._file_digest)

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
