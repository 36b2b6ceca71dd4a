"""What the manual points to exists."""

import re
from pathlib import Path

import typer
from markdown_it import MarkdownIt

from specfleet_api.crd import definition
from specfleet_cli.main import app

CHECKOUT = Path(__file__).parents[2]
PARSER = MarkdownIt("commonmark").enable("table")


def links(page):
    spans = (span for block in PARSER.parse(page.read_text()) for span in block.children or ())
    return [target for span in spans if (target := span.attrGet("href") or span.attrGet("src"))]


def anchors(page):
    """As GitHub makes them."""
    blocks = PARSER.parse(page.read_text())
    headings = (blocks[n + 1].children for n, block in enumerate(blocks) if block.type == "heading_open")
    titles = ("".join(span.content for span in heading) for heading in headings)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]
    relative = [(page, link) for page in pages for link in links(page) if not re.match("[a-z]+:", link)]
    assert len(relative) > len(pages)
    assert [(page.name, link) for page, link in relative if not resolves(page, link)] == []


def test_the_fields_and_flags_that_replace_vllms_exist():
    page = (CHECKOUT / "docs/vllm.md").read_text()
    rows = [line.split("|") for line in page.split("\n## ")[1].splitlines() if line.startswith("| ")][1:]
    fields = [field for row in rows for field in re.findall("`(.+?)`", row[2])]
    uses = [("serve", row[3]) for row in rows] + re.findall(r"`specfleet (\w+)(.*?)`", page)
    flags = [(command, flag) for command, text in uses for flag in re.findall(r"--[a-z-]+", text)]
    assert min(len(fields), len(flags)) > 10

    for field in fields:
        schema = definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        for name in "spec", *field.split("."):
            assert name in schema["properties"], field
            schema = schema["properties"][name]
    commands = typer.main.get_command(app).commands
    for command, flag in flags:
        assert any(flag in parameter.opts for parameter in commands[command].params), flag
