"""The manual's Python examples run. Those of the daemons and engines are tested beside them."""

import sys

import pytest

from tests.daemon.processes import run
from tests.docs.pages import code_blocks, read, section

EXAMPLES = {
    "embedding.md": ["A first transfer", "With asyncio", "Fan-out"],
    "kernels.md": ["Kernels"],
    "shapes.md": ["Kinds of cache", "States in parts", "Quantizing on the way"],
}


@pytest.mark.parametrize(
    ("page", "heading"), [(page, heading) for page in EXAMPLES for heading in EXAMPLES[page]]
)
def test_an_example(page, heading):
    (code,) = code_blocks(section(page, heading), "python")
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize("page", EXAMPLES)
def test_no_example_of_these_pages_is_left_out(page):
    assert len(code_blocks(read(page), "python")) == len(EXAMPLES[page])


@pytest.mark.parametrize("transport", ["shm", pytest.param("cuda-ipc", marks=pytest.mark.gpu)])
def test_the_small_engine(transport):
    env = {"CUDA_VISIBLE_DEVICES": ""} if transport == "shm" else {}
    done = run("examples/engine.py", command=[sys.executable], env=env)
    assert done.stdout.startswith(f"over {transport}, the tokens of a single process"), done.stderr
