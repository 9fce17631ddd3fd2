"""`kvxfer bench rdma`."""

import json
from typing import Annotated

import typer

from kvxfer.workload.settings import PATTERNS


def rdma(
    nic: Annotated[
        str | None, typer.Option(help="Also measure throughput on this NIC, beside ib_write_bw.")
    ] = None,
    iterations: Annotated[int, typer.Option(min=1, help="Timed iterations on the NIC.")] = 20,
    packing: Annotated[
        bool, typer.Option("--packing", help="Also measure how fast a GPU packs small fragments.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure RDMA's CPU time for each fragment of the reference workload; this needs no NIC."""
    from kvxfer.bench import rdma_cpu, rdma_wire
    from kvxfer.transport.rdma.ports import check_active

    ports = check_active([nic]) if nic else []
    cpu = [rdma_cpu.measure(pattern, iterations=100) for pattern in PATTERNS]
    wire = [rdma_wire.measure(port, each, iterations) for port in ports for each in PATTERNS]
    packed = []
    if packing:
        from kvxfer.bench import rdma_packing

        packed = list(rdma_packing.measure())
    if as_json:
        return print(json.dumps({"cpu": cpu, "wire": wire, "packing": packed}))
    for row in cpu:
        print(
            "{pattern:10}  NIC excluded: {ns_per_fragment:.0f} ns of CPU a fragment "
            "({fragments} fragments in {writes} writes)".format(**row)
        )
    for row in packed:
        print(
            "{fragments:21}  {ring:4} ring: packs {pack_gb_per_s:.0f} GB/s, and "
            "{pack_and_unpack_gb_per_s:.0f} with the unpacking; {busy_pack_gb_per_s:.0f} beside "
            "matrix products, which lose {busy_slowdown:.0%}; a plain copy makes "
            "{plain_copy_gb_per_s:.0f}".format(**row)
        )
    for row in wire:
        print(
            "{pattern:10}  {nic}: {gb_per_s:.3g} GB/s, verified; {ratio:.2f} of ib_write_bw's "
            "{ib_write_bw_gb_per_s:.3g} GB/s at 16 KiB".format(**row)
        )
