"""A runtime's log, which its server and its engine both write."""

import logging


def start() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("specfleet_runtime", "specfleet_protocol"):
        logging.getLogger(package).setLevel(logging.INFO)
