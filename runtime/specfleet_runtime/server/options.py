"""How one runtime is reached and stopped. What affects its output is in `EngineSettings`."""

from dataclasses import dataclass
from pathlib import Path

MIN_DEFAULT_QUEUE = 256


@dataclass(frozen=True)
class StagePlacement:
    """Which stage of a pipeline this process runs, and where the stages meet."""

    stage: int
    leader: str  # The name by which later stages find stage 0.
    host: str  # The address on which stage 0 waits for them.
    port: int


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int | None  # For each port, 0 picks a free one. A draft pool has no HTTP port.
    grpc_port: int
    admin_port: int | None
    names: tuple[str, ...]  # The served model names. The first labels the metrics.
    max_queue: int | None = None  # See `queue_limit`.
    max_held: int = 2**29  # The bytes of memory for all requests in flight.
    annotations: Path | None = None
    drain_timeout: float = 300  # In seconds.
    termination_log: Path | None = None
    send_timeout: float = 60  # The seconds for which a client may read none of its response.
    tls: tuple[Path, Path] | None = None  # The certificate chain and its key.
    placement: StagePlacement | None = None  # With None, this process runs every stage.
    otlp_endpoint: str | None = None  # This and `trace_ratio` default to the OTEL_* variables.
    trace_ratio: float | None = None
    risk_score: bool = True
    access_log: bool = True
    per_request_metrics: bool = False
    allowed_origins: tuple[str, ...] = ()
    chat_template: str | None = None  # A file's path, or the template itself.
    trust_request_chat_template: bool = False

    def queue_limit(self, max_num_seqs: int) -> int:
        """A request waits until its first token, so the default lets in a burst that fills the batch twice."""
        return self.max_queue or max(2 * max_num_seqs, MIN_DEFAULT_QUEUE)
