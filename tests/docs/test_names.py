"""What the manual links to and names exists, and it uses the glossary's words."""

import re

import pytest
import typer

from kvxfer.cli.app import app
from tests.docs.pages import PAGES, ROOT, without_code_blocks

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@every_page
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@every_page
def test_paths(page):
    folders = "deploy|docs|examples|kvxfer|scripts|tests"
    paths = re.findall(rf"(?<![\w/])(?:{folders})/[\w./@-]*(?<!\.)", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@every_page
def test_modules_that_are_run(page):
    for module in re.findall(r"-m ((?:kvxfer|tests)[\w.]*)", page.read_text()):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


@every_page
def test_commands_and_their_flags(page):
    text = page.read_text().replace("\\\n", "")
    for line in re.findall(r"(?:`|^ {4}|^\$ |-m )kvxfer ([a-z][^`#\n]*)", text, re.M) + re.findall(
        r"^kvxfer ([a-z][^`#\n]* --[^`#\n]*)", text, re.M
    ):
        command, words = typer.main.get_command(app), line.split()
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word.replace("_", "-") for word in words if word.startswith("--")} <= known, line


@every_page
def test_no_private_words(page):
    """Names on the wire are exempt, as they stand in code spans."""
    prose = re.sub(r"`[^`]*`", "", without_code_blocks(page.read_text()))
    words = r"life|legs?|boards?|bells?|lanes?|tall(?:y|ies)|switchboards?|tickets?|mailbox(?:es)?"
    assert re.findall(rf"\b(?:{words}|(?:both|two) ends|(?:an|either) end)\b", prose, re.I) == []
