"""The production gates in the resource and its status: the gateway, telemetry and golden checks."""

from typing import Annotated, Literal

from pydantic import Field

from specfleet_api.parts import ObjectName, Part, Resources, SecretKey, ServedName, default
from specfleet_api.units import Percent, Time

Redaction = Literal["Secrets", "PersonalData", "None"]
IPV6 = "(H:){7}H|(H(:H){0,5})?::(H(:H){0,5})?".replace("H", "[0-9A-Fa-f]{1,4}")
# With no credentials, which belong in a Secret, and no `$`, which Kubernetes would expand in an argument.
HOST = rf"([A-Za-z0-9]([-.A-Za-z0-9]*[A-Za-z0-9.])?|\[({IPV6})\])"
PORT = r"([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
Url = Annotated[str, Field(max_length=512, pattern=rf"^https?://{HOST}(:{PORT})?(/[-A-Za-z0-9._~/]*)?$")]
Entry = Annotated[str, Field(max_length=253, pattern=r"^\.?[-_A-Za-z0-9][-._A-Za-z0-9]*$")]
CRON = r"^(@(hourly|daily|midnight|weekly|monthly)|[-0-9A-Za-z*/,?]+( +[-0-9A-Za-z*/,?]+){4})$"


class Fallback(Part):
    url: Url
    """An OpenAI-compatible server: another deployment, cluster or region."""
    api_key_secret_ref: SecretKey | None = None
    """Its bearer key. A client's own key is never sent there."""
    model: ServedName | None = None
    """The model to ask it for. Unless given, the one that the client named."""
    grpc_port: int | None = Field(default=None, ge=1, le=65535)
    """Its gRPC port. Unless given, the one that its `/health` names; with neither, it gets no gRPC calls."""


class Toleration(Part):
    key: str | None = None
    """The taint's key."""
    operator: Literal["Equal", "Exists"] | None = None
    """How its value is matched."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect."""


class Gateway(Part):
    redaction: Redaction
    """What is taken out of prompts. `PersonalData` includes secrets. It changes prompts, so it has no default."""
    names: bool = True
    """Whether `PersonalData` includes names and places. A model then cannot tell which country is asked about."""
    fallbacks: list[Fallback] = Field(default=[], max_length=8)
    """Where requests go, in this order, while the deployment's own pods fail or are slow."""
    replicas: int = Field(default=2, ge=1, le=100)
    """How many gateway pods serve."""
    image: str | None = Field(default=None, max_length=512, pattern=r"^\S+$")
    """The gateway's image. Unless given, the chart's, which it follows through upgrades."""
    resources: Resources = default({})
    """The gateway container's resources. Unless given, it requests 250m and 256Mi, or 768Mi with `names`."""
    node_selector: dict[str, str] = Field(default={})
    """As in a pod."""
    tolerations: list[Toleration] = Field(default=[], max_length=32)
    """As in a pod."""


class Telemetry(Part):
    otlp_endpoint: Url | None = None
    """The base URL of an OTLP collector, such as `http://collector.observability:4318`."""
    otlp_protocol: Literal["http/protobuf", "grpc"] | None = None
    """What the collector speaks there. Unless given, `http/protobuf`."""
    headers_secret_ref: SecretKey | None = None
    """Headers for the collector, written `name=value,name=value`."""
    trace_ratio: float | None = Field(default=None, ge=0, le=1)
    """The share of new traces that is kept; a caller's `traceparent` decides for its own. Unless given, all."""
    risk_score: bool = True
    """Whether each answer gets a hallucination-risk score."""


class GoldenSet(Part):
    name: ObjectName
    """A ConfigMap in the resource's namespace."""
    key: Entry
    """The entry that holds the cases, as JSON Lines or CSV."""
    baseline_key: Entry | None = None
    """An entry with answers from `specfleet eval --record`. Unless given, a canary is compared with stable."""


class Golden(Part):
    config_map: GoldenSet | None = None
    """Your own cases. Unless given, the starter set."""
    tolerance: Percent = default("0%")
    """The share of cases that may fail."""
    min_similarity: float = Field(default=0.5, ge=0, le=1)
    """How like the baseline's an answer must be, where a case expects nothing else. 0 allows a change of model."""
    max_tokens: int = Field(default=64, ge=1, le=32768)
    """The longest answer, where a case does not say."""
    concurrency: int = Field(default=2, ge=1, le=64)
    """How many cases are asked at once."""
    completions: bool = False
    """Whether prompts go to `/v1/completions`, for a model with no chat template."""
    schedule: str = Field(default="0 3 * * *", max_length=100, pattern=CRON)
    """When the stable revision is checked, as in a CronJob, in UTC."""


class GatewayStatus(Part):
    ready_replicas: int = 0
    """Gateway pods that are ready."""
    in_front_since: Time | None = None
    """Since when the Service has led to them."""
    sealed: bool = False
    """Whether clients have moved, so that the NetworkPolicy, if enabled, is to keep them from the runtime's pods."""
    weights: dict[str, int] = Field(default={})
    """Each revision's percentage of the requests."""
    leaving_since: Time | None = None
    """When `spec.gateway` was removed."""


class GoldenStatus(Part):
    revision: str
    """The revision that was asked."""
    edition: str
    """A digest of the check's settings. New ones are run at once."""
    verdict: Literal["Passed", "Drifted", "NotRun"]
    """How it ended."""
    message: str
    """With figures, and the names of cases that failed."""
    time: Time
    """When."""
    known_failures: float | None = None
    """The share of the starter set that the revision failed at first. Only more than that is drift."""
