"""Finding and loading pyverbs, which cannot be a dependency: it must match the host's rdma-core."""

import ctypes
import importlib
import importlib.util
import logging
import os
import re
import sys
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from types import SimpleNamespace

from kvxfer.errors import SetupError

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_SYSTEM_FOLDERS = ("/usr/lib/python3/dist-packages", f"/usr/lib64/python{_VERSION}/site-packages")
_NAMES = {
    "base": ("PyverbsCM",),
    "cq": ("CQ", "CompChannel"),
    "device": ("Context",),
    "mr": ("MR", "DmaBufMR"),
    "pd": ("PD",),
    "pyverbs_error": ("PyverbsError",),
    "qp": ("QP", "QPCap", "QPInitAttr"),
}
_FORK_UNPROTECTED = 0  # IBV_FORK_DISABLED
_FIX = "run `kvxfer install-pyverbs`"


class Missing(SetupError):
    """Something that RDMA needs, with the advice apart, as `kvxfer doctor` shows it."""

    def __init__(self, what: str, fix: str = "") -> None:
        super().__init__(f"{what}: {fix}" if fix else what)
        self.what, self.fix = what, fix


def system_package() -> Path | None:
    """Return the distribution's pyverbs, if it has one that was built for this Python."""
    for folder in _SYSTEM_FOLDERS:
        package = Path(folder, "pyverbs")
        if (package / f"base{EXTENSION_SUFFIXES[0]}").exists():
            return package
    return None


@cache
def pyverbs() -> SimpleNamespace:
    """Return the pyverbs classes that we use, and its `folder`; or raise Missing."""
    if importlib.util.find_spec("pyverbs") is None:
        _adopt_system_package()
    # Importing it calls `logging.basicConfig`, which does nothing while the root has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        found = {
            name: getattr(importlib.import_module(f"pyverbs.{module}"), name)
            for module, names in _NAMES.items()
            for name in names
        }
    except (ImportError, AttributeError) as error:
        what = f"pyverbs does not load ({error}); it must match the host's rdma-core"
        raise Missing(what, _FIX) from None
    finally:
        logging.root.removeHandler(placeholder)
    return SimpleNamespace(**found, folder=sys.modules["pyverbs"].__path__[0])


def rdma_core_release() -> int:
    """That of the libibverbs that pyverbs has loaded, or 0 if its file's name does not tell."""
    pyverbs()
    found = re.search(r"/libibverbs\.so\.1\.\d+\.(\d+)", Path("/proc/self/maps").read_text())
    return int(found[1]) if found else 0


def protect_from_forks() -> None:
    """Keep registered pages from a forked child, on a kernel that needs it; or raise Missing.

    Before Linux 5.12, a parent that writes such a page after a fork gets a copy of it, while the
    NIC goes on using the child's.
    """
    pyverbs()
    library = ctypes.CDLL("libibverbs.so.1", os.RTLD_NOLOAD)
    if not hasattr(library, "ibv_is_fork_initialized"):
        raise Missing("this host's rdma-core is too old", "install release 35 or later")
    if library.ibv_is_fork_initialized() == _FORK_UNPROTECTED and library.ibv_fork_init():
        raise Missing(
            "this kernel needs registered memory protected from forks, but another library in the "
            "process has registered some without that",
            "set RDMAV_FORK_SAFE=1, or use Linux 5.12 or later",
        )


def _adopt_system_package() -> None:
    """Import that one package, without putting the distribution's others on the path."""
    package = system_package()
    spec = PathFinder.find_spec("pyverbs", [str(package.parent)]) if package else None
    if spec is None:
        raise Missing(f"pyverbs is not installed for Python {_VERSION}", _FIX)
    sys.modules["pyverbs"] = importlib.util.module_from_spec(spec)
