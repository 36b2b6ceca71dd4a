"""The flags that `serve`, `pool` and `gateway` share."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from specfleet_api.origins import ORIGIN_PATTERN, without_default_port
from specfleet_cli.options import parsers

# A gateway must be able to hold one body of the largest size, with what redaction adds to it.
_MIN_HELD_BYTES = 2**24


def tls_files(cert: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if (cert is None) != (key is None):
        raise typer.BadParameter("give both or neither.", param_hint="'--tls-cert' and '--tls-key'")
    return (cert, key) if cert and key else None


def allowed_origins(values: list[str] | None) -> tuple[str, ...]:
    """Each value is one origin or, as in vLLM, a JSON list of them."""
    hint = "--allowed-origins"
    origins: list[str] = []
    for value in values or ():
        try:
            origins += json.loads(value) if value.startswith("[") else [value]
        except ValueError:
            raise typer.BadParameter(f"{value!r} is not a JSON list.", param_hint=hint) from None
    for origin in origins:
        if not (isinstance(origin, str) and re.fullmatch(ORIGIN_PATTERN, origin)):
            problem = "is not * or an origin such as https://app.example, in lower case and with no path or final slash"
            raise typer.BadParameter(f"{origin!r} {problem}.", param_hint=hint)
    return tuple(map(without_default_port, origins))


def _parse_host(text: str) -> str:
    """Refuses an empty host, as from a variable that is not set, since that would listen on every address."""
    with suppress(UnicodeError):
        if text.encode("idna"):
            return text
    raise typer.BadParameter(f"{text!r} is not a host's name or address, such as 127.0.0.1 or 0.0.0.0.")


def _parse_otlp_endpoint(text: str) -> str:
    try:
        parts = urlsplit(text)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or any(mark in text for mark in "@?# "):  # It may hold a password, so it is not quoted.
        raise typer.BadParameter(
            "give a URL such as http://127.0.0.1:4318, with no query. Credentials go in OTEL_EXPORTER_OTLP_HEADERS."
        )
    if parts.path.rstrip("/").endswith(("/v1/traces", "/v1/metrics")):
        raise typer.BadParameter("leave out /v1/traces and /v1/metrics, which are added.")
    return text


def _parse_ratio(text: str) -> float:
    try:
        ratio = float(text)
        if 0 <= ratio <= 1:
            return ratio
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not a number from 0 to 1.")


def _parse_max_held(text: str) -> int:
    size = parsers.size(text)
    if size < _MIN_HELD_BYTES:
        raise typer.BadParameter(f"it must be {_MIN_HELD_BYTES >> 20}Mi or more.")
    return size


MaxHeld = Annotated[
    int,
    typer.Option(
        parser=_parse_max_held,
        metavar="SIZE",
        help="The memory that all requests in flight may hold, at least 16Mi. Requests past it get 429.",
    ),
]
Host = Annotated[
    str,
    typer.Option(
        parser=_parse_host, metavar="ADDRESS", help="The address that every port binds to. :: is all of IPv6 and IPv4."
    ),
]
TlsCert = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A PEM certificate chain for HTTP and gRPC. Renewing it needs no restart."),
]
TlsKey = Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's key, as unencrypted PEM.")]
DrainTimeout = Annotated[
    float, typer.Option(min=0, help="How many seconds requests in flight may take to finish after SIGTERM.")
]
TerminationLog = Annotated[
    Path | None,
    typer.Option(dir_okay=False, help="A file to which the cause of a failure is written, as one sentence."),
]
OtlpEndpoint = Annotated[
    str | None,
    typer.Option(
        parser=_parse_otlp_endpoint,
        metavar="URL",
        help="An OpenTelemetry collector for spans and metrics. Default: OTEL_EXPORTER_OTLP_ENDPOINT, else none.",
    ),
]
TraceRatio = Annotated[
    float | None,
    typer.Option(
        parser=_parse_ratio,
        metavar="0..1",
        help="The share of traces kept, unless the caller has decided. Default: OTEL_TRACES_SAMPLER, else 1.",
    ),
]
AccessLog = Annotated[bool, typer.Option(help="Whether to write a line of JSON to standard output for each request.")]
AllowedOrigins = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ORIGIN",
        help="An origin whose pages may call the API from a browser, or * for any. Repeatable, or a JSON list. "
        "Default: none.",
    ),
]
