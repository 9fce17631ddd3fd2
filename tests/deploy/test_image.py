"""What can be checked of the images without building them."""

import re
import shlex

import pytest

from tests.daemon.processes import ROOT
from tests.deploy.support import DEPLOY, output

FILES = sorted((DEPLOY / "image").glob("Dockerfile*"))
each_dockerfile = pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)


def instructions(path, keyword):
    return re.findall(rf"^{keyword} (.*)", path.read_text().replace("\\\n", ""), re.M)


@each_dockerfile
def test_it_copies_exactly_what_the_context_has_and_ends_without_root(path):
    copies = [line for line in instructions(path, "COPY") if not line.startswith("--from")]
    sources = {source for line in copies for source in shlex.split(line)[:-1]}
    assert sources == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / source).exists() for source in sources)
    (uid,) = re.findall(r"--uid (\d+)", (DEPLOY / "image/prepare").read_text())
    assert instructions(path, "USER") == [f"{uid}:{uid}"]


@pytest.mark.slow
@each_dockerfile
def test_shellcheck_accepts_its_commands(path):
    script = "\n".join(instructions(path, "RUN"))
    assert "kvxfer install-pyverbs" in script
    output("shellcheck", "--shell=sh", "-", DEPLOY / "image/prepare", input=script)


def test_the_vllm_image_has_the_releases_that_are_tested():
    tested = (ROOT / "tests/vllm_rig/install").read_text()
    image = (DEPLOY / "image/Dockerfile.vllm").read_text()
    assert "vllm==" + re.search(r"vllm-openai:v(\S+)", image)[1] in tested
    assert re.search(r"vllm-router==\S+", image)[0] in tested
