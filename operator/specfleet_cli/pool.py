"""The command that runs a draft pool, and the flag by which `serve` uses one."""

import logging
import re
from pathlib import Path
from typing import Annotated

import typer

from specfleet_api import pod
from specfleet_api.settings import CacheType, Device, EngineSettings, Weights
from specfleet_cli import extras, quantities

app = typer.Typer()

DraftPool = Annotated[
    str | None,
    typer.Option(metavar="HOST[:PORT]", help="Also draft on `specfleet pool`. HOST may lead to many pods, or to none."),
]


def address(text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    parts = re.fullmatch(r"(?:((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)|\[([\da-fA-F:.]+)\])(?::(\d{1,5}))?", text, re.ASCII)
    if not parts or not 0 < (port := int(parts[3] or pod.POOL_PORT)) < 2**16:
        message = f"{text!r} is not a host with an optional port, such as drafts.example or [::1]:{pod.POOL_PORT}."
        raise typer.BadParameter(message, param_hint="'--draft-pool'")
    return parts[1] or parts[2], port


@app.command()
def pool(
    model: Annotated[str, typer.Argument(help="The draft model: a name on the Hugging Face hub, or a folder.")],
    revision: Annotated[str | None, typer.Option(metavar="COMMIT", help="The model's commit on the hub.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="For targets; 0 picks a free one.")] = pod.POOL_PORT,
    admin_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="For /live, /health, /metrics and /stats; off by default.")
    ] = None,
    device: Annotated[Device, typer.Option(help="auto takes a GPU if there is one.")] = "auto",
    weights: Annotated[Weights, typer.Option(help="As stored, or quantised while loading.")] = "fp8",
    kv_cache: Annotated[CacheType, typer.Option(help="The precision of keys and values.")] = "fp8",
    kv_cache_size: Annotated[
        int | None,
        typer.Option(parser=quantities.size, metavar="SIZE", help="Such as 512Mi. Default: sized from memory."),
    ] = None,
    max_context: Annotated[
        int | None, typer.Option(min=2, help="Longer texts get no drafts. Default: the model's own.")
    ] = None,
    termination_log: Annotated[Path | None, typer.Option(dir_okay=False, help="Gets the cause of a failure.")] = None,
) -> None:
    """Run a draft model for any number of `specfleet serve --draft-pool`. Its port has no key and no TLS."""
    extras.require(
        "runtime", "torch", "transformers", "numba", "grpc", "grpc_health", "grpc_reflection", "llguidance", "uvloop"
    )
    from specfleet_runtime.pool.lifecycle import Pool
    from specfleet_runtime.server import lifecycle
    from specfleet_runtime.server.options import ServerOptions

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("specfleet_runtime").setLevel(logging.INFO)
    settings = EngineSettings(
        model=model,
        revision=revision,
        device=device,
        weights=weights,
        kv_cache=kv_cache,
        kv_cache_size=kv_cache_size,
        swap_size=0,
        max_context=max_context,
        drafters=(),
        k=0,
    )
    options = ServerOptions(
        host=host,
        port=None,
        grpc_port=grpc_port,
        admin_port=admin_port,
        names=(model,),
        max_queue=0,
        annotations=None,
        drain_timeout=0,
        termination_log=termination_log,
    )
    raise typer.Exit(lifecycle.serve(settings, options, kind=Pool))
