"""The names of the objects that a deployment owns.

A suffix is joined to the deployment's name with a dot, which makes `dns_label` add a hash. The Service for the ranks of
`chat` therefore cannot collide with the Service of a deployment that is itself named `chat-ranks`.
"""

import hashlib
import re

MAX_LABEL_LENGTH = 63  # The limit for both a DNS label and a label's value.
HASH_LENGTH = 8


def dns_label(name: str) -> str:
    """The name itself if it is valid for a Service, and otherwise a similar one that a hash keeps unique."""
    if len(name) <= MAX_LABEL_LENGTH and re.fullmatch(r"[a-z][-a-z0-9]*", name):
        return name

    stem = name.replace(".", "-")
    if not name[0].isalpha():
        stem = f"m-{stem}"
    suffix = f"-{hashlib.sha256(name.encode()).hexdigest()[:HASH_LENGTH]}"
    return stem[: MAX_LABEL_LENGTH - len(suffix)].rstrip("-") + suffix


def label_value(name: str) -> str:
    return name if len(name) <= MAX_LABEL_LENGTH else dns_label(name)


def stage_pod_name(group: str, stage: int) -> str:
    return f"{group}-{stage}"


def ranks_service_name(deployment: str) -> str:
    return dns_label(f"{deployment}.ranks")


def pods_service_name(deployment: str) -> str:
    return dns_label(f"{deployment}.pods")


def pool_service_name(deployment: str, pool: str) -> str:
    return dns_label(f"{deployment}.pool.{pool}")


def gateway_name(deployment: str) -> str:
    return dns_label(f"{deployment}.gateway")


def runtime_policy_name(deployment: str) -> str:
    return dns_label(f"{deployment}.runtime")


def pool_policy_name(deployment: str) -> str:
    return dns_label(f"{deployment}.pool")
