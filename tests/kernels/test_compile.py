"""NVRTC needs no GPU, so every source is compiled wherever the tests run."""

import subprocess
import sys
from pathlib import Path

import pytest

import kvxfer
from kvxfer.gpu import nvrtc
from tests.daemon.processes import GEOMETRY, WORKLOAD, patched, report

# test_attention_plans.py compiles these, as they are planned.
ATTENTION = {"attention", "attention_scalar", "decode", "merge", "prefill", "schedule"}
SOURCES = sorted(x for x in Path(kvxfer.__file__).parent.rglob("*.cu") if x.stem not in ATTENTION)
STORE = (
    "K_BYTES=16 K_HEADS=8 K_VECTORS=16 K_PAGE_SIZE=16 "
    "V_BYTES=2 V_HEADS=1 V_VECTORS=3 V_PAGE_SIZE=16 "
)
POSITIONS = "APPEND_INDPTR_T=int KV_INDPTR_T=i64 LENGTHS_T=int "
ROPE = (
    "POSITIONS_T=i64 INDICES_T=int TABLE_T=float Q_HEADS=32 KV_HEADS=8 DIM=128 "
    "ROTARY_DIM=64 VECTOR=8 TABLE_VECTOR=4 PAGE_SIZE=16 ELEMENT_T=BFloat16 "
)
# Between them, the variants of a file take each of its branches. Other files need no defines.
VARIANTS = {
    "kernels/csrc/store.cu": [
        STORE + "APPEND=0 INDICES_T=i64",
        STORE + "APPEND=1 BATCH_INDICES_T=int POSITIONS_T=int KV_INDICES_T=i64 KV_INDPTR_T=int",
    ],
    "kernels/csrc/positions.cu": [
        POSITIONS + "TOKENS=1 PAGED=0",
        POSITIONS + "TOKENS=0 PAGED=1",
    ],
    "kernels/csrc/rope.cu": [
        ROPE + "NEOX=1 STORE=0 SCALE_TENSORS=0 CACHE_T=BFloat16",
        ROPE + "NEOX=0 STORE=1 SCALE_TENSORS=0 CACHE_T=BFloat16",
        ROPE + "NEOX=1 STORE=1 SCALE_TENSORS=1 CACHE_T=E4M3",
    ],
}


@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_every_source_compiles(source, arch):
    name = source.relative_to(Path(kvxfer.__file__).parent).as_posix()
    for variant in VARIANTS.get(name, [""]):
        defines = dict(pair.split("=") for pair in variant.split())
        assert nvrtc.compile_cubin(source, arch, defines).startswith(b"\x7fELF")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "value.h").write_text("constexpr int VALUE = 1;")
    path = tmp_path / "fill.cu"
    path.write_text('#include "value.h"\n__global__ void fill(int* p) { *p = VALUE + MORE; }')
    return path


def test_the_second_compilation_comes_from_the_cache(source, monkeypatch):
    first = nvrtc.compile_cubin(source, 90, {"MORE": 1})
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: pytest.fail("compiled again"))
    assert nvrtc.compile_cubin(source, 90, {"MORE": 1}) == first


def test_defines_headers_and_architecture_each_give_new_code(source):
    cubins = {nvrtc.compile_cubin(source, a, {"MORE": n}) for a, n in [(90, 1), (90, 5), (80, 1)]}
    source.with_name("value.h").write_text("constexpr int VALUE = 70;")
    assert len(cubins | {nvrtc.compile_cubin(source, 90, {"MORE": 1})}) == 4


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx(path):
    name = path.relative_to(Path(kvxfer.__file__).parent).as_posix()
    defines = dict(pair.split("=") for pair in VARIANTS.get(name, [""])[0].split())
    ptx = nvrtc.compile_cubin(path, 990, defines)
    assert b"\n.target sm_1" in ptx and ptx.endswith(b"\0")


def test_ptx_is_for_the_newest_architecture_that_the_gpu_can_run():
    known = [80, 90, 100, 101, 120]  # as NVRTC 12.8
    targets = [nvrtc._target(arch, known) for arch in (90, 100, 103, 121)]
    assert targets == ["sm_90a", "sm_100", "compute_101", "compute_120"]


@pytest.mark.gpu
def test_the_copy_kernels_run_from_ptx():
    older = "from kvxfer.gpu import nvrtc; nvrtc._target = lambda *_: 'compute_80'"
    line = f"loopback --device cuda --transport cuda-ipc {GEOMETRY} {WORKLOAD}"
    assert report(line, command=patched(older))["verified"]


def test_a_damaged_cache_entry_is_replaced(source):
    first = nvrtc.compile_cubin(source, 90, {"MORE": 1})
    (entry,) = (source.parent / "cache/kvxfer").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-9])
    assert nvrtc.compile_cubin(source, 90, {"MORE": 1}) == first
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_does_no_harm(source):
    (source.parent / "cache").write_text("a file where the folder should be")
    assert nvrtc.compile_cubin(source, 90, {"MORE": 1}).startswith(b"\x7fELF")


def test_an_error_quotes_the_compiler(source):
    with pytest.raises(nvrtc.CompileError, match=r'fill\.cu\(2\).*"MORE" is undefined'):
        nvrtc.compile_cubin(source, 90)


def test_a_missing_nvrtc_says_what_to_install(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(nvrtc.CompileError, match="nvidia-cuda-nvrtc"):
        nvrtc.compile_cubin(source, 90)


def test_compiling_does_not_load_torch():
    code = "import sys, kvxfer.gpu.nvrtc; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(kvxfer.__file__).parents[1])
