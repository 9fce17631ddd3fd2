"""Reads the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def read(name):
    return (ROOT / "docs" / name).read_text()


def section(name, heading):
    """The text under a heading, up to the next heading of any level."""
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^##+ |\Z)", read(name), re.S | re.M)[1]


def code_blocks(text, language):
    return [code for found, code in _FENCED.findall(text) if found == language]


def without_code_blocks(text):
    return _FENCED.sub("", text)


def rows(text):
    """The cells of every row of every table."""
    lines = (line for line in text.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def first_column(text, pattern):
    return set(re.findall(pattern, " ".join(row[0] for row in rows(text))))
