"""`specfleet models`, which says which models in a folder can be served."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from specfleet_cli import extras

app = typer.Typer()


@app.command()
def models(
    folder: Annotated[
        Path,
        typer.Argument(
            exists=True,
            file_okay=False,
            help="A folder of models' folders, or of files NAME_config.json, with any NAME_hf_quant_config.json.",
        ),
    ],
    output: Annotated[Literal["text", "json"], typer.Option("--output", "-o", help="The output's format.")] = "text",
) -> None:
    """Say which of a folder of models can be served, and why each of the others is refused.

    It reads only their configs, with the checks that a server makes before it downloads weights.
    """
    extras.require("runtime", "torch", "transformers", "llguidance")
    from specfleet_runtime.sizing.report import describe_verdict
    from specfleet_runtime.sizing.survey import survey_folder

    try:
        verdicts = survey_folder(folder)
    except OSError as error:
        raise typer.BadParameter(f"{error.filename} cannot be read: {error.strerror}.", param_hint="FOLDER") from None
    if not verdicts:
        raise typer.BadParameter("it holds no model's config.", param_hint="FOLDER")

    num_served = sum(verdict.served for verdict in verdicts)
    if output == "json":
        summary = {"served": num_served, "total": len(verdicts), "models": [asdict(verdict) for verdict in verdicts]}
        typer.echo(json.dumps(summary, indent=2))
        return
    for verdict in verdicts:
        typer.echo(describe_verdict(verdict))
    typer.echo(f"{num_served} of {len(verdicts)} can be served.")
