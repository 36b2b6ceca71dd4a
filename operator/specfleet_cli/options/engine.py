"""The flags of the commands that load a model, or plan for one."""

from typing import Annotated

import typer

from specfleet_api import settings
from specfleet_cli import extras
from specfleet_cli.options import parsers

Revision = Annotated[
    str | None,
    typer.Option(metavar="COMMIT", help="The model's commit on the hub or in its store. Default: the latest."),
]
Adapter = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A PEFT LoRA adapter to merge while loading, named as a model is."),
]
AdapterRevision = Annotated[
    str | None, typer.Option(metavar="COMMIT", help="The adapter's commit. Default: the latest.")
]
GrpcPort = Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port. 0 picks a free one, which is logged.")]
AdminPort = Annotated[
    int | None, typer.Option(min=0, max=65535, help="A port for /live, /health, /metrics and /stats. Default: off.")
]
Device = Annotated[
    settings.Device, typer.Option(help="Where to run. auto uses a GPU if there is one, and cuda fails without one.")
]
Weights = Annotated[
    settings.Weights,
    typer.Option(
        help="The weights' precision: as the checkpoint stores them, or quantised while loading. "
        "int8 rounds the activations too, and runs only on CPU."
    ),
]
Activations = Annotated[
    settings.Activations | None,
    typer.Option(
        help="The precision of the inputs of matrix products. fp8 needs FP8 weights. "
        "Default: what the checkpoint declares on a GPU that multiplies FP8, and bf16 elsewhere."
    ),
]
CacheType = Annotated[
    settings.CacheType | None,
    typer.Option(help="The precision of the KV cache. int8 runs only on CPU. Default: fp8, or int8 with int8 weights."),
]
CacheSize = Annotated[
    int | None,
    typer.Option(
        parser=parsers.size,
        metavar="SIZE",
        help="The size of the KV cache, such as 512Mi. Default: sized from the memory left by the weights.",
    ),
]
MaxContext = Annotated[
    int | None,
    typer.Option(min=2, help="The most tokens in a prompt and its response together. Default: the model's own limit."),
]
MaxNumSeqs = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=settings.MAX_NUM_SEQS,
        help="The most sequences in one step. Default: 512 with a GPU, 128 with one of under 32Gi, or else 32.",
    ),
]
MaxNumBatchedTokens = Annotated[
    int | None,
    typer.Option(
        min=settings.MIN_NUM_BATCHED_TOKENS,
        max=settings.MAX_NUM_BATCHED_TOKENS,
        help="The most tokens in one step, draft tokens included. Default: 2048 with a GPU, or else 96, "
        "and more for a higher --max-num-seqs.",
    ),
]


def check_batch_limits(max_num_seqs: int | None, max_num_batched_tokens: int | None) -> None:
    if max_num_seqs and max_num_batched_tokens and max_num_batched_tokens < max_num_seqs:
        raise typer.BadParameter(
            f"it must be at least --max-num-seqs, {max_num_seqs}, since each sequence takes a token in every step.",
            param_hint="'--max-num-batched-tokens'",
        )


def prepare_runtime() -> None:
    """Checks the runtime's dependencies and starts logging. Call it before importing the runtime."""
    serving = "grpc", "grpc_health", "grpc_reflection", "opentelemetry", "uvloop"
    extras.require("runtime", "torch", "transformers", "numba", "llguidance", *serving)
    from specfleet_serving.observability import logs

    logs.start()


def check_adapter(adapter: str | None, adapter_revision: str | None) -> None:
    if adapter_revision and adapter is None:
        raise typer.BadParameter("it needs --adapter.", param_hint="--adapter-revision")
