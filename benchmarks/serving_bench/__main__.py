"""`python -m serving_bench [SECTION]...`. Linux only."""

import argparse

from operator_bench.report import conclude, machine
from serving_bench import first_token, real_model, streaming

SECTIONS = {
    "first-token": first_token.measure,
    "streaming": streaming.measure,
    "prefix": real_model.prefix,
    "restart": real_model.restart,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="serving_bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(names) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)!r}")
    machine()
    results = [SECTIONS[name]() for name in names]
    conclude(
        all(met for met, _ in results), "; ".join(figure if met else f"{figure} (missed)" for met, figure in results)
    )


if __name__ == "__main__":
    main()
