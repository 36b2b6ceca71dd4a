"""The text that `specfleet plan` and `specfleet models` print."""

from collections.abc import Iterator
from typing import Any

import yaml

from specfleet_runtime.sizing.layouts import LayoutPrediction, SizingQuery
from specfleet_runtime.sizing.manifest import MODELS_CLAIM, needs_models_claim
from specfleet_runtime.sizing.survey import ModelVerdict

GIB = 2**30


def render(
    query: SizingQuery,
    predictions: list[LayoutPrediction],
    chosen: LayoutPrediction | None,
    manifest: dict[str, Any] | None,
    as_yaml: bool,
) -> str:
    """With `as_yaml`, everything but the manifest is a comment, so that the whole can go to kubectl."""
    lines = [*_describe_query(query), *_describe_layouts(query, predictions, chosen)]
    if manifest and needs_models_claim(query):
        lines.append(f"The manifest expects what is not on the hub on the volume claim {MODELS_CLAIM!r}.")

    prefix = "# " if as_yaml else ""
    text = "".join(f"{prefix}{line}".rstrip() + "\n" for line in lines)
    if manifest:
        text += f"---\n{yaml.safe_dump(manifest, sort_keys=False)}"
    return text


def explain_no_layout(query: SizingQuery, predictions: list[LayoutPrediction]) -> str:
    loaded_seconds = [prediction.loaded_seconds for prediction in predictions if prediction.loaded_seconds]
    if loaded_seconds:
        return f"No layout is within the time a token: the fastest takes {_format_ms(min(loaded_seconds))} ms."

    workload = query.workload
    quantize_advice = "" if query.model.formats.is_quantized else "--weights fp8, "
    return (
        f"No layout holds {workload.num_streams} streams of {workload.context_len:,} tokens. "
        f"Try {quantize_advice}fewer --streams, a shorter context, or more or larger GPUs."
    )


def describe_verdict(verdict: ModelVerdict) -> str:
    """A line of `specfleet models`."""
    if verdict.parameters is None or verdict.weight_bytes is None:
        return f"refused  {verdict.refusal}"
    size = f"{_format_count(verdict.parameters)} parameters, {verdict.weight_bytes / GIB:.1f} GiB"
    return f"served   {verdict.name}: {verdict.weights}, {size}"


def _describe_query(query: SizingQuery) -> Iterator[str]:
    architecture = query.model.architecture
    num_total, num_active = architecture.count_parameters()
    active = f", {_format_count(num_active)} for each token" if architecture.has_experts else ""
    yield f"{_format_count(num_total)} parameters{active}, in {architecture.num_layers} layers."

    activations = ", FP8 activations" if query.workload.activations == "fp8" else ""
    yield (
        f"{query.model.formats.name.upper()} weights{activations} "
        f"and {query.workload.kv_cache_dtype.upper()} cache "
        f"on {query.device.name} ({query.device.memory_bytes / GIB:.1f} GiB), "
        f"for streams of {query.workload.context_len:,} tokens."
    )
    if query.uses_mtp(pp_size=1):
        yield "A layout of one pod drafts with the model's MTP layer, and its memory is counted: see --no-mtp."
    yield "These are predictions for one replica, and not measurements."


def _describe_layouts(
    query: SizingQuery, predictions: list[LayoutPrediction], chosen: LayoutPrediction | None
) -> Iterator[str]:
    fitting = [prediction for prediction in predictions if prediction.single_stream_seconds]
    too_small = [prediction.name for prediction in predictions if not prediction.single_stream_seconds]
    if fitting:
        yield ""
        yield from _table(query, fitting, chosen)
    yield ""
    if too_small:
        yield f"Too little memory: {', '.join(too_small)}."
    if chosen is None:
        return

    yield f"Chosen (*): {_pluralize(chosen.pp_size, 'pod')} with {_pluralize(chosen.tp_size, 'GPU')}."
    model_limit = query.model.architecture.max_model_len
    if not query.max_model_len and chosen.num_kv_tokens < model_limit:
        yield f"Its cache cuts requests short of the model's {model_limit:,} tokens: see --max-context."


def _table(query: SizingQuery, predictions: list[LayoutPrediction], chosen: LayoutPrediction | None) -> Iterator[str]:
    num_streams = query.workload.num_streams
    acceptance = query.acceptance_for(predictions[0].pp_size)
    headings = [
        ("GPUs x", "pods"),
        ("GiB of", "weights"),
        ("KV", "tokens"),
        ("ms/token", "alone"),
        ("ms/token", f"with {num_streams}"),
        ("Tokens", "a second"),
        ("Break-even", "acceptance"),
        ("ms/token at", f"{acceptance:g} (K)"),
    ]
    rows = [[upper for upper, _ in headings], [lower for _, lower in headings]]
    rows += [_table_row(prediction, num_streams, is_chosen=prediction is chosen) for prediction in predictions]

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))

    last_acceptance = query.acceptance_for(predictions[-1].pp_size)
    if last_acceptance != acceptance:
        yield f"Several pods have only the suffix drafter, so their last column is at {last_acceptance:g}."


def _table_row(prediction: LayoutPrediction, num_streams: int, is_chosen: bool) -> list[str]:
    cells = [
        f"* {prediction.name}" if is_chosen else prediction.name,
        f"{prediction.weight_bytes / GIB:.1f}",
        f"{prediction.num_kv_tokens:,}",
        _format_ms(prediction.single_stream_seconds),
        _format_ms(prediction.loaded_seconds),
    ]
    if not prediction.loaded_seconds:
        return [*cells, "-", "-", "-"]
    return [
        *cells,
        f"{num_streams / prediction.loaded_seconds:,.0f}",
        f"{prediction.break_even_acceptance:.2f}",
        f"{_format_ms(prediction.speculative_seconds)} ({prediction.best_k})",
    ]


def _format_ms(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    num_decimals = 2 if seconds < 0.01 else 1
    return f"{1000 * seconds:.{num_decimals}f}"


def _format_count(count: int) -> str:
    for unit, suffix in ((1e12, "T"), (1e9, "B")):
        if count >= unit:
            return f"{count / unit:.3g}{suffix}"
    return f"{count / 1e6:.3g}M"


def _pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
