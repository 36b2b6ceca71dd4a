"""`python -m telemetry_bench [SECTION]...`. Linux only."""

from serving_bench.sections import run
from telemetry_bench import bounds, separation, speed

SECTIONS = {"separation": separation.measure, "bounds": bounds.measure, "speed": speed.measure}

if __name__ == "__main__":
    run("telemetry_bench", SECTIONS)
