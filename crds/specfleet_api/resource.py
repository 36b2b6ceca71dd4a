"""The SpeculativeDeployment's spec: the one definition that the CRD and the reference page are generated from."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from specfleet_api.settings import DEFAULT_MIN_ACCEPTANCE, MAX_K, CacheType, DrafterType, Weights
from specfleet_api.units import Duration, Percent, Size

GROUP = "specfleet.dev"
VERSION = "v1alpha1"
KIND = "SpeculativeDeployment"
PLURAL = "speculativedeployments"
RETRY_ANNOTATION = "specfleet.dev/retry"
CONTAINER = "runtime"

# A revision is the hash of these fields as the user wrote them. The CRD gives none of them a default, because the API
# server would write it into stored objects, and a release that added one would then roll out every deployment.
REVISION_FIELDS = (
    *("gpus", "image", "model", "speculation.drafters", "maxQueue"),
    *("resources", "podTemplate", "apiKeySecretRef", "tlsSecretRef"),
)

# These become command-line arguments, where Kubernetes would expand `$(NAME)` and a leading `-` would read as a flag.
Checkpoint = Annotated[str, Field(max_length=512, pattern=r"^[A-Za-z0-9_/][A-Za-z0-9_./+=-]*$")]
ServedName = Annotated[str, Field(max_length=253, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./:@+-]*$")]
Commit = Annotated[str, Field(max_length=128, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./-]*$")]
ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")]
# Untyped, because Kubernetes' int-or-string would refuse `cpu: 0.5`, which a pod accepts.
QUANTITY: dict[str, Any] = {"x-kubernetes-preserve-unknown-fields": True}
Quantity = Annotated[
    Any, WithJsonSchema(QUANTITY | {"pattern": r"^[0-9]*\.?[0-9]+([KMGTPE]i|[numkMGTPE]|[eE][0-9]+)?$"})
]


def rules(*checks: tuple[str, str]) -> dict[str, Any]:
    """CEL rules for the API server to enforce, each with the message that it gives."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in checks]}


POSITIVE = rules(("duration(self) > duration('0s')", "must be longer than zero"))
NOT_NEGATIVE = rules(("type(self) == string || self >= 0", "must not be negative"))


class Part(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, use_attribute_docstrings=True, protected_namespaces=()
    )


def default(value: Any, **constraints: Any) -> Any:
    """A default, written as a user would write it."""
    return Field(default=value, validate_default=True, **constraints)


class Secret(Part):
    name: ObjectName
    """A Secret in the resource's namespace."""


class SecretKey(Secret):
    key: str = Field(max_length=253, pattern=r"^[-._A-Za-z0-9]+$")
    """The entry that holds the value."""


class KvCache(Part):
    dtype: CacheType = "fp8"
    """How keys and values are stored."""
    size: Size | None = Field(default=None, json_schema_extra=NOT_NEGATIVE)
    """The cache's size in each pod. Unless given, it is sized from memory."""
    swap_size: Size | None = Field(default=None, json_schema_extra=NOT_NEGATIVE)
    """Host memory that preempted requests swap to; 0 recomputes them. Unless given, 4Gi on a GPU and 0 on CPU."""


class Model(Part):
    name: Checkpoint
    """A Hugging Face hub name, or a path in a mounted volume."""
    revision: Commit | None = None
    """A hub commit. Unless given, later pods are pinned to the commit that the revision's first pod loaded."""
    served_names: list[ServedName] = Field(default=[], max_length=32)
    """More names for a request's `model`. The resource's name always works, as does a request with no model."""
    weights: Weights = "checkpoint"
    """`checkpoint` keeps the weights as stored; `fp8` quantises them on loading."""
    kv_cache: KvCache = default({})
    """The paged cache of keys and values."""
    max_context: int | None = Field(default=None, ge=2, le=2**24)
    """The most tokens in a prompt and its answer together. Unless given, the model's own limit."""
    hub_token_secret_ref: SecretKey | None = None
    """A Hugging Face token, for gated and private models."""
    cache_claim: ObjectName | None = None
    """A PersistentVolumeClaim for downloads and compiled kernels. Pods on several nodes need it ReadWriteMany."""


class Drafter(Part):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("self.type == 'suffix' || has(self.name)", "a drafter of type model, medusa or eagle3 needs a name"),
            (
                "self.type != 'suffix' || !(has(self.name) || has(self.revision))",
                "a drafter of type suffix takes no name or revision",
            ),
        )
    )

    type: DrafterType
    """`suffix` looks up repeats; `model` is a small model with the same tokenizer; `medusa` and `eagle3` are heads."""
    name: Checkpoint | None = None
    """The draft model or heads: a hub name, or a path in a mounted volume."""
    revision: Commit | None = None
    """Their commit on the hub."""


class Speculation(Part):
    drafters: list[Drafter] = default([{"type": "suffix"}], min_length=1, max_length=4)
    """What proposes tokens. To turn speculation off, set `allowedK: [0]`."""
    allowed_k: list[Annotated[int, Field(ge=0, le=MAX_K)]] = Field(
        default=[0, 1, 3, 5],
        min_length=1,
        max_length=MAX_K + 1,
        json_schema_extra=rules(
            ("size(self) == 1 || 0 in self", "several values must include 0"),
            ("self.all(k, self.exists_one(j, j == k))", "values must not repeat"),
        ),
    )
    """The ceilings on draft depth that the operator may choose from. One value pins K; several must include 0."""
    min_acceptance: float = Field(default=DEFAULT_MIN_ACCEPTANCE, ge=0, le=1)
    """Under this acceptance, a request drafts one token deep at most, and the fleet's K comes down."""


class LatencyObjective(Part):
    percentile: float = Field(default=99, ge=50, lt=100)
    """The percentage of samples that must be within the limit."""
    limit: Duration = Field(json_schema_extra=POSITIVE)
    """The longest acceptable time."""


class Slo(Part):
    time_per_token: LatencyObjective | None = None
    """The gap between deliveries to a client, shared among the tokens in each. Pods plan their steps within it."""
    time_to_first_token: LatencyObjective | None = None
    """From a request's arrival to its first token."""
    request_latency: LatencyObjective | None = None
    """From a request's arrival to its last token."""
    error_rate: Percent | None = None
    """The share of requests that may fail. 4xx, 429 and cancellations do not count."""
    on_breach: Literal["Rollback", "Pause", "Observe"] = "Rollback"
    """`Rollback` rejects the revision; `Pause` takes it out of traffic and keeps its pods; `Observe` only reports."""


class SyntheticProbes(Part):
    prompts: list[Annotated[str, Field(min_length=1, max_length=2000)]] = Field(
        default=["Here is a short history of the printing press.", "def merge_sort(items):"],
        min_length=1,
        max_length=10,
    )
    """Texts to complete, in turn. They are visible in the Job."""
    max_tokens: int = Field(default=64, ge=2, le=4096)
    """The length of each answer."""
    after: Duration = default("15s")
    """How long a ready canary goes without traffic before they start."""


class Rollout(Part):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "self.?maxSurge.orValue(1) + self.?maxUnavailable.orValue(0) > 0",
                "maxSurge and maxUnavailable cannot both be 0",
            )
        )
    )

    steps: list[Annotated[int, Field(ge=1, le=100)]] = Field(
        default=[10, 50, 100],
        min_length=1,
        max_length=20,
        json_schema_extra=rules(("self.isSorted()", "steps must not decrease")),
    )
    """The canary's percentage of traffic at each step, rounded to whole pods. It is promoted after the last."""
    step_duration: Duration = default("60s")
    """How long each step is watched, from when its pods are ready."""
    max_surge: int = Field(default=1, ge=0, le=1000)
    """How many pods may run above `replicas`. Pods kept warm count."""
    max_unavailable: int = Field(default=0, ge=0, le=1000)
    """How many pods short of `replicas` a rollout may leave the Service."""
    progress_deadline: Duration = default("30m", json_schema_extra=POSITIVE)
    """How long to wait for the next pod to turn ready before reporting `Stalled`."""
    keep_warm: Duration = default("10m")
    """How long the previous revision's pods stay loaded after a promotion, out of traffic."""
    watch_window: Duration = default("1h")
    """For how much time with traffic a promoted revision can still be rolled back."""
    drain_timeout: Duration = default("5m")
    """How long a pod that has left the Service may take to finish its requests."""
    name_grace: Duration = default("10m")
    """For how long a request holds back a revision that drops its model name, or turns TLS on or off. `0s`: never."""
    probes: SyntheticProbes | None = None
    """Synthetic requests for a canary that gets no traffic. `{}` turns them on."""


class DisruptionBudget(Part):
    enabled: bool = True
    """Turn it off if you have your own: Kubernetes evicts no pod that two budgets cover."""
    max_unavailable: int = Field(default=1, ge=0, le=1000)
    """How many serving pods node drains may take at once."""


class Resources(Part):
    requests: dict[str, Quantity] = {}
    """As in a container."""
    limits: dict[str, Quantity] = {}
    """As in a container. `gpus` sets the GPU limit. On CPU, threads follow the `cpu` limit."""


class Spec(Part):
    replicas: int = Field(default=1, ge=0, le=1000)
    """How many pods serve."""
    gpus: int = Field(
        default=1, ge=0, json_schema_extra=rules(("self <= 1", "the runtime uses one GPU a pod: set gpus to 0 or 1"))
    )
    """GPUs in each pod: 1, or 0 to run on CPU."""
    image: str | None = Field(default=None, max_length=512, pattern=r"^\S+$")
    """The runtime's image. Unless given, the chart's, for CUDA or CPU as `gpus` says."""
    model: Model
    """What to serve."""
    speculation: Speculation = default({})
    """How to draft."""
    max_queue: int | None = Field(default=None, ge=1, le=2**20)
    """How many requests may wait in each pod before it answers 429. Unless given, 256."""
    slo: Slo = default({})
    """What a revision must meet. With no objective, a canary is judged against the stable revision alone."""
    rollout: Rollout = default({})
    """How a new revision takes over."""
    disruption_budget: DisruptionBudget = default({})
    """The PodDisruptionBudget over the serving pods."""
    api_key_secret_ref: SecretKey | None = None
    """Bearer keys, one a line or between commas, of which a request must give one. Unless given, none is needed."""
    tls_secret_ref: Secret | None = None
    """A `kubernetes.io/tls` Secret for the `http` and `grpc` ports. A renewal reaches running pods."""
    resources: Resources = default({})
    """The runtime container's requests and limits."""
    pod_template: dict[str, Any] = {}
    """A pod template, applied last by strategic merge. Specfleet's container is `runtime`."""
