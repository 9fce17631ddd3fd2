"""`kvxfer install-pyverbs`: a pyverbs that loads, in the current environment."""

import ctypes
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from kvxfer.errors import SetupError

_SOURCE = "pyverbs==59.0"  # the last on PyPI; it has all of that rdma-core's source
_BUILD_TOOLS = ("cython==3.0.12", "scikit-build-core", "setuptools-scm", "cmake<4", "ninja")
_CHECK = "import pyverbs.device, pyverbs.mr, pyverbs.qp; print(pyverbs.__path__[0])"


def install_pyverbs(
    build: Annotated[
        bool, typer.Option("--build", help="Build it, even if the distribution has one.")
    ] = False,
    rdma_core: Annotated[
        Path | None,
        typer.Option(help="Build against the rdma-core under this prefix."),
    ] = None,
) -> None:
    """Get a working pyverbs into this Python environment.

    It links the distribution's package if that was built for this Python. Otherwise it builds one
    against the host's rdma-core, so that it shares its libibverbs with an engine's NCCL.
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


def find_libibverbs(prefix: Path) -> Path | None:
    patterns = ("lib*/libibverbs.so.1", "lib/*/libibverbs.so.1")
    return next((found for pattern in patterns for found in prefix.glob(pattern)), None)


def _build(prefix: Path | None, link: Path) -> None:
    library = find_libibverbs(prefix or Path("/usr"))
    if prefix and not library:
        raise ValueError(f"there is no libibverbs under {prefix}")
    if not library:
        raise SetupError("pyverbs needs libibverbs: apt-get install ibverbs-providers")
    library = library.absolute()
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
        options = "--no-deps", "--no-build-isolation", "--no-cache-dir"
        _run("fetching the source", *pip, "download", *options, "--dest", folder, _SOURCE)
        with tarfile.open(next(Path(folder).glob("pyverbs-*.tar.gz"))) as archive:
            archive.extractall(folder)
        source = next(Path(folder).glob("pyverbs-*/"))
        _retarget(source / "rdma-core", library)
        _run(
            f"building pyverbs against {library.resolve()}",
            *("sh", "-c", 'PATH=$0/bin:$PATH exec "$@"', folder),
            *(*pip, "wheel", *options, "--wheel-dir", folder),
            f"--config-settings=cmake.define.CMAKE_INSTALL_RPATH={library.parent}",
            # It only sets things up, so a quick build is worth more than quick code.
            "--config-settings=cmake.define.CMAKE_C_FLAGS_RELEASE=-O0",
            source,
        )
        if link.is_symlink():  # or pip would write through it, into the distribution's files
            link.unlink()
        wheel = next(Path(folder).glob("pyverbs-*.whl"))
        _run("installing", *pip, "--python", sys.executable, "install", "--force-reinstall", wheel)


def _retarget(source: Path, library: Path) -> None:
    """Link with the host's library alone: not the one in the source, and not libpython.

    The verbs ABI is stable. Calls that this library lacks, and those of librdmacm, become weak
    symbols: kvxfer makes none of them, and pyverbs loads without them.
    """
    maps = [source / "libibverbs/libibverbs.map.in", source / "librdmacm/librdmacm.map"]
    names = {name for each in maps for name in re.findall(r"(\w+);", each.read_text())}
    loaded, weak = ctypes.CDLL(str(library)), source / "weak.h"
    weak.write_text("".join(f"#pragma weak {n}\n" for n in names if not hasattr(loaded, n)))
    rules = "buildlib/pyverbs_functions.cmake"
    for name, old, new in (
        (rules, "${PYTHON_LIBRARIES} ibverbs rdmacm", f'"{library}" -Wl,-z,undefs'),
        (rules, " -fPIC ", f" -fPIC -include {weak} "),
        ("pyverbs/CMakeLists.txt", "add_subdirectory(providers", "# (providers"),
    ):
        (source / name).write_text((source / name).read_text().replace(old, new))


def _run(step: str, *command: str | Path) -> None:
    print(f"{step} ...", file=sys.stderr)
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        print(*result.stdout.splitlines()[-30:], sep="\n", file=sys.stderr)
        raise SetupError(f"{step} failed with status {result.returncode}")
