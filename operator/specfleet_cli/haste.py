"""Shortens the imports that are most of a short command's time. These are for entry points, which own their process."""

import atexit
import gc
import os
import sys
from importlib.util import find_spec, module_from_spec

THRESHOLD = 100_000  # new objects between two collections; Python's own is 700
# Packages whose `__init__` is skipped. Each only imports all its parts, the blocking client and oauthlib among them.
HOLLOW = ("kubernetes", "kubernetes.aio")


def hurry() -> None:
    """Not for servers, whose requests would wait for the longer collections."""
    gc.set_threshold(THRESHOLD)
    atexit.register(gc.freeze)  # or the interpreter would go through every object again as it exits
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # or it reads the metadata of every installed package
    for name in HOLLOW:
        if name not in sys.modules and (package := find_spec(name)):
            sys.modules[name] = module_from_spec(package)
