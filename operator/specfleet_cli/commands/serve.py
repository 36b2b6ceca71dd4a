"""`specfleet serve`, which runs one model."""

import os
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from specfleet_api import pod
from specfleet_api.settings import (
    CHECKPOINT_DRAFTER_TYPES,
    DEFAULT_K,
    DEFAULT_MIN_ACCEPTANCE,
    MAX_DRAFTERS,
    MAX_K,
    WEIGHTLESS_DRAFTER_TYPES,
    DrafterSettings,
    DrafterType,
    EngineSettings,
    default_cache_type,
)
from specfleet_cli.commands import pool
from specfleet_cli.options import engine, parallel, parsers, server
from specfleet_runtime.server.options import ServerOptions

app = typer.Typer()


def _drafter_help() -> str:
    """It is made from the lists of types, so that a new drafter shows in `--help`."""
    *others, last = CHECKPOINT_DRAFTER_TYPES
    return (
        f"A drafter: {', '.join(WEIGHTLESS_DRAFTER_TYPES)}, or {', '.join(others)} or {last} with :NAME[@COMMIT]. "
        "Repeatable. Default: suffix, and mtp if the model has such a layer."
    )


def _check_drafter_count(drafters: list[DrafterSettings] | None) -> list[DrafterSettings] | None:
    if len(drafters or ()) > MAX_DRAFTERS:
        raise typer.BadParameter(f"give it {MAX_DRAFTERS} times at most.")
    return drafters


def _parse_drafter(text: str) -> DrafterSettings:
    """Parses `TYPE`, `TYPE:FOLDER` or `TYPE:NAME[@COMMIT]`. A folder's name may hold an @."""
    kind, _, source = text.partition(":")
    is_folder = os.path.isdir(source)  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
    name, _, revision = (source, "", "") if is_folder else source.partition("@")
    if kind not in get_args(DrafterType):
        raise typer.BadParameter(f"{kind!r} is not a type of drafter. Use {' or '.join(get_args(DrafterType))}.")
    if kind in WEIGHTLESS_DRAFTER_TYPES and source:
        raise typer.BadParameter(f"the {kind} drafter takes no name.")
    if kind in CHECKPOINT_DRAFTER_TYPES and not name:
        raise typer.BadParameter(f"the drafter needs a name, as in {kind}:OWNER/REPOSITORY or {kind}:FOLDER.")
    return DrafterSettings(cast(DrafterType, kind), name or None, revision or None)


@app.command()
def serve(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub name, a folder, or an s3:// or oci:// URL.")],
    revision: engine.Revision = None,
    adapter: engine.Adapter = None,
    adapter_revision: engine.AdapterRevision = None,
    host: server.Host = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The HTTP port. 0 picks a free one, which is logged.")
    ] = pod.HTTP_PORT,
    grpc_port: engine.GrpcPort = pod.GRPC_PORT,
    admin_port: engine.AdminPort = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The model's name in requests. Repeatable. Default: MODEL.")
    ] = None,
    chat_template: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A Jinja chat template to use instead of the model's: a file, or its text."),
    ] = None,
    trust_request_chat_template: Annotated[
        bool,
        typer.Option(
            "--trust-request-chat-template",
            help="Let a request bring its own chat_template. Any client can then stall or crash the server.",
        ),
    ] = False,
    per_request_metrics: Annotated[
        bool,
        typer.Option("--enable-per-request-metrics", help="Add each request's timings to its response, as `metrics`."),
    ] = False,
    device: engine.Device = "auto",
    weights: engine.Weights = "checkpoint",
    activations: engine.Activations = None,
    kv_cache: engine.CacheType = None,
    kv_cache_size: engine.CacheSize = None,
    swap_size: Annotated[
        int | None,
        typer.Option(
            parser=parsers.size_or_zero,
            metavar="SIZE",
            help="Host memory for the KV cache of preempted requests, which are otherwise recomputed. "
            "Default: 4Gi with a GPU, or else 0.",
        ),
    ] = None,
    max_context: engine.MaxContext = None,
    max_num_seqs: engine.MaxNumSeqs = None,
    max_num_batched_tokens: engine.MaxNumBatchedTokens = None,
    tensor_parallel: parallel.TensorParallel = 1,
    pipeline_parallel: parallel.PipelineParallel = 1,
    stage: parallel.Stage = None,
    leader: parallel.Leader = None,
    group_port: parallel.GroupPort = pod.GROUP_PORT,
    k: Annotated[
        int, typer.Option(min=0, max=MAX_K, help="The maximum draft depth. 0 turns speculation off.")
    ] = DEFAULT_K,
    force_k: Annotated[
        bool,
        typer.Option(
            "--force-k",
            envvar="SPECFLEET_FORCE_K",
            help="For benchmarks: always draft K tokens deep, even when that is slower.",
        ),
    ] = False,
    min_acceptance: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            help="If a request's acceptance rate is under this, its learned drafters draft one token at most.",
        ),
    ] = DEFAULT_MIN_ACCEPTANCE,
    time_per_token: Annotated[
        float | None,
        typer.Option(
            parser=parsers.seconds,
            metavar="TIME",
            help="A time-per-token SLO, such as 120ms. Drafts and prefill are cut to keep each step within it.",
        ),
    ] = None,
    time_to_first_token: Annotated[
        float | None,
        typer.Option(
            parser=parsers.seconds,
            metavar="TIME",
            help="A time-to-first-token SLO. A request that would queue for longer gets 429.",
        ),
    ] = None,
    drafter: Annotated[
        list[DrafterSettings] | None,
        typer.Option(
            parser=_parse_drafter,
            callback=_check_drafter_count,
            metavar="TYPE[:NAME]",
            help=_drafter_help(),
        ),
    ] = None,
    learn: Annotated[
        bool,
        typer.Option(
            "--learn",
            help="Learn a drafter from this server's traffic, in memory and in time that serving leaves. "
            "No response changes.",
        ),
    ] = False,
    draft_pool: pool.DraftPool = None,
    max_queue: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many responses may wait. When the queue is full, clients over their fair share get 429. "
            "Default: twice --max-num-seqs, and at least 256.",
        ),
    ] = None,
    max_held: server.MaxHeld = f"{ServerOptions.max_held >> 20}Mi",  # type: ignore[assignment]
    send_timeout: Annotated[
        float,
        typer.Option(min=0.1, help="How many seconds a client may leave its response unread before it is cut off."),
    ] = ServerOptions.send_timeout,
    tls_cert: server.TlsCert = None,
    tls_key: server.TlsKey = None,
    allowed_origins: server.AllowedOrigins = None,
    access_log: server.AccessLog = True,
    otlp_endpoint: server.OtlpEndpoint = None,
    trace_ratio: server.TraceRatio = None,
    risk_score: Annotated[
        bool, typer.Option(help="Whether to report how uncertain the model was of each response.")
    ] = True,
    annotations: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="A file of the pod's annotations. It is watched, so K and the SLOs can change with no restart.",
        ),
    ] = None,
    drain_timeout: server.DrainTimeout = ServerOptions.drain_timeout,
    termination_log: server.TerminationLog = None,
) -> None:
    """Serve one model over OpenAI's API and gRPC, with no cluster.

    Exits with 0 after a signal, 1 if the engine died, 2 for a bad flag, 69 if the hub could not be reached, 71 if this
    machine's GPU or driver is unusable, and 78 if trying again cannot help.
    """
    tls = server.tls_files(tls_cert, tls_key)
    engine.check_adapter(adapter, adapter_revision)
    engine.check_batch_limits(max_num_seqs, max_num_batched_tokens)
    engine.prepare_runtime()
    from specfleet_runtime.server import lifecycle

    settings = EngineSettings(
        model=model,
        revision=revision,
        adapter=adapter,
        adapter_revision=adapter_revision,
        device=device,
        weights=weights,
        activations=activations,
        kv_cache=kv_cache or default_cache_type(weights),
        kv_cache_size=kv_cache_size,
        swap_size=swap_size,
        max_context=max_context,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        drafters=tuple(drafter or EngineSettings.drafters),
        draft_pool=pool.address(draft_pool),
        tensor_parallel=tensor_parallel,
        pipeline_parallel=pipeline_parallel,
        k=k,
        force_k=force_k,
        learning="train" if learn else "off",
        min_acceptance=min_acceptance,
        time_per_token=time_per_token or EngineSettings.time_per_token,
        time_to_first_token=time_to_first_token or EngineSettings.time_to_first_token,
    )
    names = tuple(dict.fromkeys(served_model_name or [model]))
    options = ServerOptions(
        host=host,
        port=port,
        grpc_port=grpc_port,
        admin_port=admin_port,
        names=names,
        max_queue=max_queue,
        max_held=max_held,
        annotations=annotations,
        drain_timeout=drain_timeout,
        termination_log=termination_log,
        send_timeout=send_timeout,
        tls=tls,
        otlp_endpoint=otlp_endpoint,
        trace_ratio=trace_ratio,
        access_log=access_log,
        per_request_metrics=per_request_metrics,
        chat_template=chat_template,
        trust_request_chat_template=trust_request_chat_template,
        allowed_origins=server.allowed_origins(allowed_origins),
        risk_score=risk_score,
        placement=parallel.stage_placement(pipeline_parallel, stage, leader, host, group_port),
    )
    raise typer.Exit(lifecycle.serve(settings, options))
