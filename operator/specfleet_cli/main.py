"""The entry point of the `specfleet` command."""

import typer

from specfleet_cli.commands import (
    bench,
    evaluate,
    fingerprint,
    gateway,
    models,
    operator,
    plan,
    pool,
    probe,
    sandbox,
    serve,
    train,
)
from specfleet_cli.plugin import commands as plugin

# Rich's formatting would double the time that `--help` takes.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
MODULES = (sandbox, serve, bench, pool, gateway, evaluate, plan, models, train, fingerprint, operator, plugin, probe)
for module in MODULES:
    app.add_typer(module.app)


@app.callback()
def specfleet() -> None:
    """Run language models with FP8 speculative decoding, on Kubernetes or alone."""


def main() -> None:
    app()
