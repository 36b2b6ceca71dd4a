"""Commands for the one-node cluster, the images and the demo."""

import typer

app = typer.Typer()
