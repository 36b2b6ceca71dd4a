"""Lets a test call the sandbox's Services, and run servers that its pods can call."""

import contextlib
import ctypes
from pathlib import Path

from specfleet_sandbox.node.layout import FIRST_NODE


@contextlib.contextmanager
def in_the_sandboxs_network():
    """Moves this thread, and the threads and processes that it starts, into the node's network namespace."""
    libc = ctypes.CDLL(None)
    with (
        Path("/proc/thread-self/ns/net").open() as own,
        Path(f"/proc/{FIRST_NODE.pid}/ns/net").open() as node,
    ):
        assert libc.setns(node.fileno(), 0) == 0
        try:
            yield
        finally:
            assert libc.setns(own.fileno(), 0) == 0
