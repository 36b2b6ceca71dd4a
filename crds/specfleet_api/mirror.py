"""What a gateway reports about the requests that it mirrors to a canary. It is part of the gateway's `/stats`."""

from dataclasses import dataclass, field
from enum import StrEnum

from specfleet_api.refusals import KeyStats


class PairOutcome(StrEnum):
    """How a pair ended. A pair is a client's request to a stable pod, and its copy to the canary."""

    # The stable pod answered, and the canary did this.
    SAME = "same"
    DIFFERENT = "different"
    REFUSED = "refused"  # It gave a 4xx status that has no outcome of its own.
    NOT_FOUND = "not_found"  # It gave 404, for the model's name or for the endpoint.
    SHED = "shed"  # It gave 429.
    FAILED = "failed"  # It gave a 5xx status, or its response broke off.
    HUNG = "hung"

    # The canary answered, and the stable pod did this.
    STABLE_SHED = "stable_shed"
    STABLE_FAILED = "stable_failed"

    # Such a pair says nothing, as when the client left or both revisions refused the request.
    UNCOMPARED = "uncompared"


@dataclass
class MirrorStats:
    revision: str
    run: str  # The counters only grow for as long as this stays the same. No two gateways share one.
    started: int = 0  # The copies that were sent.
    outcomes: dict[str, int] = field(default_factory=dict)  # By PairOutcome.
    silent_seconds: float = 0.0  # For how long the canary has owed a response that stable has given, and sent nothing.


@dataclass
class GatewayStats(KeyStats):
    mirror: MirrorStats | None = None  # None unless its routes have a mirror, and from a gateway that cannot mirror.
