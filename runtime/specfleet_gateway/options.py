"""The flags of `specfleet gateway`, except for its backends and fallbacks, which are in `Routes`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Redaction = Literal["secrets", "personal-data", "none"]

DEFAULT_DEAD_AFTER = 1.0  # seconds. With the interval between health checks, a silent region is left within 1.25 s.
DEFAULT_RESUME_TIMEOUT = 60.0  # seconds
REMOTE_TIMEOUT_FACTOR = 3  # A fallback's health check, and any new connection, get this many times --dead-after.


@dataclass(frozen=True)
class GatewayOptions:
    redact: Redaction
    names: bool  # whether personal data includes names and places
    host: str
    port: int  # For each of the three ports, 0 picks a free one.
    grpc_port: int | None
    admin_port: int | None
    tls: tuple[Path, Path] | None  # the certificate chain and its key
    ca_file: Path | None
    dead_after: float  # seconds
    resume_timeout: float  # seconds
    max_held: int  # bytes of all the bodies in flight
    drain_timeout: float  # seconds
    termination_log: Path | None
    otlp_endpoint: str | None
    trace_ratio: float | None
    access_log: bool
    allowed_origins: tuple[str, ...]
