"""`specfleet gateway`, which runs Envoy and the router, and `specfleet fetch-name-model`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specfleet_cli import extras
from specfleet_cli.options import parsers, server
from specfleet_gateway.options import DEFAULT_DEAD_AFTER, DEFAULT_RESUME_TIMEOUT, GatewayOptions, Redaction

if TYPE_CHECKING:
    from specfleet_api.routes import Routes

app = typer.Typer()


def _parse_upstream(model_class: Any, flag: str, text: str) -> Any:
    """Parses `URL,name=value,...`, in which the names are the fields of `model_class`.

    Its errors quote no value, since one may be a key.
    """
    from pydantic import ValidationError

    url, *options = text.split(",")
    known = [name.replace("_", "-") for name in model_class.model_fields if name != "url"]
    fields = {"url": url}
    for option in options:
        name, _, value = option.partition("=")
        if name not in known or not value:
            raise typer.BadParameter(f"a URL may be followed by ,{'=... or ,'.join(known)}=...", param_hint=flag)
        fields[name.replace("-", "_")] = value
    try:
        return model_class(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first.get("ctx", {}).get("error")  # The model's own validators put their message here.
        if not problem:
            option_name = str(first["loc"][0]).replace("_", "-")
            problem = f"{option_name}: {first['msg']}"
        raise typer.BadParameter(f"{problem}.", param_hint=flag) from None


def _routes_from_flags(backends: list[str], fallbacks: list[str], latency_limit: float | None) -> "Routes":
    from specfleet_api.routes import DEFAULT_LATENCY_LIMIT, Backend, Fallback, Revision, Routes

    pods = tuple(_parse_upstream(Backend, "--backend", text) for text in backends)
    return Routes(
        revisions=(Revision(name="primary", weight=1, backends=pods),),
        fallbacks=tuple(_parse_upstream(Fallback, "--fallback", text) for text in fallbacks),
        latency_limit=latency_limit or DEFAULT_LATENCY_LIMIT,
    )


def _parse_duration(text: str) -> float:
    seconds = parsers.seconds(text)
    if seconds < 0.001:
        raise typer.BadParameter("it must be 1ms or more.")
    return seconds


@app.command()
def gateway(
    redact: Annotated[Redaction, typer.Option(help="What to remove from prompts. personal-data includes secrets.")],
    backend: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="A server of the model. Repeatable. The URL may end in ,grpc-port=N and ,admin-port=N."
        ),
    ] = None,
    fallback: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="Any OpenAI-compatible server, used when the backends are slow or fail. Repeatable, in order of "
            "preference. The URL may end in ,model=NAME and ,key-variable=VARIABLE and ,grpc-port=N.",
        ),
    ] = None,
    latency_limit: Annotated[
        float | None,
        typer.Option(
            parser=_parse_duration,
            metavar="TIME",
            help="The P99 time to first token above which the backends count as slow. Default: 1200ms.",
        ),
    ] = None,
    routes: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="A JSON file of weighted routes, instead of the three flags above. Changing it needs no restart.",
        ),
    ] = None,
    names: Annotated[bool, typer.Option(help="Whether personal data includes names and places.")] = True,
    host: server.Host = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port for HTTP/1.1, HTTP/2 and gRPC. 0 picks a free one.")
    ] = 8080,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="A second port, which serves the same as --port.")
    ] = None,
    admin_port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="A port for /live, /health, /metrics and /stats, with no key or TLS. Default: off."
        ),
    ] = None,
    tls_cert: server.TlsCert = None,
    tls_key: server.TlsKey = None,
    allowed_origins: server.AllowedOrigins = None,
    ca_file: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="PEM certificates to trust for https backends and fallbacks, besides the system's.",
        ),
    ] = None,
    dead_after: Annotated[
        float | None,
        typer.Option(
            parser=_parse_duration,
            metavar="TIME",
            help="How long a backend may be unresponsive. A fallback gets three times as long. Default: 1s.",
        ),
    ] = None,
    resume_timeout: Annotated[
        float | None,
        typer.Option(
            parser=_parse_duration,
            metavar="TIME",
            help="How long a request whose backend has died waits for another that can take it. Default: 60s.",
        ),
    ] = None,
    max_held: server.MaxHeld = "256Mi",  # type: ignore[assignment]
    access_log: server.AccessLog = True,
    otlp_endpoint: server.OtlpEndpoint = None,
    trace_ratio: server.TraceRatio = None,
    drain_timeout: server.DrainTimeout = 300,
    termination_log: server.TerminationLog = None,
) -> None:
    """Run Envoy and the router in front of servers and fallbacks, with no cluster."""
    tls = server.tls_files(tls_cert, tls_key)
    if routes and (backend or fallback or latency_limit):
        raise typer.BadParameter(
            "it takes the place of --backend, --fallback and --latency-limit.", param_hint="--routes"
        )
    if not (routes or backend):
        raise typer.BadParameter("give at least one, such as http://127.0.0.1:8000.", param_hint="--backend")
    if port and port == grpc_port:
        grpc_port = None
    source = routes or _routes_from_flags(backend or [], fallback or [], latency_limit)
    extras.require("gateway", "grpc", "grpc_health", "grpc_reflection", "opentelemetry", "re2", "uvloop")
    from specfleet_gateway import lifecycle
    from specfleet_serving.observability import logs

    logs.start()
    options = GatewayOptions(
        redact=redact,
        names=names,
        host=host,
        port=port,
        grpc_port=grpc_port,
        admin_port=admin_port,
        tls=tls,
        ca_file=ca_file,
        dead_after=dead_after or DEFAULT_DEAD_AFTER,
        resume_timeout=resume_timeout or DEFAULT_RESUME_TIMEOUT,
        max_held=max_held,
        drain_timeout=drain_timeout,
        termination_log=termination_log,
        otlp_endpoint=otlp_endpoint,
        trace_ratio=trace_ratio,
        access_log=access_log,
        allowed_origins=server.allowed_origins(allowed_origins),
    )
    raise typer.Exit(lifecycle.serve(options, source))


@app.command()
def fetch_name_model() -> None:
    """Download the spaCy model (13 MB) with which a gateway finds names and places."""
    extras.require("gateway", "rattler", "re2", "presidio_analyzer")
    from specfleet_gateway.redaction.ner import name_model

    try:
        typer.echo(f"The model is in {name_model.fetch()}")
    except name_model.NameModelError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
