"""Test writes: to another process of this host, and to a running decode daemon."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace

import numpy as np

from kvxfer import KVCache, Sender, SetupError, TransferError
from kvxfer.daemon.ranks import pick_device
from kvxfer.doctor.findings import Finding, lack
from kvxfer.errors import FAILURES
from kvxfer.gpu.driver import NoSuchGpu
from kvxfer.protocol.choice import AS_ASKED, Code, NoTransport, Refusal
from kvxfer.settings import EndpointSettings
from kvxfer.transport.rdma.paths import GPU_MEMORY
from kvxfer.workload.loopback import run_loopback
from kvxfer.workload.pattern import Pattern
from kvxfer.workload.remote import RemoteDecode
from kvxfer.workload.settings import LoopbackSettings
from kvxfer.workload.synthetic import timed_send

_SHARING = "run both endpoints under one kernel, with a --socket-dir that both can write"
_FIXES = {
    "cuda-ipc": f"{_SHARING}, on GPUs that can reach each other (`nvidia-smi topo -p2p r`)",
    "shm": _SHARING,
    "rdma": "give a container /dev/infiniband, install ibverbs-providers and lift the memlock "
    "limit; then try `ib_write_bw` with the same NICs, GID index and MTU",
    "tcp": "let the firewall pass loopback traffic and decode's --data-port",
}
WRONG = "wrong bytes arrived, so do not use this transport: suspect the memory, NIC or IOMMU"
_CONNECTION_FIXES = {
    "auth": "give both endpoints the same secret, by --secret-file or KVXFER_SECRET",
    "expired": "start `kvxfer decode` with a --listen that this host can reach, and open its port",
    "protocol": "install the same release of kvxfer at both endpoints",
}


def write_locally(settings: EndpointSettings, transport: str, device: str) -> Finding:
    """This forks, so call it from a process that has started neither threads nor CUDA."""
    name = f"write {transport}"
    given = {field.name: getattr(settings, field.name) for field in fields(EndpointSettings)}
    # A daemon with these settings may be running, and hold the data port.
    given |= {"transport": transport, "device": device, "data_port": 0, "advertise": None}
    given |= {"num_layers": 2, "blocks_per_transfer": 4, "num_queries": 1, "pattern": "scattered"}
    loopback = LoopbackSettings(**given, warmup_iters=0, benchmark_iters=1)
    try:
        report = run_loopback(loopback, lambda *_: None)
    except FAILURES as error:
        return _failure(name, transport, error)
    if not report["verified"]:
        return Finding(name, "fail", "the data differs from what was sent", WRONG)
    what = f"{report['bytes']:,} bytes verified between two processes on {device}"
    return _success(name, settings, what, report["why"])


def write_to_decode(
    settings: EndpointSettings, to: str, devices: Mapping[str, str]
) -> Iterator[Finding]:
    """Send one block on each transport, from a pool on the device that `devices` gives it."""
    try:
        decode = RemoteDecode(to, settings)
    except (TransferError, SetupError) as error:
        fix = _CONNECTION_FIXES.get(getattr(error, "reason", ""), _CONNECTION_FIXES["expired"])
        yield Finding("decode", "fail", str(error), fix)
        return
    with decode:
        spec = decode.spec
        pool = f"{decode.num_blocks} blocks of {spec.num_layers} layers on {decode.device}"
        yield Finding("decode", "ok", f"{', '.join(decode.addresses)}: {pool}")
        lacking = 0
        for transport, device in devices.items():
            name = f"decode {transport}"
            try:
                yield _write(name, replace(settings, transport=transport), decode, device)
            except FAILURES as error:
                unshared = _unshared(name, settings, transport, error)
                lacking += bool(unshared)
                yield unshared or _failure(name, transport, error)
    if settings.transport == "auto" and lacking == len(devices) > 0:
        fix = "start decode with --transport auto, or mend its transport on this host"
        yield Finding("decode transport", "fail", "the two endpoints have none in common", fix)


def _write(name: str, settings: EndpointSettings, decode: RemoteDecode, device: str) -> Finding:
    id, spec = f"doctor-{secrets.token_hex(6)}", decode.spec
    whole = replace(spec, tp_size=1, tp_rank=0, layers=None)
    cache, table = KVCache.allocate(whole, 1, pick_device(device)), np.zeros(1, np.int64)
    with Sender(
        cache, **replace(settings, data_port=0, advertise=None).endpoint_options()
    ) as sender:
        peers = [sender.connect(address, settings.connect_timeout) for address in decode.addresses]
        why = next(peer["why"] for peer in peers if peer["transport"])
        try:
            decode.reserve([id], spec.block_size, "scattered")
        except TransferError as error:
            if error.reason != "rejected":
                raise
            # Its blocks belong to an engine, so the channel's own test is all that we may write.
            return _success(name, settings, "the channel's test copy passed", why)
        Pattern(cache).fill(id, table, spec.block_size)
        _, sent = timed_send(
            sender, decode.addresses, {id: table}, spec.block_size, settings.timeout
        )
        if wrong := decode.check():
            return Finding(name, "fail", wrong, WRONG)
    return _success(name, settings, f"{sent[0].nbytes:,} bytes verified by decode", why)


def _unshared(
    name: str, settings: EndpointSettings, transport: str, error: Exception
) -> Finding | None:
    """Tell a transport that decode lacks, or that is for one host, from one that is broken."""
    status, refusal = (
        lack(settings.transport == transport, transport == "rdma"),
        _why(transport, error),
    )
    if refusal is None or refusal.code in (Code.FAILED, Code.UNREACHABLE):
        return None
    if refusal.code is Code.OTHER_HOST:
        return Finding(name, status, refusal.text, _SHARING)
    # We offer it, or there would be no Sender.
    fix = f"start decode with --transport {transport}, which says what its host lacks"
    return Finding(name, status, f"decode does not offer it: {refusal.text}", fix)


def _success(name: str, settings: EndpointSettings, what: str, why: str) -> Finding:
    staged = f"{GPU_MEMORY}staged" in why and settings.gpu_memory != "staged"
    return Finding(
        name,
        "warn" if staged else "ok",
        f"{what}; {why.removeprefix(f'{AS_ASKED}; ')}",
        "GPUDirect is not in use: `--gpu-memory dmabuf` and `--gpu-memory peermem` each say why",
    )


def _failure(name: str, transport: str, error: Exception) -> Finding:
    refusal, fix = _why(transport, error), _FIXES[transport]
    if isinstance(error, NoSuchGpu):
        fix = "install a CUDA build of torch that this driver supports"
    elif isinstance(error, TransferError) and error.reason in ("expired", "closed", "limit"):
        fix = f"see that decode is ready and has a block free (`kvxfer status`); or {fix}"
    return Finding(name, "fail", refusal.text if refusal else str(error) or repr(error), fix)


def _why(transport: str, error: Exception) -> Refusal | None:
    """A failed negotiation lists every transport, of which only one was tried."""
    refusals = error.refusals if isinstance(error, NoTransport) else ()
    return next((each for each in refusals if each.transport == transport), None)
