"""Compile CUDA C++ files with NVRTC, so that installing needs no CUDA toolkit."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

_DIGEST_BYTES = hashlib.sha256().digest_size


class CompileError(RuntimeError):
    """NVRTC is missing, or it refused a source file."""


def compile_cubin(path: Path, arch: int, defines: Mapping[str, object] | None = None) -> bytes:
    """Return the machine code of `path` for compute capability `arch` (90 for an H100).

    For a GPU that is newer than NVRTC, it returns PTX, which the driver compiles as it loads.
    The source may include the `.h` and `.cuh` files beside it, and nothing else. Results are
    cached under `$XDG_CACHE_HOME/kvxfer`; a cache that is damaged or cannot be written only
    costs time. Needs no GPU. Raises `CompileError`.
    """
    nvrtc, version = _load_nvrtc()
    source = path.read_bytes()
    headers = {
        file.name.encode(): file.read_bytes()
        for file in sorted(path.parent.iterdir())
        if file.suffix in (".h", ".cuh")
    }
    options = [
        f"--gpu-architecture={_target(arch, nvrtc.nvrtcGetSupportedArchs()[1])}",
        "--std=c++17",
    ]
    for name, value in sorted((defines or {}).items()):
        options.append(f"-D{name}={int(value) if isinstance(value, bool) else value}")

    key = hashlib.sha256(repr((version, options, source, headers)).encode()).hexdigest()
    entry = _cache_folder() / f"{path.stem}-sm{arch}-{key[:32]}"
    cubin = _read_entry(entry)
    if cubin is None:
        cubin = _compile(nvrtc, path.name, source, headers, options)
        _write_entry(entry, cubin)
    return cubin


def _target(arch: int, known: Collection[int]) -> str:
    if arch not in known and (older := [each for each in known if each < arch]):
        return f"compute_{max(older)}"
    # Hopper's warpgroup instructions exist only in the "a" target.
    return f"sm_{arch}{'a' if arch == 90 else ''}"


def _load_nvrtc() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise CompileError(
            "NVRTC, which compiles kvxfer's GPU kernels, could not be loaded. It comes with CUDA "
            "builds of torch; otherwise install nvidia-cuda-nvrtc in the major version of "
            f"cuda-bindings. ({error})"
        ) from error
    return nvrtc, (major, minor)


def _compile(
    nvrtc: Any, name: str, source: bytes, headers: dict[bytes, bytes], options: list[str]
) -> bytes:
    status, program = nvrtc.nvrtcCreateProgram(
        source, name.encode(), len(headers), list(headers.values()), list(headers)
    )
    if status:
        raise CompileError(f"NVRTC could not read {name}: {status.name}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            text = log.rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"NVRTC could not compile {name} ({' '.join(options)}):\n{text}")
        kind = "PTX" if "=compute_" in options[0] else "CUBIN"
        cubin = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        (status,) = getattr(nvrtc, f"nvrtcGet{kind}")(program, cubin)
        if status:
            raise CompileError(f"NVRTC gave no code for {name}: {status.name}")
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME", "")
    return Path(root if os.path.isabs(root) else os.path.expanduser("~/.cache"), "kvxfer")


def _read_entry(entry: Path) -> bytes | None:
    """An entry is a digest, then the code. Code that another user left there is never run."""
    try:
        with entry.open("rb") as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            digest, cubin = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write_entry(entry: Path, cubin: bytes) -> None:
    """Write and rename, as the ranks of one engine all compile the same file at once."""
    if not entry.is_absolute():  # a user without a home folder
        return
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=entry.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(hashlib.sha256(cubin).digest() + cubin)
            os.replace(temporary, entry)
        except OSError:
            os.unlink(temporary)
