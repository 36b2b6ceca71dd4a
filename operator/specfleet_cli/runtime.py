"""Commands that run a model, or load one that is running."""

import typer

app = typer.Typer()
