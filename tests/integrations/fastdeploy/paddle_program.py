"""One side of a program that knows only paddle and `rdma_comm`: ROLE PORT.

It hands over pointers and block ids in the types that FastDeploy's cache messager does. Decode
checks its cache when its standard input closes.
"""

import sys

import numpy as np
import paddle
import rdma_comm

role, port = sys.argv[1:]
LAYERS, BLOCKS, HEADS, TOKENS, DIM = 3, 10, 2, 64, 128
SHAPE = [BLOCKS, HEADS, TOKENS, DIM]
SOURCE, DESTINATION = [4, 0, 9], [1, 8, 2]

paddle.set_device("cpu")
paddle.seed(7)
computed = [[paddle.randn(SHAPE).astype("bfloat16") for _ in range(LAYERS)] for _ in "kv"]
computed += [[paddle.rand(SHAPE[:3]) for _ in range(LAYERS)] for _ in "kv"]
cache = computed
if role == "decode":
    cache = [[paddle.zeros(each.shape, each.dtype) for each in part] for part in computed]

k, v, k_scale, v_scale = (np.array([each.data_ptr() for each in part]) for part in cache)
block_bytes, scale_bytes = HEADS * TOKENS * DIM * 2, HEADS * TOKENS * 4
comm = rdma_comm.RDMACommunicator(
    role, 0, port, k, v, BLOCKS, block_bytes, k_scale, v_scale, scale_bytes, 1, 0
)
print("ready", flush=True)

if role == "prefill":
    assert not comm.is_connected("127.0.0.1", port)
    assert comm.connect("127.0.0.1", port, 1) == 0
    local = paddle.to_tensor(SOURCE, dtype="int32", place="cpu")
    remote = paddle.to_tensor(DESTINATION, dtype="int64", place="cpu")
    assert comm.write_cache("127.0.0.1", port, local, remote + BLOCKS, 0) == -1
    assert comm.write_cache("127.0.0.1", port, list(local), list(remote), 0) == 0
    for layer in range(1, LAYERS):
        assert comm.write_cache("127.0.0.1", port, local, remote, layer) == 0
else:
    sys.stdin.read()
    for received, sent in zip(cache, computed, strict=True):
        for found, source in zip(received, sent, strict=True):
            expected = np.zeros_like(source.numpy())
            expected[DESTINATION] = source.numpy()[SOURCE]
            assert expected.any() and found.numpy().tobytes() == expected.tobytes()
print("done")
