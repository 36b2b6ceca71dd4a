"""Where a gateway sends requests. In a pod it is the JSON in one annotation, which the operator keeps current."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

ROUTES_ANNOTATION = "specfleet.dev/routes"
DEFAULT_LATENCY_LIMIT = 1.2  # seconds to a first token, at P99
MAX_WEIGHT = 1e12  # so that their sum is finite


def checked_url(url: str) -> str:
    """The URL that `/v1/models` is added to. Clients' base URLs end in `/v1`, so that is taken off."""
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("a URL may hold no user, password, query or fragment")
    if parts.scheme not in ("http", "https") or not parts.hostname or not all("!" <= c <= "~" for c in url):
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
    if parts.port == 0:
        raise ValueError(f"{url!r} has no port to connect to")
    return url.rstrip("/").removesuffix("/v1")


def _fits_a_header(name: str) -> str:
    if not name.isprintable() or max(name) > "\xff" or name != name.strip():
        raise ValueError("it goes into a header, so it must be printable Latin-1 with no space at either end")
    return name


Url = Annotated[str, AfterValidator(checked_url)]
Port = Annotated[int, Field(ge=1, le=65535)]


class _Frozen(BaseModel):
    # Unknown fields are ignored, since a gateway outlives an upgrade of the operator by a moment.
    model_config = ConfigDict(frozen=True)


class Backend(_Frozen):
    url: Url
    grpc_port: Port | None = None  # default: what its /health names
    admin_port: Port | None = None  # for /stats; without it, load is read from /metrics


class Revision(_Frozen):
    name: Annotated[str, Field(min_length=1, max_length=253), AfterValidator(_fits_a_header)]
    weight: float = Field(ge=0, le=MAX_WEIGHT)  # relative to the others'; 0 gets nothing
    backends: tuple[Backend, ...] = ()
    certificate: str | None = None  # the file of the one that its pods show, since none names a pod's address


class Fallback(_Frozen):
    url: Url
    grpc_port: Port | None = None  # default: what its /health names; with neither, it gets no gRPC calls
    model: str | None = None  # replaces the name that the client asked for
    key_variable: str | None = None  # the environment variable that holds its API key


class Routes(_Frozen):
    revisions: tuple[Revision, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()  # in order of preference
    latency_limit: float = Field(DEFAULT_LATENCY_LIMIT, gt=0, allow_inf_nan=False)

    @field_validator("revisions")
    @classmethod
    def _distinct(cls, revisions: tuple[Revision, ...]) -> tuple[Revision, ...]:
        if len({revision.name for revision in revisions}) < len(revisions):
            raise ValueError("two have the same name")
        return revisions
