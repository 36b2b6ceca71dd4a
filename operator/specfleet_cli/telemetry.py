"""The flags that `serve` and `gateway` share for OTLP."""

from typing import Annotated
from urllib.parse import urlsplit

import typer


def _collector(text: str) -> str:
    try:
        parts = urlsplit(text)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or any(mark in text for mark in "@?# "):  # not quoted back, since it may hold a password
        raise typer.BadParameter(
            "give a URL such as http://127.0.0.1:4318, with no query. Credentials go in OTEL_EXPORTER_OTLP_HEADERS."
        )
    if parts.path.rstrip("/").endswith(("/v1/traces", "/v1/metrics")):
        raise typer.BadParameter("leave out /v1/traces and /v1/metrics, which are added.")
    return text


def _ratio(text: str) -> float:
    try:
        if 0 <= (ratio := float(text)) <= 1:
            return ratio
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not a number from 0 to 1.")


OtlpEndpoint = Annotated[
    str | None,
    typer.Option(
        parser=_collector,
        metavar="URL",
        help="A collector for spans and metrics. Default: OTEL_EXPORTER_OTLP_ENDPOINT, else none.",
    ),
]
TraceRatio = Annotated[
    float | None,
    typer.Option(
        parser=_ratio,
        metavar="0..1",
        help="The share of traces kept, unless the caller has decided. Default: OTEL_TRACES_SAMPLER, else 1.",
    ),
]
