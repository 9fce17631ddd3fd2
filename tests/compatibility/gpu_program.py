"""gpu_program DEVICE [ADDRESS]: with any build, send one cache to ADDRESS, or else receive it.

A receiver first prints its address. Each prints the transport and where its kvxfer lies.
"""

import sys

import torch

import kvxfer

SPEC = kvxfer.CacheSpec(2, 2, 64, 16, "float32")
BLOCKS, TOKENS, SECONDS = [0, 1, 2, 3], 64, 120


def main(device, address=None):
    cache = kvxfer.KVCache.allocate(SPEC, len(BLOCKS), device)
    tensors, generator = [*cache.k, *cache.v], torch.manual_seed(0)
    values = [torch.rand(tensor.shape, generator=generator) for tensor in tensors]
    with (kvxfer.Sender if address else kvxfer.Receiver)(cache) as end:
        if address:
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)
            transfer = end.send("a", address, BLOCKS, TOKENS, timeout=SECONDS)
            for layer in range(SPEC.num_layers):
                transfer.ready(layer)
        else:
            print(end.address, flush=True)
            transfer = end.expect("a", BLOCKS, TOKENS, timeout=SECONDS)
        transfer.wait()
    assert all(torch.equal(t.cpu(), value) for t, value in zip(tensors, values, strict=True))
    print(transfer.transport, kvxfer.__file__)


if __name__ == "__main__":
    main(*sys.argv[1:])
