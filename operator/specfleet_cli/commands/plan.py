"""`specfleet plan`, which predicts the GPUs that a model needs."""

import json
import math
import re
from typing import Annotated, Literal

import typer

from specfleet_cli import extras
from specfleet_cli.options import engine, parsers
from specfleet_runtime.sizing.devices import GPUS, GpuDatasheet

app = typer.Typer()

DEFAULT_CONTEXT = 2048


def _parse_gpu(text: str) -> str:
    """Also takes the names that nvidia-smi and node labels use, such as "NVIDIA H100 80GB HBM3"."""
    name = re.sub(r"[\s_]+", "-", text.lower())
    name = re.sub(r"^nvidia-|-sxm\d?", "", name)
    name = re.sub(r"^h100-80gb(-hbm3)?$", "h100", name)
    if name not in GPUS:
        raise typer.BadParameter(f"use {', '.join(GPUS)}; or the nearest, with --memory, --bandwidth and --tflops.")
    return name


def _parse_layout(text: str) -> tuple[int, int]:
    """Returns the tensor-parallel size and the pipeline-parallel size."""
    match = re.fullmatch(r"([1-9][0-9]?)x([1-9][0-9]?)", text)
    if not match:
        raise typer.BadParameter("write GPUs in a pod, x, and pods in a replica, as in 8x2.", param_hint="--layout")
    return int(match[1]), int(match[2])


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help="A hub name, a folder, a config.json, or an s3:// or oci:// URL.")],
    gpu: Annotated[
        str,
        typer.Option(
            parser=_parse_gpu,
            metavar="TYPE",
            help=f"One of {', '.join(GPUS)}. For another GPU, name the nearest and correct it with --memory, "
            "--bandwidth and --tflops. No test compiles the kernels for a B200.",
        ),
    ],
    revision: engine.Revision = None,
    adapter: engine.Adapter = None,
    adapter_revision: engine.AdapterRevision = None,
    weights: engine.Weights = "checkpoint",
    activations: engine.Activations = None,
    kv_cache: engine.CacheType = None,
    max_context: Annotated[
        int | None, typer.Option(min=2, help="The tokens of the longest request, which must fit in the KV cache.")
    ] = None,
    max_num_seqs: engine.MaxNumSeqs = None,
    max_num_batched_tokens: engine.MaxNumBatchedTokens = None,
    layout: Annotated[
        str | None,
        typer.Option(
            metavar="GPUSxPODS",
            help="Consider only this layout, such as 8x2. Default: pods of 1, 2, 4 and 8 GPUs, then up to 32 nodes.",
        ),
    ] = None,
    output: Annotated[
        Literal["text", "yaml", "json"],
        typer.Option("--output", "-o", help="The output's format. yaml can be piped to kubectl."),
    ] = "text",
    streams: Annotated[
        int, typer.Option(help="How many requests one replica decodes at once, up to --max-num-seqs.", min=1)
    ] = 16,
    context: Annotated[
        int | None, typer.Option(help=f"The tokens in each of those requests. Default: {DEFAULT_CONTEXT}.", min=1)
    ] = None,
    time_per_token: Annotated[
        float | None,
        typer.Option(help="A time per token to meet without speculation.", parser=parsers.seconds, metavar="TIME"),
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(
            help="A draft model, on the first GPU. Its tokenizer is not checked. "
            "Default: the suffix drafter, and the model's MTP layer if it has one.",
            metavar="MODEL",
        ),
    ] = None,
    pool: Annotated[bool, typer.Option("--pool", help="Put the draft model on a pod of its own.")] = False,
    no_mtp: Annotated[bool, typer.Option("--no-mtp", help="Leave out the model's MTP layer.")] = False,
    acceptance: Annotated[
        float | None,
        typer.Option(
            help="The acceptance rate to assume. It depends on your traffic, so measure it. "
            " Default: 0.7 with --draft or an MTP layer, else 0.25.",
            min=0,
            max=1,
        ),
    ] = None,
    gpus_per_node: Annotated[int, typer.Option(help="The most GPUs in one pod.", min=1, max=16)] = 8,
    memory: Annotated[
        int | None, typer.Option(help="Override the GPU's memory, as in 94Gi.", parser=parsers.size, metavar="SIZE")
    ] = None,
    bandwidth: Annotated[
        float | None, typer.Option(help="Override the GPU's peak memory bandwidth, in GB/s.", min=1)
    ] = None,
    tflops: Annotated[
        float | None,
        typer.Option(help="Override the GPU's peak dense BF16 TFLOPS. Any FP8 rate is twice that.", min=0.01),
    ] = None,
    network: Annotated[float, typer.Option(help="The bandwidth between nodes, in Gbit/s.", min=0.01)] = 100,
    name: Annotated[str | None, typer.Option(help="The name in the manifest. Default: from the model's name.")] = None,
    replicas: Annotated[int, typer.Option(help="The number of replicas in the manifest.", min=0)] = 1,
) -> None:
    """Predict which layouts of GPUs hold a model, and how fast, and print a manifest.

    Exits with 1 if no layout fits. The manifest selects no node, so add a nodeSelector in a cluster with mixed GPUs.
    """
    if pool and not draft:
        raise typer.BadParameter("it needs --draft.", param_hint="--pool")
    if "int8" in (weights, kv_cache):
        flag = "--weights" if weights == "int8" else "--kv-cache"
        raise typer.BadParameter("int8 runs only on CPU, and this plans for GPUs. Use fp8.", param_hint=flag)
    if memory and memory < 2**30:
        raise typer.BadParameter("give it a unit, as in 80Gi.", param_hint="--memory")
    engine.check_adapter(adapter, adapter_revision)
    engine.check_batch_limits(max_num_seqs, max_num_batched_tokens)
    fixed_layout = _parse_layout(layout) if layout else None

    known = GPUS[gpu]
    card = GpuDatasheet(
        memory_mib=memory // 2**20 if memory else known.memory_mib,
        memory_gb_per_second=bandwidth or known.memory_gb_per_second,
        teraflops=tflops or known.teraflops,
        link_gb_per_second=known.link_gb_per_second,
        multiplies_fp8=known.multiplies_fp8,
    )
    extras.require("runtime", "torch", "transformers", "llguidance")
    from specfleet_api.pod import StartError
    from specfleet_runtime.sizing import layouts, report
    from specfleet_runtime.sizing.manifest import build_manifest
    from specfleet_runtime.sizing.planned_model import PlannedModel
    from specfleet_runtime.sizing.roofline import DecodeWorkload

    try:
        target = PlannedModel(model, revision, weights, adapter, adapter_revision)
        context_len = context or min(DEFAULT_CONTEXT, max_context or target.architecture.max_model_len)
        device = card.profile(gpu if card == known else f"a GPU like {gpu}", network)
        query = layouts.SizingQuery(
            model=target,
            device=device,
            workload=DecodeWorkload(
                streams, context_len, kv_cache or "fp8", activations=target.activations_on(device, activations)
            ),
            max_model_len=max_context,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            gpus_per_node=gpus_per_node,
            draft_model=PlannedModel(draft, weights="fp8") if draft else None,
            has_draft_pool=pool,
            allows_mtp=not no_mtp,
            acceptance=acceptance,
            max_seconds_per_token=time_per_token or math.inf,
        )
        layouts.validate(query)
        if fixed_layout:
            tp_size, pp_size = fixed_layout
            predictions = [layouts.predict(query, tp_size, pp_size)]
        else:
            predictions = layouts.survey(query)
        chosen = layouts.choose(query, predictions)
        resource = build_manifest(query, chosen, name, replicas, revision) if chosen else None
    except StartError as error:
        typer.echo(error, err=True)
        raise typer.Exit(2) from None

    if output == "json":
        entries = [prediction.to_json() | {"chosen": prediction is chosen} for prediction in predictions]
        typer.echo(json.dumps({"layouts": entries, "manifest": resource}, indent=2))
    else:
        typer.echo(report.render(query, predictions, chosen, resource, as_yaml=output == "yaml"), nl=False)
    if not chosen:
        typer.echo(report.explain_no_layout(query, predictions), err=True)
        raise typer.Exit(1)
