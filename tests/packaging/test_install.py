"""Installed outside the checkout, from a wheel and from a git URL, kvxfer runs."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.daemon.processes import GEOMETRY, ITERATION_BYTES, ROOT, WORKLOAD, environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
COMPILE = """
import pathlib, kvxfer.kernels._launcher, kvxfer.gpu.nvrtc
package = pathlib.Path(kvxfer.__file__).parent
assert kvxfer.gpu.nvrtc.compile_cubin(package / "native" / "move.cu", 90)
print(package)
"""


def output(*command, cwd, **env):
    env = environment(**env)
    env.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(folder):
    """The files that git does not ignore, as they are now. Returns their names."""
    names = output("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines()
    names = [name for name in names if (ROOT / name).exists()]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return names


def install_and_run(what, folder, *flags):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("platlib", vars={"platbase": folder}))
    python = folder / "bin/python"
    pip = sys.executable, "-m", "pip", "--python", python
    output(*pip, "install", "--no-deps", *flags, what, cwd=folder)
    # Lends the dependencies, but not the checkout: that folder's own .pth files are not read.
    ours = Path(sysconfig.get_path("platlib"))
    (packages / "dependencies.pth").write_text(str(ours))
    (packages / "nvidia").symlink_to(ours / "nvidia")  # NVRTC is looked for only here

    found = output(python, "-c", COMPILE, cwd=folder, XDG_CACHE_HOME=str(folder / "cache"))
    assert Path(found.strip()) == packages / "kvxfer"
    line = f"loopback --json {GEOMETRY} {WORKLOAD}".split()
    report = json.loads(output(folder / "bin/kvxfer", *line, cwd=folder))
    assert (report["verified"], report["bytes"]) == (True, 3 * ITERATION_BYTES)
    assert json.loads(output(folder / "bin/kvxfer", "bench", "rdma", "--json", cwd=folder))["cpu"]


def test_the_sdist_builds_a_wheel_that_is_whole_and_runs(tmp_path):
    source = tmp_path / "source"
    tracked = {name for name in copy_checkout(source) if name.startswith("kvxfer/")}
    (source / "kvxfer/native/_core.stale.so").touch()  # as a checkout has
    output(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)  # wheel from sdist
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")

    with tarfile.open(sdist) as archive:
        sources = {name.partition("/")[2] for name in archive.getnames()}
    assert {name for name in sources if name.startswith("kvxfer/")} == tracked
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("kvxfer/")}
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    extensions = "native/_core", "native/_fake_verbs", "kernels/_launcher"
    built = {f"kvxfer/{name}{ending}" for name in extensions for ending in (suffix, ".pyi")}
    files = {name for name in packed if not name.endswith("/")}
    assert files == {name for name in tracked if not name.endswith(".cc")} | built
    assert {"kvxfer/py.typed", "kvxfer/kernels/csrc/attention.cu"} <= files
    install_and_run(wheel, tmp_path / "venv")


def test_it_installs_from_a_git_url_and_runs(tmp_path):
    source = tmp_path / "source"
    copy_checkout(source)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in ("init",), ("add", "."), ("commit", "--no-gpg-sign", "--message=all"):
        output(*git, *words, cwd=source)
    quickly = "--config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"
    install_and_run(f"git+{source.as_uri()}", tmp_path / "venv", "--no-cache-dir", quickly)
