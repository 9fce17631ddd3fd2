"""The manual's Python examples run, and its links lead somewhere."""

import re
import sys

import pytest

from tests.daemon.processes import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["docs/embedding.md", "docs/kernels.md"])
def test_the_example_of_a_page(page):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize("transport", ["shm", pytest.param("cuda-ipc", marks=pytest.mark.gpu)])
def test_the_small_engine(transport):
    env = {"CUDA_VISIBLE_DEVICES": ""} if transport == "shm" else {}
    done = run("examples/engine.py", command=[sys.executable], env=env)
    assert done.stdout.startswith(f"over {transport}, the tokens of a single process"), done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
