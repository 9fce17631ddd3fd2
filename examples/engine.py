"""A complete small engine: prefill and decode processes that embed kvxfer.

The model is a random two-layer transformer, with its cache in paged pools. Decode's tokens must
equal those of one process that does all the work.
"""

import multiprocessing

import torch

import kvxfer
from kvxfer import kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS, HEADS, DIM, VOCABULARY = 2, 4, 64, 1000
PROMPT, NEW_TOKENS = list(range(100, 150)), 8


class Engine:
    def __init__(self, block_size):
        spec = kvxfer.CacheSpec(LAYERS, HEADS, DIM, block_size, "float32", model="toy")
        self.cache = kvxfer.KVCache.allocate(spec, num_blocks=64, device=DEVICE)
        torch.manual_seed(0)
        self.embedding, self.output = torch.randn(2, VOCABULARY, HEADS * DIM).to(DEVICE)
        self.weights = torch.randn(LAYERS, HEADS * DIM, 3 * HEADS * DIM).to(DEVICE) / 16
        angles = torch.outer(torch.arange(256.0), 1e4 ** -torch.linspace(0, 1, DIM // 2))
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(DEVICE)

    def step(self, tokens, start, blocks, after_store=lambda layer: None):
        """Compute `tokens`, which follow `start` cached ones, and return the next token."""
        size, end = self.cache.spec.block_size, start + len(tokens)
        table = torch.tensor(blocks, device=DEVICE)
        positions = torch.arange(start, end, device=DEVICE)
        slots = table[positions // size] * size + positions % size
        queries, context = table.new_tensor([0, len(tokens)]), table.new_tensor([end])
        x = self.embedding[tokens]
        for layer, pools in enumerate(zip(self.cache.k, self.cache.v, strict=True)):
            q, k, v = (x @ self.weights[layer]).view(-1, 3, HEADS, DIM).unbind(1)
            kernels.rope_store(q, k, v, *pools, self.cos_sin, positions, slots)
            after_store(layer)
            out = kernels.paged_attention(q, *pools, queries, table[None], context)
            x = torch.nn.functional.layer_norm(x + 4 * out.flatten(1), x.shape[1:])
        return int((self.output @ x[-1]).argmax())

    def generate(self, first, blocks):
        tokens = [first]
        while len(tokens) < NEW_TOKENS:
            tokens.append(self.step(tokens[-1:], len(PROMPT) + len(tokens) - 1, blocks))
        return tokens


def prefill(address):
    engine, blocks = Engine(block_size=16), [9, 2, 30, 4]
    with (
        kvxfer.Sender(engine.cache) as sender,
        sender.send("request-1", address, blocks, len(PROMPT), has_payload=True) as transfer,
    ):
        first = engine.step(PROMPT, 0, blocks, after_store=transfer.ready)
        transfer.set_payload(str(first).encode())
        transfer.wait()


def decode():
    engine, blocks = Engine(block_size=32), [41, 7]
    with (
        kvxfer.Receiver(engine.cache, listen="127.0.0.1:0") as receiver,
        receiver.expect("request-1", blocks, len(PROMPT), timeout=120) as transfer,
    ):
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=prefill, args=(receiver.address,)).start()
        transfer.wait()
    return engine.generate(int(transfer.payload), blocks), transfer.transport


if __name__ == "__main__":
    tokens, transport = decode()
    alone = Engine(block_size=16)
    assert tokens == alone.generate(alone.step(PROMPT, 0, range(4)), range(4))
    print(f"over {transport}, the tokens of a single process: {tokens}")
