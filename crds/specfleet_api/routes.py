"""Where a gateway sends requests. In a pod it is the JSON in one annotation, which the operator keeps current."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

ROUTES_ANNOTATION = "specfleet.dev/routes"
DEFAULT_LATENCY_LIMIT = 1.2  # For the time to first token at P99, in seconds.
MAX_WEIGHT = 1e12  # This keeps the sum of the weights finite.


def checked_url(url: str) -> str:
    """Returns the URL that paths such as `/v1/models` are appended to. A client's base URL loses its final `/v1`."""
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("a URL may hold no user, password, query or fragment")
    is_visible_ascii = all("!" <= character <= "~" for character in url)
    if parts.scheme not in ("http", "https") or not parts.hostname or not is_visible_ascii:
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
    if parts.port == 0:
        raise ValueError(f"{url!r} has no port to connect to")
    return url.rstrip("/").removesuffix("/v1")


def _validate_header_value(name: str) -> str:
    if not name.isprintable() or max(name) > "\xff" or name != name.strip():
        raise ValueError("it goes into a header, so it must be printable Latin-1 with no space at either end")
    return name


Url = Annotated[str, AfterValidator(checked_url)]
Port = Annotated[int, Field(ge=1, le=65535)]
RevisionName = Annotated[str, Field(min_length=1, max_length=253), AfterValidator(_validate_header_value)]


class _RouteModel(BaseModel):
    # Unknown fields are ignored, because an older gateway runs on for a moment after the operator is upgraded.
    model_config = ConfigDict(frozen=True)


class Backend(_RouteModel):
    url: Url
    grpc_port: Port | None = None  # By default, the one that its /health reports.
    admin_port: Port | None = None  # For /stats. Without it, the backend's load is read from /metrics.


class Revision(_RouteModel):
    name: RevisionName
    weight: float = Field(ge=0, le=MAX_WEIGHT)  # Relative to the other revisions'. With 0 it gets no requests.
    backends: tuple[Backend, ...] = ()
    certificate: str | None = None  # The file of the certificate to pin, since none names a pod's IP address.


class Fallback(_RouteModel):
    url: Url
    grpc_port: Port | None = None  # By default, the one that its /health reports. Without either, it gets no gRPC.
    model: str | None = None  # This replaces the name that the client asked for.
    key_variable: str | None = None  # The environment variable that holds its API key.


class Mirror(_RouteModel):
    """A pod that gets copies of requests. No client gets its responses."""

    revision: RevisionName
    backend: Backend
    certificate: str | None = None
    source: Url | None = None  # The backend whose requests are copied. While it has none, a few of the others' are.
    # A copy has hung if it is silent for this long after its original has been answered.
    hang_seconds: float = Field(default=30, gt=0, allow_inf_nan=False)


class Routes(_RouteModel):
    revisions: tuple[Revision, ...] = ()
    mirror: Mirror | None = None
    fallbacks: tuple[Fallback, ...] = ()  # In order of preference.
    latency_limit: float = Field(DEFAULT_LATENCY_LIMIT, gt=0, allow_inf_nan=False)

    @field_validator("revisions")
    @classmethod
    def _require_distinct_names(cls, revisions: tuple[Revision, ...]) -> tuple[Revision, ...]:
        if len({revision.name for revision in revisions}) < len(revisions):
            raise ValueError("two have the same name")
        return revisions
