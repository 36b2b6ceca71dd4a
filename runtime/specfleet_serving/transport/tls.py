"""The certificate of the HTTP and gRPC ports. New connections get a new one within 2 s of its files changing."""

import asyncio
import logging
import ssl
from contextlib import suppress
from pathlib import Path

import grpc

from specfleet_api.pod import StartError
from specfleet_serving.transport.pinning import fingerprint

POLL_SECONDS = 0.5
ANNOUNCE_SECONDS = 1  # A gateway asks /health four times a second, and pins the new certificate meanwhile.

log = logging.getLogger(__name__)


class TlsCertificate:
    def __init__(self, chain: Path, key: Path) -> None:
        self._chain = chain
        self._key = key
        self.pair: tuple[bytes, bytes]  # The key and the chain that are in force.
        self.newest_digest = ""  # The SHA-256 of the certificate that is in force, or is about to be.
        self._grpc_update: grpc.ServerCertificateConfiguration | None = None  # It is kept until gRPC has taken it.
        try:
            pair = self._read()
            self._use(pair, self._load(pair))
        except OSError as error:
            raise StartError(f"{self._describe(error)}; check --tls-cert and --tls-key.") from None
        self.context = self._current
        self.context.sni_callback = self._use_current_context  # It is called for every handshake, even with no name.
        self.credentials = grpc.dynamic_ssl_server_credentials(
            self._take_grpc_configuration(), self._take_grpc_configuration
        )

    async def watch_files(self) -> None:
        """A pair that cannot be used, as when only one file has been replaced so far, leaves the last in force."""
        last_problem = None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                pair = await asyncio.to_thread(self._read)
                if pair != self.pair:
                    context = await asyncio.to_thread(self._load, pair)
                    await asyncio.sleep(ANNOUNCE_SECONDS)
                    self._use(pair, context)
                    log.info("Loaded a new certificate from %s", self._chain)
                last_problem = None
            except OSError as error:
                problem = self._describe(error)
                if problem != last_problem:
                    log.warning("%s; keeping the last one.", problem)
                last_problem = problem

    def _read(self) -> tuple[bytes, bytes]:
        return self._key.read_bytes(), self._chain.read_bytes()

    def _load(self, pair: tuple[bytes, bytes]) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # Without a password, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(self._chain, self._key, password="")
        with suppress(ValueError):  # OpenSSL also takes forms of PEM that cannot be pinned.
            self.newest_digest = fingerprint(pair[1].decode()).fingerprint.hex()
        return context

    def _use(self, pair: tuple[bytes, bytes], context: ssl.SSLContext) -> None:
        self._current = context
        self.pair = pair
        self._grpc_update = grpc.ssl_server_certificate_configuration([pair])

    def _use_current_context(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._current

    def _take_grpc_configuration(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks at each new connection. None means no change."""
        configuration = self._grpc_update
        self._grpc_update = None
        return configuration

    def _describe(self, error: OSError) -> str:
        if not isinstance(error, ssl.SSLError):
            return f"Cannot read {error.filename or self._chain}: {error.strerror}"
        if "MISMATCH" in str(error.reason):
            return f"The key {self._key} does not belong to the certificate {self._chain}"
        return f"{self._chain} and {self._key} are not a PEM certificate and its unencrypted key"
