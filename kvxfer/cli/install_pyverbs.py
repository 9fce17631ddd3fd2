"""`kvxfer install-pyverbs`: a pyverbs that loads, in the current environment."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from kvxfer.errors import SetupError

_RELEASES = (59, 57)  # those on PyPI, as source; each loads against the same rdma-core only
_BUILD_TOOLS = ("cython==3.0.12", "scikit-build-core", "setuptools-scm", "cmake<4", "ninja")
_CHECK = "import pyverbs.device, pyverbs.mr, pyverbs.qp; print(pyverbs.__path__[0])"


def install_pyverbs(
    build: Annotated[
        bool, typer.Option("--build", help="Build it, even if the distribution has one.")
    ] = False,
    rdma_core: Annotated[
        Path | None,
        typer.Option(help="Build against the rdma-core 57 or 59 under this prefix."),
    ] = None,
) -> None:
    """Get a working pyverbs into this Python environment.

    It links the distribution's package if that was built for this Python. Otherwise it builds one
    against the host's rdma-core or, where that is of another version, against conda-forge's.
    """
    from kvxfer.transport.rdma.library import system_package

    link = Path(sysconfig.get_path("platlib"), "pyverbs")
    build = build or rdma_core is not None
    if build or _try_import().returncode:
        if not build and not link.exists() and (package := system_package()):
            link.unlink(missing_ok=True)
            link.symlink_to(package)
        else:
            _build(rdma_core, link)
    result = _try_import()
    if result.returncode:
        why = result.stderr.strip().rpartition("\n")[2]
        raise SetupError(f"pyverbs was installed but does not load: {why}")
    print(f"pyverbs works: {Path(result.stdout.strip()).resolve()}")


def _try_import() -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-c", _CHECK], capture_output=True, text=True)


def find_rdma_core(prefix: Path) -> tuple[Path, int] | None:
    """Return the library folder and release of an rdma-core that pyverbs can be built for."""
    for pattern in ("lib*/libibverbs.so.1.*", "lib/*/libibverbs.so.1.*"):
        for library in prefix.glob(pattern):
            for release in _RELEASES:
                if library.name.split(".")[4:5] == [str(release)]:  # libibverbs.so.1.14.59.0
                    return library.parent.resolve(), release
    return None


def _choose_rdma_core(prefix: Path | None) -> tuple[Path, int]:
    if found := find_rdma_core(prefix or Path("/usr")):
        return found
    if prefix:
        raise ValueError(f"there is no libibverbs of rdma-core 57 or 59 under {prefix}")
    prefix = Path(sys.prefix, "share", "rdma-core")
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda and not find_rdma_core(prefix):
        source = ("--override-channels", "-c", "conda-forge", f"rdma-core={_RELEASES[0]}")
        _run("fetching rdma-core", conda, "create", "-y", "-p", prefix, *source)
    if found := find_rdma_core(prefix):
        return found
    raise SetupError(
        "pyverbs needs rdma-core 57 or 59, which this host lacks. Install the distribution's "
        "python3-pyverbs and use its Python version; or install micromamba, and run this again; "
        "or give --rdma-core PREFIX"
    )


def _build(prefix: Path | None, link: Path) -> None:
    libraries, release = _choose_rdma_core(prefix)
    headers = ["pkg-config", "--exists", "libnl-3.0", "libnl-route-3.0"]
    if not all(map(shutil.which, ("cc", "pkg-config"))) or subprocess.run(headers).returncode:
        raise SetupError(
            "building pyverbs needs a C compiler, pkg-config and the libnl headers: "
            "apt-get install build-essential pkg-config libnl-3-dev libnl-route-3-dev"
        )
    with tempfile.TemporaryDirectory(prefix="kvxfer-pyverbs-") as folder:
        # An environment of its own, because newer Cythons cannot compile it.
        _run("making a build environment", sys.executable, "-m", "venv", folder)
        pip = (f"{folder}/bin/python", "-m", "pip")
        _run("fetching build tools", *pip, "install", *_BUILD_TOOLS)
        _run(
            f"building pyverbs {release} against {libraries}, which takes some minutes",
            *("sh", "-c", 'PATH=$0/bin:$PATH exec "$@"', folder),
            *(*pip, "wheel", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", folder),
            f"--config-settings=cmake.define.CMAKE_INSTALL_RPATH={libraries}",
            # It only sets things up, so a quick build is worth more than quick code.
            "--config-settings=cmake.define.CMAKE_C_FLAGS_RELEASE=-O0",
            f"pyverbs=={release}.0",
        )
        if link.is_symlink():  # or pip would write through it, into the distribution's files
            link.unlink()
        wheel = next(Path(folder).glob("pyverbs-*.whl"))
        _run("installing", *pip, "--python", sys.executable, "install", "--force-reinstall", wheel)


def _run(step: str, *command: str | Path) -> None:
    print(f"{step} ...", file=sys.stderr)
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        print(*result.stdout.splitlines()[-30:], sep="\n", file=sys.stderr)
        raise SetupError(f"{step} failed with status {result.returncode}")
