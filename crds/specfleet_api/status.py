"""The SpeculativeDeployment's status. It is also all that the operator remembers of a rollout across a restart.

The string under each field is its description in the CRD. A field is stored under its name in camel case, unless it
has an explicit alias.
"""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from specfleet_api.base import ApiModel
from specfleet_api.commands import CommandVerb
from specfleet_api.sections.draft_pool import PoolStatus
from specfleet_api.sections.gateway import GatewayStatus
from specfleet_api.sections.golden import GoldenStatus
from specfleet_api.sections.learning import LearningStatus
from specfleet_api.units import Timestamp

Phase = Literal["Waiting", "Analysing", "Paused", "Watching"]
Outcome = Literal["Promoted", "RolledBack", "Superseded"]

# Raise this for any change that an earlier release would misread, and keep reading the earlier formats. A new optional
# field that can safely be lost needs no new format.
CURRENT_FORMAT = 2


class NewerFormatError(Exception):
    """A later release stored the object, so this release must neither act on it nor overwrite it."""


class VersionedObject(ApiModel):
    """The base of everything that is stored in the cluster, and so may be read by another release."""

    format: int = CURRENT_FORMAT
    """The version of this layout. An operator leaves alone a deployment whose format is newer than its own."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_newer_format(cls, data: Any) -> Any:
        stored_format = data.get("format") if isinstance(data, dict) else None
        if isinstance(stored_format, int) and stored_format > CURRENT_FORMAT:
            raise NewerFormatError(
                f"A later release of Specfleet wrote this deployment's {cls.__name__} in format {stored_format}, "
                f"and this one reads up to format {CURRENT_FORMAT}. Upgrade it."
            )
        return data

    @field_validator("format")
    @classmethod
    def _as_current_format(cls, _: int) -> int:
        """Format 2 only adds optional fields to format 1, so reading an object converts it.

        The format therefore never counts as a change, and a stored object keeps its own until it is next written.
        """
        return CURRENT_FORMAT


class Condition(ApiModel):
    type: str
    """`Ready`, `Reconciling`, `Stalled`, `Available`, `SLOMet`, `Outdated`, `PoolReady`,
    `GatewayReady`, `GoldenPassed`, `GpuDegraded` or `Unprotected`."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition is true."""
    reason: str = ""
    """The reason, as one word that the runbook explains."""
    message: str = ""
    """The details, with figures."""
    observed_generation: int | None = None
    """The generation that it describes."""
    last_transition_time: Timestamp | None = None
    """When `status` last changed."""


class Cause(ApiModel):
    reason: str
    """The reason, as one word that the runbook explains."""
    message: str
    """The details, with figures."""


class RolloutResult(Cause):
    revision: str
    """The revision that was rolled out."""
    outcome: Outcome
    """How its rollout ended. A revision that was rolled back stays rejected."""
    time: Timestamp
    """When it ended."""
    changed_fields: list[str] | None = None
    """The fields of the spec in which it differed from the stable revision."""
    seconds_to_decide: float | None = None
    """For a breach, the time from its first evidence to the rollback."""
    seconds_to_recover: float | None = None
    """The time from the rollback until the stable revision alone served, at full size."""


class LastDecision(Cause):
    time: Timestamp
    """When it was made."""


class CommandReceipt(ApiModel):
    verb: CommandVerb = Field(alias="order")
    """The command that was given."""
    token: str
    """A digest of the annotation's value, so that each value is acted on once."""
    revision: str | None = None
    """The revision that the command named."""
    outcome: Literal["Done", "Refused"]
    """Whether it was carried out."""
    message: str
    """What happened, or why it was refused."""
    time: Timestamp
    """When it was handled."""


class KPin(ApiModel):
    k: int
    """The K that every revision gets."""
    until: Timestamp
    """When the operator starts to choose K again."""
    k_before: int
    """The K that the stable revision then goes back to."""


class NodeRetry(Cause):
    node: str
    """The node on which the breach was seen."""
    onset: Timestamp
    """When the evidence of that breach began."""


class FaultyNode(ApiModel):
    node: str
    """The node whose GPU, driver, disk or memory failed a pod."""
    revision: str
    """The revision or draft pool whose pods avoid it."""
    message: str
    """The pod's error message."""
    time: Timestamp
    """When it last failed. The entry is removed an hour later."""
    since: Timestamp | None = None
    """When it first failed."""
    failures: int = 1
    """How often it has failed."""
    barred: bool = True
    """Whether new pods avoid it. False while it is tried again, because no other node has room."""


class ModelNeeds(ApiModel):
    revision: str
    """The revision or draft pool whose pod reported this."""
    memory_gib: int
    """The memory that its pods request, in GiB, unless `resources` says otherwise."""
    disk_gib: int
    """The ephemeral storage that its pods request, in GiB, if the cache is an `emptyDir`."""


class RefusalBaseline(ApiModel):
    max_context: int
    """Its longest context, in tokens."""
    tokenizer: str = ""
    """A digest of its vocabulary."""
    served_names: list[str] = Field(default=[])
    """The model names that it serves."""
    answers_per_second: float = 0
    """The requests that it completed each second when the rollout began."""
    shares: dict[str, float] | None = None
    """The highest share of requests that it was seen to refuse, by cause. Absent if its runtime does not report it."""
    peak_rates: dict[str, float] = Field(default={})
    """The most requests a second that it was seen to refuse, by cause."""
    max_queue: int | None = None
    """How many requests may wait in each of its pods."""
    needs_key: bool | None = None
    """Whether it asks for an API key."""
    keys: list[str] = Field(default=[])
    """The fingerprints of its API keys."""


class MirroredAnswers(ApiModel):
    compared: int = Field(ge=1)
    """The mirrored requests that both revisions answered."""
    different: int
    """Those whose answers differed."""


class RolloutProgress(ApiModel):
    # The operator's decision reads and writes the six flags (unchecked, probing, paused, forced, breach_accepted and
    # lockout_accepted) only through specfleet_operator.decide.progress, which names their combinations.

    revision: str
    """The canary, or the promoted revision that is still watched."""
    changed_fields: list[str] | None = None
    """The fields of the spec in which it differs from the revision that it replaces."""
    phase: Phase = "Waiting"
    """`Waiting` for pods, `Analysing` a step, `Paused` by a breach, or `Watching` after promotion."""
    since: Timestamp
    """When the phase's clock started."""
    step: int = 0
    """An index into `spec.rollout.steps`, or into their default."""
    began_mirrored: bool = False
    """Whether its first step was 0. The default steps follow this, so that they stay the same throughout."""
    mirrored_answers: MirroredAnswers | None = None
    """How its answers compared with the stable revision's at a step of 0. It is set when that step ends."""
    silent_since: Timestamp | None = None
    """When its pods first stopped responding in this step, having responded before. Their node may have died."""
    ready_replicas: int = 0
    """The most replicas that have been ready at once."""
    traffic_percent: int = 0
    """The revision's real share of the Service's pods or, behind a gateway, of the requests."""
    unchecked: bool = False
    """Whether it has yet to pass the golden check, and so gets no traffic."""
    hold: Cause | None = None
    """Why the rollout cannot advance."""
    paused: bool = False
    """Whether a user has paused it."""
    stopped_at: Timestamp | None = None
    """When a hold or a pause stopped the phase's clock."""
    forced: bool = False
    """Whether a user has asked for its promotion, which waits only for a ready pod."""
    breach_accepted: bool = False
    """Whether that promotion overrides a breach, so that no watch window follows."""
    lockout_accepted: bool = False
    """Whether a user asked for its promotion, and so accepted that it drops a key or a model name."""
    node_retry: NodeRetry | None = Field(default=None, alias="doubt")
    """A breach that was seen on one node only. The revision is being tried on another."""
    refusal_baseline: RefusalBaseline | None = None
    """Which requests the revision that it replaces accepts and refuses."""
    dropped_keys: list[str] = Field(default=[])
    """The fingerprints of that revision's API keys that this one lacks."""
    probing: bool = False
    """Whether it is sent synthetic probes."""
    evidence_since: Timestamp
    """Samples from before this time are not analysed."""
    had_traffic: bool = False
    """Whether the revision has served any request that can be analysed."""
    capacity: int = 0
    """How many replicas served before the rollout."""
    k: int
    """The canary's K: the most tokens that a draft may look ahead."""
    k_changed_at: Timestamp | None = None
    """When its K last changed."""
    k_limit: int | None = None
    """An upper bound on its K, set when the cost of drafts explained a breach."""
    watched_seconds: int = 0
    """How much of the watch window has passed."""


class PrecisionStatus(ApiModel):
    device: str
    """`cpu`, or the GPU's name."""
    weights: str
    """The data type of the weights."""
    activations: str | None = None
    """The data type of the inputs of matrix products."""
    kv_cache: str
    """The data type of the KV cache."""


class Status(VersionedObject):
    observed_generation: int = -1
    """The generation that this status describes."""
    conditions: list[Condition] = Field(
        default=[], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """The state, as kstatus and `kubectl wait` read it."""
    k: int | None = None
    """The stable revision's K: the most tokens that a draft may look ahead."""
    k_changed_at: Timestamp | None = None
    """When that K last changed."""
    acceptance_rate: float | None = None
    """How often a draft's first token was right, when there was last enough traffic to tell."""
    acceptance_probes: int | None = None
    """How many sampled drafts that figure rests on."""
    speedup: float | None = None
    """How many times as fast as at K = 0 the stable revision decoded, over the last five minutes that had traffic."""
    device_hours_saved: float | None = None
    """The time that speculation has saved this deployment's GPUs, or its pods if they have none."""
    speedup_measured_at: Timestamp | None = None
    """When those two figures were last brought up to date."""
    learning: LearningStatus | None = None
    """The learned drafter, for as long as `speculation.learning` is set."""
    precision: PrecisionStatus | None = None
    """The device and data types that the stable revision's pods run with."""
    stable_revision: str | None = None
    """The revision that was last promoted."""
    canary_revision: str | None = None
    """The revision that is being rolled out."""
    previous_revision: str | None = None
    """The revision that a breach in the watch window rolls back to."""
    latest_revision: str | None = None
    """The revision that the spec describes."""
    rollout: RolloutProgress | None = None
    """The rollout under way."""
    warm_until: Timestamp | None = None
    """When the previous revision's pods are deleted."""
    replicas: int = 0
    """Replicas that serve or are meant to."""
    ready_replicas: int = 0
    """Replicas in the Service whose pods are all ready."""
    scraped_replicas: int = 0
    """How many of those have readable statistics."""
    observed_replicas: int | None = None
    """`spec.replicas` as last seen."""
    held_replicas: int | None = None
    """The stable revision's size, while a scale-down that came with a new revision waits for its promotion."""
    selector: str | None = None
    """The labels of one pod in each serving replica, for the scale subresource."""
    service_name: str | None = None
    """The Service's name. It is the resource's, unless that is not valid for a Service."""
    pools: list[PoolStatus] = Field(default=[])
    """The draft pools. There are two during a rollout that changes the pool."""
    faulty_nodes: list[FaultyNode] = Field(default=[])
    """Nodes that new pods avoid, newest first."""
    needs: list[ModelNeeds] = Field(default=[])
    """What the models need that do not fit in the smallest pod."""
    gateway: GatewayStatus | None = None
    """The gateway, for as long as any of it exists."""
    golden: GoldenStatus | None = None
    """The stable revision's latest golden check."""
    last_decision: LastDecision | None = None
    """The latest event that recorded a decision, kept after Kubernetes has expired it."""
    pin: KPin | None = None
    """A K that a user has pinned."""
    receipts: list[CommandReceipt] = Field(default=[], alias="orders")
    """The result of the last plugin command of each kind, newest first."""
    history: list[RolloutResult] = Field(default=[])
    """How recent rollouts ended, newest first."""

    def condition(self, condition_type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == condition_type), None)

    def receipt(self, verb: CommandVerb) -> CommandReceipt | None:
        return next((receipt for receipt in self.receipts if receipt.verb == verb), None)

    @property
    def retry_token(self) -> str | None:
        receipt = self.receipt("retry")
        return receipt.token if receipt and receipt.outcome == "Done" else None

    def revision_for_command(self, verb: CommandVerb) -> str | None:
        """The revision that a command with this verb must name, or else be refused as outdated."""
        if verb == "retry":
            return self.latest_revision
        if verb == "pin-k":
            return self.stable_revision or self.canary_revision
        return self.canary_revision or self.stable_revision

    def results_with(self, outcome: Outcome) -> list[RolloutResult]:
        return [result for result in self.history if result.outcome == outcome]

    def rejection(self, revision: str) -> RolloutResult | None:
        return next((result for result in self.results_with("RolledBack") if result.revision == revision), None)
