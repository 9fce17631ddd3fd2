"""One open port: its registrations and queue pairs, which pyverbs owns."""

import ctypes
import errno
import os
import resource
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from kvxfer.errors import SetupError
from kvxfer.native import _core
from kvxfer.settings import Network
from kvxfer.transport.rdma import gids
from kvxfer.transport.rdma.library import pyverbs
from kvxfer.transport.rdma.nic_info import NicInfo
from kvxfer.transport.rdma.ports import Port
from kvxfer.util import forks

# From the verbs ABI. pyverbs has moved its enums between releases.
_LOCAL_WRITE, _REMOTE_WRITE, _RELAXED_ORDERING = 1, 2, 1 << 20
_RELIABLE_CONNECTED = 2
_MAX_WRITE = 1 << 30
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
    def __init__(self, port: Port, network: Network) -> None:
        self.port, self.network = port, network
        self._verbs = pyverbs()
        opening = f"cannot open {port.name}, which needs /dev/infiniband and ibverbs-providers"
        with self._explained(opening):
            self._context = self._verbs.Context(name=port.device)
            self._pd = self._verbs.PD(self._context)
            self.max_region = int(self._context.query_device().max_mr_size)
        # Through it, a forked child's exit could also destroy our queue pairs.
        forks.close_in_children(self._context.cmd_fd)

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
        max_write = min(attributes.max_msg_sz, _MAX_WRITE)
        return NicInfo(port.name, offered, attributes.lid, network.mtu or mtu, max_write)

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
        undo.callback(region.close)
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
        """Closing `undo` destroys it, after which the NIC neither reads nor writes for it."""
        verbs = self._verbs
        sends, receives = _core.SEND_DEPTH, _core.RECEIVE_DEPTH
        with self._explained(f"{self.port.name} cannot create an RC queue pair"):
            events = undo.enter_context(verbs.CompChannel(self._context))
            vector = secrets.randbelow(max(1, self._context.num_comp_vectors))
            cq = undo.enter_context(verbs.CQ(self._context, sends + receives, None, events, vector))
            cap = verbs.QPCap(max_send_wr=sends, max_recv_wr=receives)
            wanted = verbs.QPInitAttr(_RELIABLE_CONNECTED, scq=cq, rcq=cq, cap=cap, sq_sig_all=0)
            qp = undo.enter_context(verbs.QP(self._pd, wanted))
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
        peer_address = _core.PeerAddress(
            port=self.port.number,
            gid_index=gid.number,
            mtu=min(ours.mtu, theirs.mtu),
            traffic_class=self.network.traffic_class,
            service_level=self.network.service_level,
            timeout=self.network.ib_timeout,
            psn=psn,
            routed=not (gid.kind == "InfiniBand" and one_subnet),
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
        self._context.close()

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
