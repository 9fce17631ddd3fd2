"""Write three blocks from a prefill process into a decode process, by FastDeploy's interface.

PYTHONPATH=$(python -m kvxfer.integrations.fastdeploy) python examples/fastdeploy_write.py [PORT]
"""

import multiprocessing
import sys

import numpy as np
import rdma_comm

LAYERS, BLOCKS, BLOCK_BYTES = 4, 32, 16384
PORT = sys.argv[1] if len(sys.argv) > 1 else "9881"


def communicator(role, cache):
    keys, values = ([layer.ctypes.data for layer in part] for part in cache)
    return rdma_comm.RDMACommunicator(role, 0, PORT, keys, values, BLOCKS, BLOCK_BYTES)


def computed():
    return np.random.default_rng(0).integers(1, 256, (2, LAYERS, BLOCKS, BLOCK_BYTES), np.uint8)


def prefill():
    cache = computed()
    comm = communicator("prefill", cache)
    assert comm.connect("127.0.0.1", PORT) == 0
    for layer in range(LAYERS):
        assert comm.write_cache("127.0.0.1", PORT, [0, 1, 2], [7, 3, 9], layer) == 0


if __name__ == "__main__":
    cache = np.zeros((2, LAYERS, BLOCKS, BLOCK_BYTES), np.uint8)
    comm = communicator("decode", cache)  # listens for as long as it lives
    process = multiprocessing.get_context("spawn").Process(target=prefill)
    process.start()
    process.join()  # decode is told nothing, so the program must say when the blocks are there
    assert np.array_equal(cache[:, :, [7, 3, 9]], computed()[:, :, :3])
    print("blocks 7, 3 and 9 arrived")
