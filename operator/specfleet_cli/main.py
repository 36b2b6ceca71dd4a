"""The entry point of the `specfleet` command."""

import os
import signal
import sys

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
    # Linux drops a signal for which a container's first process has no handler. A pod that was deleted before its
    # server had set one would run on for its whole grace period, and hold up a drain.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    app()
