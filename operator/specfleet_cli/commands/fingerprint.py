"""`specfleet fingerprint`, which names API keys without giving them away."""

import sys

import typer

from specfleet_api import refusals

app = typer.Typer()


@app.command()
def fingerprint() -> None:
    """Print the fingerprint of each API key on standard input, as status and `learning.excludedKeys` have it."""
    keys = sys.stdin.read().replace(",", " ").split()
    if not keys:
        raise typer.BadParameter("Standard input holds no key.")
    for key in keys:
        typer.echo(refusals.fingerprint(refusals.digest_of(key)))
