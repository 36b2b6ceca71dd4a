"""The resource that the demo deploys, and the requests that it sends."""

import itertools
from collections.abc import Iterator
from typing import Any

from specfleet_api.resource import GROUP, KIND, VERSION
from specfleet_sandbox.cluster import Manifest

DemoRequest = dict[str, Any]  # The arguments of specfleet_checks.client.Client.generate.

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOWER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODELS = (MODEL, SLOWER_MODEL)

QUESTIONS = (
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "Why is the sky blue? Answer in one sentence.",
)

PASSAGES = (
    "The night train leaves the harbour station at ten, climbs through the pine forest, and reaches the mountain "
    "village shortly before dawn. Passengers who want breakfast should tell the guard when he checks their tickets.",
    "To reset the router, hold the small button on the back for fifteen seconds, wait until the green light stops "
    "blinking, and then sign in again with the password that is printed on the label underneath.",
    "Our bakery opens at six on weekdays and at eight on Sundays. We bake rye bread, almond cakes and cinnamon rolls "
    "every morning, and whatever is left at closing time goes to the shelter across the river.",
)

SUBJECTS = (
    "a lighthouse keeper who collects lost umbrellas",
    "the last market on a flooded planet",
    "an orchestra stranded in a desert",
    "a fox who learns to read maps",
    "two rival clockmakers in winter",
)

# It is small, so that it fits on two cores beside two pods.
GATEWAY: Manifest = {
    "replicas": 1,
    "redaction": "Secrets",
    "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
}


def deployment(name: str, model: str = MODEL, weights: str = "fp8", **spec: Any) -> Manifest:
    return {
        "apiVersion": f"{GROUP}/{VERSION}",
        "kind": KIND,
        "metadata": {"name": name},
        "spec": {
            "gpus": 0,
            "model": {"name": model, "weights": weights, "maxContext": 1024, "kvCache": {"size": "128Mi"}},
            # A core for each pod. It requests a little less, so that two pods and the operator fit on two cores.
            "resources": {"requests": {"cpu": "800m"}, "limits": {"cpu": 1, "memory": "3Gi"}},
            **spec,
        },
    }


def chat(text: str, **options: Any) -> DemoRequest:
    return {"prompt": [{"role": "user", "content": text}], "max_tokens": 48, "temperature": 0, **options}


def long_story() -> DemoRequest:
    """A sampled response that lasts until its pod has been found and killed."""
    return chat(f"Tell a long story about {SUBJECTS[0]}.", max_tokens=900, ignore_eos=True, temperature=0.7, seed=7)


def copying() -> Iterator[DemoRequest]:
    """Requests whose output repeats the prompt, as edits and quotations do. A suffix drafter predicts it well."""
    for passage in itertools.cycle(PASSAGES):
        opening = " ".join(passage.split()[:4])
        yield {
            "prompt": f"Draft:\n{passage}\n\nExact copy of the draft:\n{opening}",
            "max_tokens": 40,
            "temperature": 0,
        }


def writing() -> Iterator[DemoRequest]:
    """Requests for sampled stories, each with a new seed, which no drafter can look up."""
    for seed, subject in enumerate(itertools.cycle(SUBJECTS)):
        yield chat(f"Begin a strange story about {subject}.", temperature=1, seed=seed)
