"""Formats what the plugin prints, as text for people or as JSON."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import typer
from pydantic import BaseModel
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from specfleet_api.status import CommandReceipt, RolloutResult, Status
from specfleet_api.units import format_duration, format_time
from specfleet_cli.plugin.session import StoredDeployment
from specfleet_operator.decide.progress import rollout_steps

if TYPE_CHECKING:
    from specfleet_cli.plugin.live import RevisionStats, SloMeasurement

STATE_COLOURS = {"Healthy": "green", "Progressing": "cyan", "Suspended": "yellow", "Degraded": "red"}
RECENT_COMMAND_SECONDS = 3600  # A command's receipt is shown for this long.
UNWRAPPED_WIDTH = 10_000  # Output to a pipe is this many columns wide, so that it never wraps.


def console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else UNWRAPPED_WIDTH)


def to_json(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def show(output: str, document: Any, view: RenderableType) -> None:
    if output == "json":
        typer.echo(json.dumps(document, indent=2))
        return

    # The view is captured first, to strip the spaces with which tables pad their lines.
    screen = console()
    with screen.capture() as captured:
        screen.print(view)
    typer.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def plain_text(text: str, style: str = "") -> Text:
    """Messages may quote a pod's output, which must not become markup or terminal commands."""
    return Text("".join(character if character.isprintable() else " " for character in text), style)


def _table(rows: Iterable[Iterable[str | Text]], *headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers or ("", ""))
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        table.add_row(*(plain_text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _ago(timestamp: float) -> str:
    """Uses the largest unit of which at least two have passed."""
    seconds = max(int(time.time() - timestamp), 0)
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds}{unit} ago"
    return f"{seconds}s ago"


def state(deployment: StoredDeployment) -> str:
    """Returns the deployment's health, in Argo CD's terms."""
    ready = deployment.status.condition("Ready")
    if not deployment.is_observed or ready is None or deployment.status.condition("Reconciling"):
        return "Progressing"
    if deployment.status.condition("Stalled"):
        return "Degraded"
    return "Healthy" if ready.status == "True" else "Suspended"


def describe_receipt(receipt: CommandReceipt) -> str:
    return f"{receipt.outcome}: {receipt.verb} of revision {receipt.revision or 'unknown'}: {receipt.message}."


def _headline(deployment: StoredDeployment) -> Text:
    ready = deployment.status.condition("Ready")
    if ready and deployment.is_observed:
        detail = f"({ready.reason}). {ready.message}"
    else:
        detail = "(the operator has not seen this spec)"
    name = plain_text(f"{deployment.metadata['namespace']}/{deployment.metadata['name']}", "bold")
    health = state(deployment)
    return Text.assemble(name, " is ", (health, STATE_COLOURS[health]), " ", plain_text(detail))


def _condition_rows(status: Status, shown: str = "") -> Iterator[tuple[str, str]]:
    """Yields a row for each notable condition. `shown` is the text above the table, which is not repeated."""
    slo = status.condition("SLOMet")
    if slo and slo.status == "False":
        yield "Breach", slo.message

    pool = status.condition("PoolReady")
    if pool:
        yield "Draft pool", pool.message

    yield from _gateway_rows(status, shown)

    golden = status.condition("GoldenPassed")
    if golden and status.golden and status.golden.message in golden.message:
        yield "Golden", f"{golden.message} ({_ago(status.golden.time)})"
    elif golden:
        yield "Golden", golden.message

    if status.pin:
        to_the_second = format_time(status.pin.until)[: len("YYYY-MM-DDThh:mm:ss")]
        yield "Pinned", f"K is {status.pin.k} until {to_the_second}Z"

    for label, condition_type in (("Outdated", "Outdated"), ("GPU", "GpuDegraded"), ("Budget", "Unprotected")):
        condition = status.condition(condition_type)
        if condition:
            yield label, condition.message

    if status.receipts:
        receipt = status.receipts[0]
        if time.time() - receipt.time < RECENT_COMMAND_SECONDS and receipt.message not in shown:
            yield "Last command", f"{describe_receipt(receipt)} ({_ago(receipt.time)})"


def _gateway_rows(status: Status, shown: str) -> Iterator[tuple[str, str]]:
    ready = status.condition("GatewayReady")
    if ready and ready.message not in shown:
        yield "Gateway", ready.message

    gateway = status.gateway
    if gateway and gateway.in_front_since and len(gateway.weights) > 1:
        roles = {status.canary_revision: "canary", status.stable_revision: "stable"}
        shares = sorted((roles.get(revision, revision), weight) for revision, weight in gateway.weights.items())
        yield "Requests", ", ".join(f"{weight}% {role}" for role, weight in shares)


def _upcoming_rows(deployment: StoredDeployment) -> Iterator[tuple[str, str]]:
    """Yields what happens next if nobody does anything, and when."""
    status = deployment.status
    progress = status.rollout
    rollout_spec = deployment.spec.rollout

    if progress and progress.phase == "Analysing":
        elapsed_seconds = (progress.stopped_at or time.time()) - progress.since
        remaining_seconds = rollout_spec.step_duration - elapsed_seconds
        next_step = progress.step + 1
        steps = rollout_steps(deployment.spec, progress)
        what = "promotion" if next_step >= len(steps) else f"the step to {steps[next_step]}%"
        when = f"in {_format_remaining(remaining_seconds)}" if remaining_seconds > 0 else "is due"
        stopped = "; the clock is stopped" if progress.stopped_at else ""
        yield "Next", f"{what} {when}{stopped}"
    elif progress and progress.phase == "Watching":
        remaining = _format_remaining(rollout_spec.watch_window - progress.watched_seconds)
        yield "Watched", f"for {remaining} more of traffic, in which a breach goes back to {status.previous_revision}"

    if status.warm_until:
        remaining = _format_remaining(status.warm_until - time.time())
        yield "Warm", f"the pods of {status.previous_revision} stay for {remaining} more"


def _format_remaining(seconds: float) -> str:
    if seconds < 120:
        return format_duration(max(round(seconds), 1))
    return f"{seconds / 60:.0f}m"


def _measurement_cell(measure: "SloMeasurement") -> Text:
    def format_value(value: float) -> str:
        return f"{value:.1%}" if measure.percentile is None else format_duration(value)

    value = "-" if measure.value is None else format_value(measure.value)
    if measure.limit is None:
        return Text(value)
    if measure.value is None:
        return Text(f"- (limit {format_value(measure.limit)})")
    if measure.value > measure.limit:
        return Text(f"{value} OVER {format_value(measure.limit)}", "red")
    return Text(f"{value} of {format_value(measure.limit)}", "green")


def _revisions_table(status: Status, revisions: "list[RevisionStats]") -> Table:
    """Each revision has a column, so that the canary's figures are beside the stable revision's."""
    roles = {status.previous_revision: "previous", status.canary_revision: "canary", status.stable_revision: "stable"}
    revisions = sorted(revisions, key=lambda stats: stats.revision != status.stable_revision)
    rows: list[list[str | Text]] = [
        ["Revision", *(stats.revision for stats in revisions)],
        ["Replicas serving", *(f"{stats.serving}/{stats.replicas}" for stats in revisions)],
        ["K in force", *(", ".join(map(str, stats.k)) or "-" for stats in revisions)],
        ["Acceptance", *("-" if stats.acceptance is None else f"{stats.acceptance:.2f}" for stats in revisions)],
    ]
    for measures in zip(*(stats.measures for stats in revisions), strict=True):
        name = measures[0].name
        percentile = measures[0].percentile
        rows.append([f"{name} P{percentile:g}" if percentile else name, *map(_measurement_cell, measures)])
    return _table(rows, "", *(roles.get(stats.revision, "leaving") for stats in revisions))


def _describe_speedup(status: Status) -> str | None:
    if status.speedup is None:
        return None
    measured = _ago(status.speedup_measured_at or 0)
    return f"{status.speedup:.2f}x over K = 0 ({measured}); {status.device_hours_saved or 0:.2f} device-hours saved"


def _describe_learning(status: Status) -> str | None:
    learning = status.learning
    if learning is None:
        return None
    phase = f"On pod {learning.learner}" if learning.learner else learning.phase
    drafter = f" Replicas with drafter {learning.drafter[:12]}: {learning.replicas}." if learning.drafter else ""
    return f"{phase}. {learning.message}{drafter}"


def status_view(deployment: StoredDeployment, revisions: "list[RevisionStats]", warning: str | None) -> RenderableType:
    status = deployment.status
    acceptance = status.acceptance_probes and f"{status.acceptance_rate:.2f}, from {status.acceptance_probes} drafts"
    facts = {
        "Service": status.service_name,
        "Replicas": f"{status.ready_replicas} serving, of {deployment.spec.replicas} wanted",
        "Stable": status.stable_revision,
        "Canary": status.canary_revision,
        "K": status.k,
        "Acceptance": acceptance,
        "Speed-up": _describe_speedup(status),
        "Learning": _describe_learning(status),
    }
    rows = [(name, str(value)) for name, value in facts.items() if value is not None]
    rows += [*_upcoming_rows(deployment), *_condition_rows(status)]
    parts: list[RenderableType] = [_headline(deployment), "", _table(rows)]
    if revisions:
        parts += ["", _revisions_table(status, revisions)]
    if warning:
        parts += ["", plain_text(warning, "yellow")]
    return Group(*parts)


def _format_seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:g}s"


def _changed_fields(changes: list[str] | None, shown: str) -> Iterator[tuple[str, str]]:
    """Yields a row for the fields that a rollout changed, unless the text above has listed them."""
    listed = "; ".join(changes or ())
    if listed not in shown:
        yield "Changed fields", listed


def _rollout_rows(last: RolloutResult, shown: str) -> Iterator[tuple[str, str]]:
    evidence = "" if last.message in shown else f": {last.message}"
    yield "Last rollout", f"Revision {last.revision}: {last.outcome} ({last.reason}), {_ago(last.time)}{evidence}"
    yield from _changed_fields(last.changed_fields, shown)
    if last.seconds_to_decide is not None:
        yield "Time to decide", _format_seconds(last.seconds_to_decide)
    if last.seconds_to_recover is not None:
        yield "Time to recover", _format_seconds(last.seconds_to_recover)


def why(deployment: StoredDeployment) -> RenderableType:
    status = deployment.status
    headline = _headline(deployment)
    rows = []
    shown = headline.plain
    last = status.last_decision
    if last:
        evidence = "" if last.message in shown else f": {last.message}"
        shown += evidence
        rows.append(("Last decision", f"{last.reason}, {_ago(last.time)}{evidence}"))
    if status.canary_revision and status.rollout:
        rows += _changed_fields(status.rollout.changed_fields, shown)
    if status.history:
        rows += _rollout_rows(status.history[0], shown)
    return Group(headline, "", _table([*rows, *_upcoming_rows(deployment), *_condition_rows(status, shown)]))


def history(status: Status) -> RenderableType:
    if not status.history:
        return Text("No rollout has ended yet.")
    rows = (
        (
            result.revision,
            result.outcome,
            result.reason,
            _ago(result.time),
            _format_seconds(result.seconds_to_decide),
            _format_seconds(result.seconds_to_recover),
            "; ".join(result.changed_fields or ["-"]),
            result.message,
        )
        for result in status.history
    )
    return _table(rows, "REVISION", "OUTCOME", "REASON", "WHEN", "DECIDE", "RECOVER", "CHANGED", "EVIDENCE")
