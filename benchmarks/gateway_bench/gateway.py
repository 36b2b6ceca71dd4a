"""Starts the gateway that the sections measure."""

from collections.abc import Iterator
from contextlib import contextmanager

import launcher


@contextmanager
def gateway(*flags: object) -> Iterator[launcher.Launched]:
    command = [launcher.SPECFLEET, "gateway", "--port=0", "--drain-timeout=0", *flags]
    with launcher.Launched(command, launcher.keyless()) as launched:
        yield launched.ready()
