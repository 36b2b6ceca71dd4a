"""Shortens the imports that are most of a short command's time. These are for entry points, which own their process."""

import atexit
import gc
import sys
from importlib.util import find_spec, module_from_spec

THRESHOLD = 100_000  # new objects between two collections; Python's own is 700


def hurry() -> None:
    """Not for servers, whose requests would wait for the longer collections."""
    gc.set_threshold(THRESHOLD)
    atexit.register(gc.freeze)  # or the interpreter would go through every object again as it exits
    # We use only `kubernetes.aio`. Its parent's `__init__` would load the blocking client, requests and oauthlib too.
    if "kubernetes" not in sys.modules and (package := find_spec("kubernetes")):
        sys.modules["kubernetes"] = module_from_spec(package)
