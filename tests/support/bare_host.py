"""Runs a module as `python -m` does, on a host that has only torch, triton, transformers and pytest.

Every other installed package is hidden, except those that these four require.
"""

import runpy
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = ("torch", "triton", "transformers", "pytest")


def with_requirements(names):
    found = set()
    pending = list(names)
    while pending:
        name = canonicalize_name(pending.pop())
        if name not in found:
            found.add(name)
            requirements = map(Requirement, metadata.requires(name) or [])
            pending += [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def hide_other_packages():
    kept = with_requirements(PACKAGES) | {"specfleet"}  # The Makefile puts our own source on the path.
    for module, distributions in metadata.packages_distributions().items():
        if kept.isdisjoint(map(canonicalize_name, distributions)) and module not in sys.stdlib_module_names:
            sys.modules[module] = None  # Importing it now fails, and `find_spec` finds nothing.


if __name__ == "__main__":
    hide_other_packages()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
