"""The contract between the operator and a runtime pod."""

import re
from dataclasses import dataclass
from enum import IntEnum

HTTP_PORT = 8000
GRPC_PORT = 9000
POOL_PORT = 9001  # A draft pool's gRPC, without TLS.
ADMIN_PORT = 8001  # It serves /health, /live, /metrics and /stats, without an API key or TLS.
GROUP_PORT = 8002  # A pipeline's first stage waits here for the others. Their ranks then use ephemeral ports.

# /health responds with this header, as in "8000 9000", so that a gateway that has only a URL finds the gRPC port.
PORTS_HEADER = "x-specfleet-ports"
# Over TLS, /health has the SHA-256 of the newest certificate, from a second before the server shows it.
CERTIFICATE_HEADER = "x-specfleet-certificate"
# /health and /stats respond with this header while the engine's process does not run. It may yet go on.
STALLED_HEADER = "x-specfleet-stalled"
# Kubernetes does not tell a pod how long its grace period is, so the operator posts a short one to this path of the
# admin port, as in "?seconds=8". Its bearer token is the value of `OWNER_ANNOTATION`, which clients cannot read.
NOTICE_PATH = "/notice"

GROUP_KEY_VARIABLE = "SPECFLEET_GROUP_KEY"  # The stages of one pipeline share this key.
POOL_KEY_VARIABLE = "SPECFLEET_POOL_KEY"  # A draft pool shares this key with the runtime pods that it drafts for.

# The requests that the operator chose for the pod, in GiB. A variable is empty if that request is not its to choose.
MEMORY_REQUEST_VARIABLE = "SPECFLEET_MEMORY_REQUEST_GIB"
DISK_REQUEST_VARIABLE = "SPECFLEET_DISK_REQUEST_GIB"

DEPLOYMENT_LABEL = "specfleet.dev/deployment"
REVISION_LABEL = "specfleet.dev/revision"
OWNER_ANNOTATION = "specfleet.dev/owner"  # The resource's uid, which survives a backup that drops owner references.

# Annotations that a running pod follows. It reads them from a downward-API file that holds all of its annotations.
K_ANNOTATION = "specfleet.dev/k"
MIN_ACCEPTANCE_ANNOTATION = "specfleet.dev/min-acceptance"
TIME_PER_TOKEN_ANNOTATION = "specfleet.dev/time-per-token"  # The SLO's limit, in seconds.
FIRST_TOKEN_ANNOTATION = "specfleet.dev/time-to-first-token"  # In seconds. It turns admission control on.
DRAIN_ANNOTATION = "specfleet.dev/drain"  # With "true", the pod serves on but asks its clients to reconnect.
# With "true", only a gateway can reach the pod. A stream that it brings from another pod then goes before new requests.
BEHIND_GATEWAY_ANNOTATION = "specfleet.dev/behind-gateway"


class Exit(IntEnum):
    """Why a runtime exited by itself. Its termination message is one sentence that names the cause."""

    CRASHED = 1
    UNAVAILABLE = 69  # The hub or store could not be reached. The revision is not at fault, so a retry may help.
    NODE_FAULT = 71  # The node's GPU or driver is missing, busy or broken. The pod may run on another node.
    DISK_FULL = 73  # The cache has no room for the model.
    NEEDS_LARGER_POD = 75  # The pod's requests are too small for the model. The message is that of `PodSize`.
    MISCONFIGURED = 78  # A retry cannot help, as with an unknown model, a mismatched drafter or the wrong image.


@dataclass(frozen=True)
class PodSize:
    """The host memory and the disk that a pod should request."""

    memory_gib: int = 1
    disk_gib: int = 1

    @property
    def message(self) -> str:
        return f"The model needs {self.memory_gib}Gi of memory and {self.disk_gib}Gi of disk."

    @classmethod
    def from_message(cls, message: str) -> "PodSize | None":
        match = re.fullmatch(r"The model needs ([0-9]{1,6})Gi of memory and ([0-9]{1,6})Gi of disk\.", message)
        return cls(int(match[1]), int(match[2])) if match else None

    def at_least(self, other: "PodSize") -> "PodSize":
        return PodSize(max(self.memory_gib, other.memory_gib), max(self.disk_gib, other.disk_gib))


class StartError(Exception):
    """The runtime cannot start, for a reason that fits in one sentence."""

    def __init__(self, message: str, code: Exit = Exit.MISCONFIGURED) -> None:
        super().__init__(message, code)
        self.message = message
        self.code = code

    def __str__(self) -> str:
        return self.message


class NodeError(StartError):
    """The cause lies in this machine. The operator then tries the pod on another node, and rejects no revision."""

    def __init__(self, message: str, code: Exit = Exit.NODE_FAULT) -> None:
        super().__init__(message, code)
