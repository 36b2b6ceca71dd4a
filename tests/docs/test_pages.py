"""What the manual points to exists, and each of its blocks is run or says why it cannot be."""

import re

import pytest
import typer

from manual import BLOCKS, CHECKOUT, PAGES, PARSER, PLACES, read
from specfleet_api.codegen.crd import custom_resource_definition
from specfleet_cli import reference
from specfleet_cli.main import app

COMMANDS = typer.main.get_command(app).commands


def spans(page):
    return [span for block in PARSER.parse(page.read_text()) for span in block.children or ()]


def links(page):
    targets = [span.attrGet("href") or span.attrGet("src") for span in spans(page)]
    return [target for target in targets if target]


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    blocks = PARSER.parse(page.read_text())
    headings = (blocks[n + 1].children for n, block in enumerate(blocks) if block.type == "heading_open")
    titles = ("".join(span.content for span in heading) for heading in headings)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    relative = [(page, link) for page in PAGES for link in links(page) if not re.match("[a-z]+:", link)]
    assert len(relative) > len(PAGES)
    assert [(page.name, link) for page, link in relative if not resolves(page, link)] == []


def test_the_readme_leads_to_every_page():
    linked = links(CHECKOUT / "README.md")
    assert [page.name for page in CHECKOUT.glob("docs/*.md") if f"docs/{page.name}" not in linked] == []


def is_accounted_for(block):
    match block.label:
        case "run" | "slow":
            return block.value in PLACES[block.label] and block.language in ("sh", "console", "python")
        case "make":
            return all(re.match("(sudo )?make ", command) for command, _ in block.commands())
        case "file":
            users = (other for other in read(block.page) if other.label in PLACES)
            return any(block.value in other.text.split() for other in users)
        case "unrun":
            return " " in block.value
    return block.is_manifest


def test_every_block_is_accounted_for():
    unaccounted = [str(block) for block in BLOCKS if not is_accounted_for(block)]
    assert unaccounted == [], "Label each, as CONTRIBUTING.md says."


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nls\n```",
        "    ls",
        "```sh run=mars\nls\n```",
        "```sh make\nls\n```",
        "```sh unrun\nls\n```",
        "```csv file=a\n```",
    ],
)
def test_a_block_that_nothing_would_check_is_found(tmp_path, text):
    page = tmp_path / "page.md"
    page.write_text(text)
    assert [is_accounted_for(block) for block in read(page)] == [False]


def mentions(program):
    """Returns the arguments of each use of the program in the manual, whether or not a test runs it."""
    inline = [span.content for page in PAGES for span in spans(page) if span.type == "code_inline"]
    scripts = [block.text.replace("\\\n", "") for block in BLOCKS if block.language in ("sh", "console")]
    call = rf"(?m)^(?:\$ |sudo |kubectl )?{program} ([a-z].*?)(?: -- | \| |#|$)"
    found = [words.split() for text in inline + scripts for words in re.findall(call, text)]
    assert len(found) > 20
    return found


def is_flag_of(command, flag):
    return any(flag in (*parameter.opts, *parameter.secondary_opts) for parameter in command.params)


def test_every_command_and_flag_that_is_named_exists():
    for name, *words in mentions("specfleet"):
        command = COMMANDS[name]
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = re.findall(r"(?<!\S)--[a-z-]+", " ".join(words))
        assert [flag for flag in flags if flag != "--help" and not is_flag_of(command, flag)] == [], name


def test_every_make_target_that_is_named_exists():
    makefile = (CHECKOUT / "Makefile").read_text()
    assert {target for target, *_ in mentions("make")} <= set(re.findall(r"(?<!\S)[a-z0-9-]+(?=[\s:])", makefile))


def test_the_fields_and_flags_that_replace_vllms_exist():
    page = (CHECKOUT / "docs/vllm.md").read_text()
    rows = [line.split("|") for line in page.split("\n## ")[1].splitlines() if line.startswith("| ")][1:]
    fields = [field for row in rows for field in re.findall("`(.+?)`", row[2])]
    uses = [("serve", row[3]) for row in rows] + re.findall(r"`specfleet (\w+)(.*?)`", page)
    flags = [(command, flag) for command, text in uses for flag in re.findall(r"--[a-z-]+", text)]
    assert min(len(fields), len(flags)) > 10

    for field in fields:
        schema = custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        for name in "spec", *field.split("."):
            assert name in schema["properties"], field
            schema = schema["properties"][name]
    for command, flag in flags:
        assert is_flag_of(COMMANDS[command], flag), flag


def test_the_command_reference_is_current():
    assert reference.PAGE.read_text() == reference.reference(), "Run `python -m specfleet_cli.reference`."
