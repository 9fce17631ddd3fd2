"""One open port: its registrations and queue pairs, which pyverbs owns."""

import ctypes
import errno
import logging
import os
import resource
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, NamedTuple

from kvxfer.errors import SetupError
from kvxfer.native import _core
from kvxfer.settings import Network
from kvxfer.transport.rdma import gids
from kvxfer.transport.rdma.library import pyverbs
from kvxfer.transport.rdma.nic_info import NicInfo
from kvxfer.transport.rdma.ports import Port
from kvxfer.util import forks
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer.rdma"))

# From the verbs ABI. pyverbs has moved its enums between releases.
_LOCAL_WRITE, _REMOTE_WRITE, _RELAXED_ORDERING = 1, 2, 1 << 20
_RELIABLE_CONNECTED = 2
_GRH_REQUIRED = 1
_MAX_WRITE = 1 << 30
_MAX_REGION = 1 << 30  # pyverbs keeps the GIL while it registers one, which may be in mid-service
_FENCE_PAUSE_SECONDS = 0.1
_QUIET_TRIES = 20  # a driver that resets its NIC takes a moment to let go of it
PROBE_SECONDS = 2.0  # a dead pair fails sooner, at the default `ib_timeout`


class VerbsError(SetupError):
    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class QueueAddress(NamedTuple):
    """What a peer needs to know of a queue pair."""

    number: int
    psn: int


class Nic:
    """`problems` gets an entry for as long as a queue pair resists being destroyed."""

    def __init__(self, port: Port, network: Network, problems: dict[object, str]) -> None:
        if port.unsupported:
            raise SetupError(f"{port.name}: {port.unsupported}")
        self.port, self.network = port, network
        self._problems, self._identity = problems, port.identity
        self._verbs = pyverbs()
        opening = f"cannot open {port.name}, which needs /dev/infiniband and ibverbs-providers"
        with self._explained(opening):
            self._context = self._verbs.Context(name=port.device)
            self._pd = self._verbs.PD(self._context)
            self.max_region = min(int(self._context.query_device().max_mr_size), _MAX_REGION)
        # Through it, a forked child's exit could also destroy our queue pairs.
        forks.close_in_children(self._context.cmd_fd)

    @property
    def removed(self) -> bool:
        """Whether the kernel has destroyed all that we had on the device, for good.

        It first refuses our calls, then destroys our objects, and last unregisters the device.
        """
        return self.port.identity != self._identity and self._disowned()

    def info(self) -> NicInfo:
        """Describe the port as it is now. Raises SetupError if it cannot be used."""
        port, network = self.port, self.network
        if not port.active:
            raise SetupError(f"{port.name} is {port.state}")
        if not (offered := port.gids(network.gid_index)):
            raise SetupError(f"{port.name} has {port.describe_gid(network.gid_index)}")
        with self._explained(f"cannot query {port.name}"):
            attributes = self._context.query_port(port.number)
        mtu = 128 << int(attributes.active_mtu)
        if network.mtu and network.mtu > mtu:
            raise SetupError(f"mtu={network.mtu} is more than the {mtu} of {port.name}")
        self._pkey_index()
        max_write, mtu = min(attributes.max_msg_sz, _MAX_WRITE), network.mtu or mtu
        needs_grh = bool(attributes.flags & _GRH_REQUIRED)
        return NicInfo(port.name, offered, attributes.lid, mtu, max_write, needs_grh)

    def register(
        self,
        undo: ExitStack,
        address: int,
        size: int,
        *,
        writable: bool,
        dmabuf: tuple[int, int] | None = None,
    ) -> _core.Span:
        """Register memory until `undo` closes; the caller keeps it alive.

        `writable` lets peers write it. `dmabuf` is a descriptor, and the range's offset in it.
        """
        access = _LOCAL_WRITE | writable * _REMOTE_WRITE
        access |= self.network.relaxed_ordering * _RELAXED_ORDERING
        with self._explained(f"{self.port.name} cannot register {size} bytes"):
            if dmabuf:
                fd, iova = dmabuf  # pyverbs addresses such a region by its offsets
                region = self._verbs.DmaBufMR(self._pd, size, access, fd, iova)
            else:
                region, iova = self._verbs.MR(self._pd, size, access, address=address), address
        undo.callback(self._release, region)
        return _core.Span(address, size, iova, region.rkey if writable else region.lkey)

    def register_buffer(
        self, undo: ExitStack, buffer: _core.Buffer, *, writable: bool
    ) -> _core.Span:
        """Register a host buffer, and keep it alive, until `undo` closes."""
        undo.callback(id, buffer)
        try:
            return self.register(undo, buffer.address, buffer.size, writable=writable)
        except VerbsError as error:
            raise SetupError(f"{error}. {host_memory_advice(error)}") from None

    def create_queue_pair(self, undo: ExitStack) -> _core.QueuePair:
        """Closing `undo` returns only once the NIC neither reads nor writes for it."""
        verbs = self._verbs
        sends, receives = _core.SEND_DEPTH, _core.RECEIVE_DEPTH
        with self._explained(f"{self.port.name} cannot create an RC queue pair"):
            undo.callback(self._release, events := verbs.CompChannel(self._context))
            vector = secrets.randbelow(max(1, self._context.num_comp_vectors))
            cq = verbs.CQ(self._context, sends + receives, None, events, vector)
            undo.callback(self._release, cq)
            cap = verbs.QPCap(max_send_wr=sends, max_recv_wr=receives)
            wanted = verbs.QPInitAttr(_RELIABLE_CONNECTED, scq=cq, rcq=cq, cap=cap, sq_sig_all=0)
            undo.callback(self._fence, qp := verbs.QP(self._pd, wanted))
        queue = _core.QueuePair(self._c_pointer(qp))
        if queue.number != qp.qp_num:
            raise SetupError(
                f"the pyverbs in {verbs.folder} lays its objects out in an unknown way"
            )
        return queue

    def connect(
        self,
        queue: _core.QueuePair,
        psn: int,
        infos: tuple[NicInfo, NicInfo],
        peer: QueueAddress,
        *,
        writable: bool,
    ) -> None:
        """Make a queue pair ready, given our info and the peer's. May take a second."""
        ours, theirs = infos
        if not (matched := gids.match(ours.gids, theirs.gids)):
            kinds = " against ".join(info.gids[0].kind for info in infos)
            raise SetupError(f"no kind of GID in common ({kinds}); see gid_index")
        gid, peer_gid = matched
        one_subnet = gid.address.packed[:8] == peer_gid.address.packed[:8]
        by_lid = (
            gid.kind == "InfiniBand" and one_subnet and not (ours.needs_grh or theirs.needs_grh)
        )
        peer_address = _core.PeerAddress(
            port=self.port.number,
            gid_index=gid.number,
            pkey_index=self._pkey_index(),
            mtu=min(ours.mtu, theirs.mtu),
            traffic_class=self.network.traffic_class,
            service_level=self.network.service_level,
            timeout=self.network.ib_timeout,
            psn=psn,
            routed=not by_lid,
            writable=writable,
            peer_gid=list(peer_gid.address.packed),
            peer_lid=theirs.lid,
            peer_number=peer.number,
            peer_psn=peer.psn,
        )
        queue.connect(peer_address)

    def prove_readable(self, address: int, size: int, dmabuf: tuple[int, int] | None) -> None:
        """Have the NIC copy the start of a range to the host, through a queue pair to itself.

        GPU memory can register and still be out of reach, as behind PCIe ACS or an IOMMU.
        """
        with ExitStack() as undo:
            size = min(size, 64)
            source = self.register(undo, address, size, writable=False, dmabuf=dmabuf)
            target = self.register_buffer(undo, _core.Buffer(None, size), writable=True)
            queue, info = self.create_queue_pair(undo), self.info()
            self.connect(queue, 0, (info, info), QueueAddress(queue.number, 0), writable=True)
            if not queue.probe(source, target, PROBE_SECONDS):
                raise SetupError(f"a test read by {self.port.name} did not complete")

    def close(self) -> None:
        forks.forget(self._context.cmd_fd)
        self._release(self._context)

    def _pkey_index(self) -> int:
        if (key := self.network.partition_key) is None:
            return 0
        if (index := self.port.pkey_index(key)) is None:
            raise SetupError(f"{self.port.name} is not in partition {key:#06x}; see partition_key")
        return index

    def _disowned(self) -> bool:
        try:
            self._context.query_port(self.port.number)
        except self._verbs.PyverbsError as error:
            return bool(getattr(error, "error_code", -1) == errno.EIO)
        return False

    def _fence(self, qp: Any) -> None:
        """Destroy a queue pair. Blocks that it can write are not safe, so this never gives up."""
        name = f"queue pair {qp.qp_num} of {self.port.name}"
        for tries in count():
            try:
                with self._explained(f"cannot destroy {name}"):
                    qp.close()
                # With RDMAV_ALLOW_DISASSOC_DESTROY, libibverbs calls a refusal a success.
                if not self._disowned():
                    break
                why = f"cannot tell that {name} is destroyed, as its driver has not let go"
            except VerbsError as error:
                why = str(error)
            if self.removed:
                self._release(qp)
                break
            if tries == _QUIET_TRIES:
                self._problems[qp] = f"{why}. Its transfers cannot end until that succeeds"
                log.error("%s", self._problems[qp])
            time.sleep(_FENCE_PAUSE_SECONDS)
        if self._problems.pop(qp, None):
            log.warning("%s is destroyed after all", name)

    def _release(self, thing: Any) -> None:
        try:
            thing.close()
        except self._verbs.PyverbsError:  # as on a removed device
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))  # or its finalizer would try again

    def _c_pointer(self, qp: Any) -> int:
        """Return the `ibv_qp *`: the first field that pyverbs' QP adds to its base class."""
        field = id(qp) + self._verbs.PyverbsCM.__basicsize__
        return int(ctypes.c_size_t.from_address(field).value)

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except self._verbs.PyverbsError as error:
            code = getattr(error, "error_code", -1)
            raise VerbsError(f"{what}: {os.strerror(code) if code > 0 else error}", code) from None


def host_memory_advice(error: VerbsError) -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if error.code in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
        return (
            f"The memlock limit is {limit} bytes. Raise it: `ulimit -l unlimited`, systemd's "
            "LimitMEMLOCK=infinity, or the IPC_LOCK capability in a container"
        )
    if error.code == errno.ENOMEM:
        return "The host or the NIC is out of memory for it: use a smaller pool, or huge pages"
    return "It must be ordinary writable memory, and not a mapped file"
