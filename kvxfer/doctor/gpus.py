"""The GPUs, and whether kvxfer can compile for them and hand their memory to a NIC."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

from kvxfer.doctor.findings import Finding, lack
from kvxfer.errors import SetupError
from kvxfer.gpu.device import COPY_KERNELS, open_device
from kvxfer.gpu.driver import architecture, call
from kvxfer.gpu.memory import DeviceMemory
from kvxfer.gpu.nvrtc import CompileError, compile_cubin
from kvxfer.settings import EndpointSettings
from kvxfer.transport.rdma import ports
from kvxfer.transport.rdma.gpu import bus_id, export_dmabuf

_PEERMEM = ("module/nvidia_peermem", "kernel/mm/memory_peers/nv_mem")


@dataclass
class Gpus:
    """What the driver says. Each of the errors is "" if there was none."""

    descriptions: list[str] = field(default_factory=list)
    bus_ids: list[str] = field(default_factory=list)
    chosen: int | None = None
    """The one that the settings put a pool on, if it works."""
    error: str = ""
    nvrtc_error: str = ""
    dmabuf_error: str = ""


def survey(settings: EndpointSettings) -> Gpus:
    """Ask in a child, as a process that has started CUDA cannot fork the test writes."""
    wanted = None if _on_host(settings) else int(settings.device.partition(":")[2] or 0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        try:
            return child.submit(_survey, wanted).result()
        except BrokenProcessPool:
            return Gpus(error="the process that asked the CUDA driver crashed")


def _on_host(settings: EndpointSettings) -> bool:
    return settings.device == "cpu" or (settings.device, settings.transport) == ("auto", "shm")


def _survey(wanted: int | None) -> Gpus:
    found = Gpus()
    try:
        for gpu in range(call("cuDeviceGetCount")):
            found.descriptions.append(_describe(gpu))
            found.bus_ids.append(bus_id(gpu))
        if wanted is not None:
            memory = DeviceMemory(wanted, 1)
            found.chosen = wanted
    except SetupError as error:
        found.error = str(error)
    try:
        if found.chosen is not None:
            open_device(found.chosen)
        elif wanted is not None:  # so that an image can be checked on a host with no GPU
            compile_cubin(COPY_KERNELS, 90)
    except (CompileError, SetupError) as error:
        found.nvrtc_error = str(error)
    if found.chosen is not None:
        try:
            with export_dmabuf(found.chosen, memory.address, memory.size):
                pass
        except SetupError as error:
            found.dmabuf_error = str(error)
    return found


def _describe(gpu: int) -> str:
    name = call("cuDeviceGetName", 256, gpu).partition(b"\0")[0].decode(errors="replace").strip()
    size, cuda = call("cuDeviceTotalMem", gpu) / 2**30, call("cuDriverGetVersion")
    driver = f"driver for CUDA {cuda // 1000}.{cuda % 1000 // 10}"
    return f"{name}, {size:.0f} GiB, sm_{architecture(gpu)}, PCI {bus_id(gpu)}, {driver}"


def check_gpus(gpus: Gpus, settings: EndpointSettings) -> Iterator[Finding]:
    for number, description in enumerate(gpus.descriptions):
        yield Finding(f"gpu {number}", "ok", description)
    if gpus.error:
        asked = settings.device not in ("auto", "cpu") or settings.transport == "cuda-ipc"
        asked |= settings.gpu_memory in ("dmabuf", "peermem")
        yield Finding(
            "gpu",
            lack(asked or bool(gpus.descriptions)),
            gpus.error,
            "see that `nvidia-smi` lists the GPU with memory free, that CUDA_VISIBLE_DEVICES "
            "includes it, and that a container has `--gpus`; or use --device cpu",
        )
    if _on_host(settings):
        yield Finding("nvrtc", "skip", "no GPU is in use")
    elif gpus.nvrtc_error:
        fix = "install a CUDA build of torch, for a CUDA version no newer than the driver's"
        yield Finding("nvrtc", lack(gpus.chosen is not None), gpus.nvrtc_error, fix)
    else:
        loads = "" if gpus.chosen is None else f", and cuda:{gpus.chosen} loads them"
        yield Finding("nvrtc", "ok", f"compiles the copy kernels{loads}")


def check_gpudirect(gpus: Gpus, settings: EndpointSettings, rdma: bool) -> Iterator[Finding]:
    """One of the two ways is enough. `rdma` says whether the settings would use a NIC."""
    if gpus.chosen is None:
        yield from (Finding(name, "skip", "no GPU is in use") for name in ("dma-buf", "peermem"))
        return
    peermem = any((ports.SYSFS / path).exists() for path in _PEERMEM)
    missed = rdma and settings.gpu_memory == "auto" and bool(gpus.dmabuf_error) and not peermem
    yield Finding(
        "dma-buf",
        lack(settings.gpu_memory == "dmabuf", missed) if gpus.dmabuf_error else "ok",
        gpus.dmabuf_error or f"cuda:{gpus.chosen} exports its memory",
        "use NVIDIA's open kernel modules, on Linux 5.12 or later",
    )
    yield Finding(
        "peermem",
        "ok" if peermem else lack(settings.gpu_memory == "peermem", missed),
        f"nvidia-peermem is {'loaded' if peermem else 'not loaded'}",
        "run `modprobe nvidia-peermem` on the host",
    )
