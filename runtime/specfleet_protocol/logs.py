"""The log of a server, its engine, or a gateway."""

import logging


def start() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("specfleet_runtime", "specfleet_gateway", "specfleet_protocol"):
        logging.getLogger(package).setLevel(logging.INFO)
