"""Commands that act on a Kubernetes cluster."""

import typer

app = typer.Typer()
