"""The policy for lanes that send frames through a socket or a ring."""

from kvxfer.native import _core
from kvxfer.transport.base import Channel

# Under this, one copy into a buffer costs less than the kernel's work for each vector.
_PACK_BELOW_BYTES = 1024
_HOST_FRAME_BYTES = 1 << 20
_GPU_FRAME_BYTES = 4 << 20  # a launch and a wait for each frame, so larger


def build_streams(channel: Channel) -> _core.Channel:
    frame_bytes = _GPU_FRAME_BYTES if channel.any_gpu else _HOST_FRAME_BYTES
    staged = channel.local.device is not None
    if staged:
        channel.detail += ", GPU memory staged through pinned buffers"
    return channel.build(
        pack_below=2**62 if staged else _PACK_BELOW_BYTES,
        direct_bytes=frame_bytes,
        packed_bytes=frame_bytes,
    )
