"""The SpeculativeDeployment's spec. The CRD and the reference page are generated from these classes.

The string under each field is its description there. After an edit, run `python -m specfleet_api.generate`.
"""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from specfleet_api.base import (
    INT8_SETS_ACTIVATIONS,
    NOT_NEGATIVE,
    POSITIVE_DURATION,
    TOKENS_COVER_SEQS,
    ApiModel,
    BatchedTokenCount,
    GpuCount,
    HttpUrl,
    HubCommit,
    ModelName,
    ObjectName,
    RankCount,
    ResourceRequirements,
    SecretKeyRef,
    SecretRef,
    SeqCount,
    ServedName,
    StageCount,
    cel_rules,
    parsed_default,
)
from specfleet_api.origins import ORIGIN_PATTERN
from specfleet_api.sections.draft_pool import DraftPoolSpec
from specfleet_api.sections.gateway import GatewaySpec
from specfleet_api.sections.golden import GoldenSpec
from specfleet_api.sections.learning import LearningSpec
from specfleet_api.settings import (
    CHECKPOINT_DRAFTER_TYPES,
    DEFAULT_MIN_ACCEPTANCE,
    MAX_DRAFTERS,
    MAX_K,
    WEIGHTLESS_DRAFTER_TYPES,
    Activations,
    CacheType,
    DrafterType,
    Weights,
)
from specfleet_api.units import ByteSize, Duration, Percent

GROUP = "specfleet.dev"
VERSION = "v1alpha1"
KIND = "SpeculativeDeployment"
PLURAL = "speculativedeployments"
RETRY_ANNOTATION = "specfleet.dev/retry"
RUNTIME_CONTAINER = "runtime"

# A revision is the hash of these fields as the user wrote them. The CRD gives none of them a default, because the API
# server would write it into stored objects, and a release that added one would then roll out every deployment.
REVISION_FIELDS = (
    "gpus",
    "image",
    "model",
    "speculation.drafters",
    "maxNumSeqs",
    "maxNumBatchedTokens",
    "maxQueue",
    "tensorParallel",
    "pipelineParallel",
    *(f"speculation.pool.{field.alias}" for name, field in DraftPoolSpec.model_fields.items() if name != "replicas"),
    "resources",
    "podTemplate",
    "apiKeySecretRef",
    "tlsSecretRef",
    "allowedOrigins",
    "telemetry",
)


class KvCacheOptions(ApiModel):
    dtype: CacheType | None = None
    """The data type in which keys and values are stored. Defaults to `fp8`, or with `int8` weights to `int8`, which
    needs `gpus: 0`."""
    size: ByteSize | None = Field(default=None, json_schema_extra=NOT_NEGATIVE)
    """The size of the KV cache in each rank. By default it is sized from the free memory."""
    swap_size: ByteSize | None = Field(default=None, json_schema_extra=NOT_NEGATIVE)
    """The host memory that preempted requests are swapped to. With 0 they are recomputed instead. Defaults to 4Gi on a
    GPU and 0 on CPU."""


class ModelSpec(ApiModel):
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            ("has(self.adapter) || !has(self.adapterRevision)", "adapterRevision needs an adapter"),
            INT8_SETS_ACTIVATIONS,
        )
    )

    name: ModelName
    """A Hugging Face hub name, a path in a mounted volume, `s3://BUCKET/FOLDER` or `oci://REGISTRY/REPOSITORY:TAG`."""
    revision: HubCommit | None = None
    """The model's commit on the hub or in its store. Without it, later pods are pinned to what the first loaded."""
    adapter: ModelName | None = None
    """A PEFT LoRA adapter that is merged into the weights while loading. It is named as a model is."""
    adapter_revision: HubCommit | None = None
    """The adapter's commit. Without it, later pods are pinned as for `revision`."""
    served_names: list[ServedName] = Field(default=[], max_length=32)
    """More names that a request may give as its `model`. The resource's name always works, and so does giving none."""
    # It becomes one argument, which Linux limits to 128 KiB. A character may take four bytes.
    chat_template: str | None = Field(default=None, min_length=1, max_length=32_000)
    """A Jinja chat template to use instead of the model's: its text, or its path in a mounted volume."""
    weights: Weights = "checkpoint"
    """`checkpoint` keeps the weights as they are stored. `fp8` and `int8` quantise them while loading. `int8` rounds
    the activations too, and needs `gpus: 0` and an unquantised checkpoint."""
    activations: Activations | None = None
    """The inputs of matrix products. `fp8` needs FP8 weights. Defaults to what the checkpoint declares on a GPU that
    multiplies FP8, and to `bf16` elsewhere."""
    kv_cache: KvCacheOptions = parsed_default({})
    """The settings of the paged KV cache."""
    max_context: int | None = Field(default=None, ge=2, le=2**24)
    """The most tokens in a prompt and its response together. Defaults to the model's own limit."""
    hub_token_secret_ref: SecretKeyRef | None = None
    """A Hugging Face token, for gated and private models."""
    s3_secret_ref: SecretRef | None = Field(default=None, alias="s3SecretRef")
    """Credentials for every `s3://` name: `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, and if needed
    `AWS_ENDPOINT_URL`, `AWS_DEFAULT_REGION` and `AWS_SESSION_TOKEN`. Without it, the pod's own identity is used."""
    registry_secret_ref: SecretRef | None = None
    """Credentials for every `oci://` name: a `kubernetes.io/dockerconfigjson` Secret, as for pulling images."""
    cache_claim: ObjectName | None = None
    """A PersistentVolumeClaim that keeps downloads and compiled kernels. For pods on several nodes, it must be
    ReadWriteMany."""


class DrafterSpec(ApiModel):
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (
                f"self.type in {list(WEIGHTLESS_DRAFTER_TYPES)} || has(self.name)",
                f"a drafter of type {' or '.join(CHECKPOINT_DRAFTER_TYPES)} needs a name",
            ),
            (
                f"!(self.type in {list(WEIGHTLESS_DRAFTER_TYPES)}) || !(has(self.name) || has(self.revision))",
                f"a drafter of type {' or '.join(WEIGHTLESS_DRAFTER_TYPES)} takes no name or revision",
            ),
        )
    )

    type: DrafterType
    """`suffix` looks up repeated text. `model` is a small draft model with the same tokenizer. `mtp` is the
    model's own multi-token prediction layer. `medusa`, `eagle3`, `dflash` and `recurrent` are draft heads on the
    target model."""
    name: ModelName | None = None
    """The draft model or the heads, named as in `model.name`."""
    revision: HubCommit | None = None
    """The drafter's commit, as in `model.revision`."""


class SpeculationSpec(ApiModel):
    drafters: list[DrafterSpec] | None = Field(default=None, min_length=1, max_length=MAX_DRAFTERS)
    """The drafters that propose draft tokens. Defaults to `suffix`, and `mtp` too if the model's files have such a
    layer and there is no pipeline. To turn speculation off, set `allowedK: [0]`."""
    allowed_k: list[Annotated[int, Field(ge=0, le=MAX_K)]] = Field(
        default=[0, 1, 3, 5],
        min_length=1,
        max_length=MAX_K + 1,
        json_schema_extra=cel_rules(
            ("size(self) == 1 || 0 in self", "several values must include 0"),
            ("self.all(k, self.exists_one(j, j == k))", "values must not repeat"),
        ),
    )
    """The values of K, the maximum draft depth, that the operator may choose from. A single value pins K. Several
    values must include 0."""
    min_acceptance: float = Field(default=DEFAULT_MIN_ACCEPTANCE, ge=0, le=1)
    """Below this acceptance rate, a request drafts at most one token ahead, and the operator lowers K."""
    pool: DraftPoolSpec | None = None
    """A draft model on pods of its own, used as well as `drafters`. While it is down, the target model goes on serving
    the same responses."""
    learning: LearningSpec | None = None
    """With `{}`, one replica learns a drafter from live traffic whenever that pays, and all replicas use it. The
    drafter holds traces of users' text. Adding or removing this restarts no pod, and changes no response."""


class LatencyObjective(ApiModel):
    percentile: float = Field(default=99, ge=50, lt=100)
    """The percentage of samples that must be within the limit."""
    limit: Duration = Field(json_schema_extra=POSITIVE_DURATION)
    """The longest acceptable time."""


class SloSpec(ApiModel):
    time_per_token: LatencyObjective | None = None
    """The time between two chunks of a response, divided by the tokens in the chunk. Pods size their steps to fit."""
    time_to_first_token: LatencyObjective | None = None
    """The time from a request's arrival to its first token. It also turns on admission control: see `onOverload`."""
    request_latency: LatencyObjective | None = None
    """The time from a request's arrival to its last token."""
    error_rate: Percent | None = None
    """The share of requests that may fail. Cancellations and 4xx responses, including 429, do not count."""
    on_breach: Literal["Rollback", "Pause", "Observe"] = "Rollback"
    """`Rollback` rejects a revision that breaches the SLO. `Pause` takes it out of traffic and keeps its pods.
    `Observe` only reports the breach."""
    on_overload: Literal["Shed", "Queue"] = "Shed"
    """`Shed` responds with 429 to a request that would miss `timeToFirstToken` because of other requests. `Queue`
    serves it late."""


class SyntheticProbesSpec(ApiModel):
    prompts: list[Annotated[str, Field(min_length=1, max_length=2000)]] = Field(
        default=["Here is a short history of the printing press.", "def merge_sort(items):"],
        min_length=1,
        max_length=10,
    )
    """The prompts to send, in turn. Anyone who can read the Job can see them."""
    max_tokens: int = Field(default=64, ge=2, le=4096)
    """The number of tokens in each response."""
    after: Duration = parsed_default("15s")
    """How long a ready canary goes without traffic before the probes start."""


class RolloutSpec(ApiModel):
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (
                "self.?maxSurge.orValue(1) + self.?maxUnavailable.orValue(0) > 0",
                "maxSurge and maxUnavailable cannot both be 0",
            )
        )
    )

    steps: list[Annotated[int, Field(ge=0, le=100)]] | None = Field(
        default=None,
        min_length=1,
        max_length=20,
        json_schema_extra=cel_rules(("self.isSorted()", "steps must not decrease")),
    )
    """The canary's percentage of the traffic at each step. Without a gateway, it is rounded to whole pods. At a step
    of 0, which needs a gateway, it gets only copies of requests. Defaults to `[0, 10, 50, 100]` with a gateway, and to
    `[10, 50, 100]` without."""
    step_duration: Duration = parsed_default("60s")
    """How long each step is analysed, from the time that its pods are ready."""
    max_surge: int = Field(default=1, ge=0, le=1000)
    """How many replicas may run above `replicas`. Replicas that are kept warm count, and draft pools do not."""
    max_unavailable: int = Field(default=0, ge=0, le=1000)
    """How many replicas fewer than `replicas` may serve during a rollout."""
    progress_deadline: Duration = parsed_default("30m", json_schema_extra=POSITIVE_DURATION)
    """How long to wait for the next pod to get a node and become ready before reporting `Stalled`."""
    keep_warm: Duration = parsed_default("10m")
    """How long the previous revision's pods stay loaded, without traffic, after a promotion."""
    watch_window: Duration = parsed_default("1h")
    """How long a breach still rolls back a promoted revision. Only time with traffic counts."""
    drain_timeout: Duration = parsed_default("5m")
    """How long a pod that has left the Service may take to finish its requests."""
    name_grace: Duration = parsed_default("10m")
    """A revision that drops a model name or an API key, or switches TLS, is held for this long after the last request
    that it would lock out. `0s` turns that off."""
    probes: SyntheticProbesSpec | None = None
    """Synthetic requests for a canary that gets no traffic. `{}` turns them on."""


class DisruptionBudgetSpec(ApiModel):
    enabled: bool = True
    """Whether the operator creates it. Turn it off if you have your own, because Kubernetes evicts no pod that two
    budgets cover."""
    max_unavailable: int = Field(default=1, ge=0, le=1000)
    """How many serving replicas node drains may evict at once."""


class NetworkPolicySpec(ApiModel):
    enabled: bool = True
    """Whether the operator creates them. They admit only the deployment's pods, the operator and the chart's scrapers.
    Turn them off to use your own."""


class TelemetrySpec(ApiModel):
    otlp_endpoint: HttpUrl | None = None
    """The base URL of an OTLP collector, such as `http://collector.observability:4318`."""
    otlp_protocol: Literal["http/protobuf", "grpc"] | None = None
    """The protocol that the collector speaks at that URL. Defaults to `http/protobuf`."""
    headers_secret_ref: SecretKeyRef | None = None
    """Headers to send to the collector, written as `name=value,name=value`."""
    trace_ratio: float | None = Field(default=None, ge=0, le=1)
    """The share of new traces that is sampled, by default all. A request with a `traceparent` follows its caller."""
    risk_score: bool = True
    """Whether each response gets a hallucination-risk score."""


class Spec(ApiModel):
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (
                "!has(self.tensorParallel) || self.?gpus.orValue(1) in [0, self.tensorParallel]",
                "each GPU is a rank: set gpus instead of tensorParallel, or set gpus to 0",
            ),
            (
                "self.?pipelineParallel.orValue(1) == 1 || !has(self.speculation) || !has(self.speculation.drafters)"
                " || self.speculation.drafters.all(d, !(d.type in ['medusa', 'eagle3', 'mtp', 'dflash', 'recurrent']))",
                "recurrent, mtp, dflash, medusa and eagle3 drafters do not work with pipelineParallel above 1",
            ),
            (
                "has(self.gateway) || !has(self.rollout) || !has(self.rollout.steps) || !(0 in self.rollout.steps)",
                "a step of 0 in rollout.steps needs a gateway, which mirrors the requests",
            ),
            (
                "self.?model.?weights.orValue('') != 'int8' || self.?gpus.orValue(1) == 0",
                "int8 weights run only on CPU: set model.weights to fp8, or gpus to 0",
            ),
            (
                "self.?model.?kvCache.?dtype.orValue('') != 'int8' || self.?gpus.orValue(1) == 0",
                "an int8 KV cache runs only on CPU: set model.kvCache.dtype to fp8, or gpus to 0",
            ),
            (
                "self.?speculation.?pool.?model.?weights.orValue('') != 'int8'"
                " || self.speculation.pool.?gpus.orValue(self.?gpus.orValue(1)) == 0",
                "int8 weights run only on CPU: set the pool's model.weights to fp8, or its gpus to 0",
            ),
            TOKENS_COVER_SEQS,
        )
    )

    replicas: int = Field(default=1, ge=0, le=1000)
    """The number of copies of the model that serve. Each has one pod for each pipeline stage."""
    gpus: GpuCount = 1
    """The GPUs in each pod. More than one uses tensor parallelism, and 0 runs on CPU."""
    tensor_parallel: RankCount | None = None
    """The tensor-parallel ranks in each pod, for use with `gpus: 0`. Defaults to one for each GPU, and to 1 on CPU."""
    pipeline_parallel: StageCount = 1
    """The pipeline stages in each replica. Each is a pod, and they start, restart, roll out and drain together."""
    image: str | None = Field(default=None, max_length=512, pattern=r"^\S+$")
    """The runtime's image. Defaults to the chart's CUDA image or, with `gpus: 0`, its CPU image."""
    model: ModelSpec
    """The model to serve."""
    speculation: SpeculationSpec = parsed_default({})
    """The settings of speculative decoding."""
    max_num_seqs: SeqCount | None = None
    """The most responses that a replica generates at once. Defaults to 512 on a GPU, or 128 if it has under 32Gi, and
    to 32 on CPU."""
    max_num_batched_tokens: BatchedTokenCount | None = None
    """The most tokens in one step, draft tokens included. Defaults to 2048 on a GPU and 96 on CPU, and grows with a
    higher `maxNumSeqs`."""
    max_queue: int | None = Field(default=None, ge=1, le=2**20)
    """How many requests may wait in each pod before it responds with 429. Defaults to twice `maxNumSeqs`, and to
    at least 256."""
    slo: SloSpec = parsed_default({})
    """The objectives that a revision must meet. Without any, a canary is only compared with the stable revision."""
    rollout: RolloutSpec = parsed_default({})
    """How a new revision replaces the stable one."""
    disruption_budget: DisruptionBudgetSpec = parsed_default({})
    """The PodDisruptionBudget over the serving pods."""
    network_policy: NetworkPolicySpec = parsed_default({})
    """The NetworkPolicies that keep other pods from reaching draft pools, and runtime pods behind a gateway."""
    api_key_secret_ref: SecretKeyRef | None = None
    """The API keys, separated by newlines or commas. A request must give one as its bearer token. By default none is
    needed."""
    tls_secret_ref: SecretRef | None = None
    """A `kubernetes.io/tls` Secret for the `http` and `grpc` ports. Running pods pick up a renewed certificate."""
    allowed_origins: list[Annotated[str, Field(max_length=300, pattern=ORIGIN_PATTERN)]] = Field(
        default=[], max_length=64
    )
    """The origins whose pages may call the API from a browser, such as `https://app.example`, or `*` for any. By
    default there are none."""
    gateway: GatewaySpec | None = None
    """Puts Envoy and a router between the Service and the pods, for redaction, routing, exact weights and fallbacks."""
    telemetry: TelemetrySpec = parsed_default({})
    """What runtime and gateway pods export, besides their Prometheus metrics."""
    golden: GoldenSpec | None = None
    """Checks the model's responses before a canary gets traffic, and nightly. `{}` uses the starter set of cases."""
    resources: ResourceRequirements = parsed_default({})
    """The runtime container's resources. `gpus` sets the GPU limit. On CPU, the `cpu` limit sets the thread count.
    Unless they are given, `memory` and `ephemeral-storage` are requested as the model needs them."""
    pod_template: dict[str, Any] = Field(default={})
    """A pod template that is applied last, as a strategic merge patch. Specfleet's container is named `runtime`."""

    @property
    def ranks_per_pod(self) -> int:
        return self.gpus or self.tensor_parallel or 1
