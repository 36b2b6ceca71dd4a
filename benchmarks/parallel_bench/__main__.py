"""`python -m parallel_bench [SECTION]...`. Linux only, with two cores."""

import argparse

from operator_bench.report import conclude, machine
from parallel_bench import failure, memory, speed

SECTIONS = {"pipeline": speed.pipeline, "failure": failure.measure, "memory": memory.measure, "speed": speed.tensor}


def main() -> None:
    parser = argparse.ArgumentParser(prog="parallel_bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", choices=("fp8", "checkpoint"), default="fp8")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)!r}")
    machine()
    results = [SECTIONS[name](options.model, options.weights) for name in options.sections or SECTIONS]
    conclude(
        all(met for met, _ in results), "; ".join(figure if met else f"{figure} (missed)" for met, figure in results)
    )


if __name__ == "__main__":
    main()
