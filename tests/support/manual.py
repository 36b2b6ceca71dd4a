"""The manual's fenced blocks, as a test can follow them. CONTRIBUTING.md explains their labels."""

import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]
PAGE_PATTERNS = ("*.md", "docs/*.md", "benchmarks/results/*.md", "examples/*/*.md", "kernels/*.md")
PAGES = [page for pattern in PAGE_PATTERNS for page in sorted(CHECKOUT.glob(pattern))]
PARSER = MarkdownIt("commonmark").enable("table")
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# What each label may name. A test in tests/docs runs every block of each.
PLACES = {
    "run": {
        "start": "The README's first steps, which leave a server running",
        "server": "Beside that server",
        "alone": "On a machine where nothing else listens",
        "bare": "Against an API server that has nothing of Specfleet's",
        "cluster": "Against an API server with the chart, the operator, and a Ready `chat` of stand-in pods",
    },
    "slow": {
        "server": "As above",
        "alone": "As above",
        "wheel": "In a new virtual environment",
        "sandbox": "As root, with the sandbox down",
        "nodes": "As above",
        "registry": "In the sandbox, with a registry, and without the chart",
        "demo": "With the sandbox as the named context",
        "outside": "With that registry and the hub",
        "inside": "In the sandbox, with only the bundle and an empty registry",
    },
}

# Everything in which a test differs from the page. Commands and manifests are otherwise as written.
STAND_INS = {
    r"(HuggingFaceTB/SmolLM2|meta-llama/Llama)-[\w.-]+": SMALL,
    r"--tensor-parallel 8": "--tensor-parallel 2",
    r" runtime:[\d.]+;": ";",  # the CUDA image
    r"\b10\.0\.0\.2\b": "localhost",
    r"\b10\.0\.0\.1\b|\bfirst\.example\b|(?<=//)(canary|stable)(?=:)": "127.0.0.1",
    r"--peer \S+": "--peer http://localhost:8000",
    r"--min-ratio \S+": "--min-ratio 0.001",  # no test may depend on speed
    r"registry\.example": "localhost:5000",
    r"mirror\.internal": "localhost:5001",
    r"(?= oci://)": " --plain-http",
    r"skopeo copy": "skopeo --insecure-policy copy --src-tls-verify=false --dest-tls-verify=false",
}


def scaled_down(text):
    for pattern, replacement in STAND_INS.items():
        text = re.sub(pattern, replacement, text)
    return text


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    label: str  # such as `run`, or nothing
    value: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def is_manifest(self):
        return self.language == "yaml" and not self.label

    def commands(self):
        """Each command, with the start of its output if the page shows that."""
        if self.language == "console":
            return re.findall(r"(?ms)^\$ (.*?)(?<!\\)\n(.*?)(?=^\$ |\Z)", self.text)
        if self.language == "python":
            return [(f"python -c {shlex.quote(self.text)}", "")]
        found, pending = [], ""
        for line in self.text.splitlines(keepends=True):
            pending += line
            if not line.endswith("\\\n") and _is_whole(pending):
                found, pending = [*found, pending.strip()], ""
        assert not pending, f"{self} does not parse"
        return [(command, "") for command in found if command and not command.startswith("#")]


def _is_whole(script):
    """An open here-document is only a warning to bash."""
    return not subprocess.run(["bash", "-n"], input=script, text=True, capture_output=True).stderr


def read(page):
    for token in PARSER.parse(page.read_text()):
        if token.type in ("fence", "code_block"):
            language, label, *_ = *shlex.split(token.info), "", ""
            name, _, value = label.partition("=")
            yield Block(page, token.map[0] + 1, language, name, value, token.content)


BLOCKS = [block for page in PAGES for block in read(page)]


def labelled(label, value=None):
    return [block for block in BLOCKS if block.label == label and value in (None, block.value)]
