"""`specfleet pool`, which runs a draft model for other servers, and the flag with which `serve` uses one."""

import re
from typing import Annotated

import typer

from specfleet_api import pod
from specfleet_api.settings import EngineSettings, default_cache_type
from specfleet_cli.options import engine, parallel, server
from specfleet_runtime.server.options import ServerOptions

app = typer.Typer()

DraftPool = Annotated[
    str | None,
    typer.Option(
        metavar="HOST[:PORT]",
        help="Also get drafts from the `specfleet pool` at this address. HOST may resolve to many pods, or to none.",
    ),
]


def address(text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    host_name = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"
    pattern = rf"(?:(?P<name>{host_name})|\[(?P<ipv6>[\da-fA-F:.]+)\])(?::(?P<port>\d{{1,5}}))?"
    match = re.fullmatch(pattern, text, re.ASCII)
    if match:
        port = int(match["port"] or pod.POOL_PORT)
        if 0 < port < 2**16:
            return match["name"] or match["ipv6"], port
    message = f"{text!r} is not a host with an optional port, such as drafts.example or [::1]:{pod.POOL_PORT}."
    raise typer.BadParameter(message, param_hint="'--draft-pool'")


@app.command()
def pool(
    model: Annotated[str, typer.Argument(help="The draft model: a hub name, a folder, or an s3:// or oci:// URL.")],
    revision: engine.Revision = None,
    host: server.Host = "127.0.0.1",
    grpc_port: engine.GrpcPort = pod.POOL_PORT,
    admin_port: engine.AdminPort = None,
    device: engine.Device = "auto",
    weights: engine.Weights = "fp8",
    activations: engine.Activations = None,
    kv_cache: engine.CacheType = None,
    kv_cache_size: engine.CacheSize = None,
    max_context: engine.MaxContext = None,
    max_num_seqs: engine.MaxNumSeqs = None,
    max_num_batched_tokens: engine.MaxNumBatchedTokens = None,
    tensor_parallel: parallel.TensorParallel = 1,
    pipeline_parallel: parallel.PipelineParallel = 1,
    stage: parallel.Stage = None,
    leader: parallel.Leader = None,
    group_port: parallel.GroupPort = pod.GROUP_PORT,
    termination_log: server.TerminationLog = None,
) -> None:
    """Run a draft model for any number of `specfleet serve --draft-pool`.

    If SPECFLEET_POOL_KEY is set, callers need that key. The weights default to FP8, since a draft model's errors cost
    only a little acceptance. Sequences longer than --max-context get no drafts.
    """
    engine.check_batch_limits(max_num_seqs, max_num_batched_tokens)
    engine.prepare_runtime()
    from specfleet_runtime.server import lifecycle
    from specfleet_runtime.spec_decode.pool.server.frontend import PoolFrontend

    settings = EngineSettings(
        model=model,
        revision=revision,
        device=device,
        weights=weights,
        activations=activations,
        kv_cache=kv_cache or default_cache_type(weights),
        kv_cache_size=kv_cache_size,
        swap_size=0,
        max_context=max_context,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        drafters=(),
        serves_drafts=True,
        tensor_parallel=tensor_parallel,
        pipeline_parallel=pipeline_parallel,
        k=0,
    )
    options = ServerOptions(
        host=host,
        port=None,
        grpc_port=grpc_port,
        admin_port=admin_port,
        names=(model,),
        drain_timeout=0,
        termination_log=termination_log,
        placement=parallel.stage_placement(pipeline_parallel, stage, leader, host, group_port),
    )
    raise typer.Exit(lifecycle.serve(settings, options, make_frontend=PoolFrontend))
