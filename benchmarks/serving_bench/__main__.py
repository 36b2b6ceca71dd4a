"""`python -m serving_bench [SECTION]...`. Linux only."""

from harness.report import run_sections
from serving_bench import apis, first_token, neighbours, real_model, streaming

SECTIONS = {
    "first-token": first_token.measure,
    "apis": apis.measure,
    "streaming": streaming.measure,
    "prefix": real_model.prefix,
    "restart": real_model.restart,
    "neighbours": neighbours.measure,
}

if __name__ == "__main__":
    run_sections("serving_bench", SECTIONS)
