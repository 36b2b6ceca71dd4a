"""What the operator's probe Job runs."""

from typing import Annotated

import typer

app = typer.Typer()


@app.command(hidden=True)
def probe(
    urls: list[str],
    prompt: Annotated[list[str], typer.Option(help="Repeats.")],
    max_tokens: Annotated[int, typer.Option(min=2)] = 64,
    api_key: Annotated[str | None, typer.Option(envvar="SPECFLEET_API_KEY")] = None,
) -> None:
    """Send each URL one completion after another, until stopped."""
    import asyncio

    from specfleet_checks.probe import run

    asyncio.run(run(urls, prompt, max_tokens, api_key and api_key.strip(), typer.echo))
