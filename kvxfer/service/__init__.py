"""A daemon as a service: programs map its pool, and it moves their caches.

`server` and `session` run in the daemon; `client` and `attachment` in each program.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvxfer.daemon.node import Node


def run(node: "Node") -> None:
    """Serve programs at `--socket` until `node.stop`, then drain."""
    from kvxfer.service.server import serve_programs  # which a program need not import

    serve_programs(node)
