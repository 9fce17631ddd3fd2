"""Programs that move caches without pause, check them, and write down what they see.

A prefill and a decode program find each other by their `pairing`, which is their transfers' tag.
"""

import os
import random
import time
import traceback
import uuid

import kvxfer
from kvxfer.workload.pattern import POISON, Pattern

PATIENCE = 60
MOST_REQUESTS, MOST_BLOCKS = 3, 5


def run(folder, role, pairing, to):
    """Work until told to stop. Each line of `journal` is a role, a pairing and an event."""
    journal = os.open(folder / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(event):
        os.write(journal, f"{role} {pairing} {event}\n".encode())

    try:
        with kvxfer.attach(folder / role) as client:
            program = _Program(client, pairing, to, note, folder / f"busy-{os.getpid()}")
            deadline = time.monotonic() + 10 * PATIENCE
            while time.monotonic() < deadline and not (folder / f"stop-{role}").exists():
                getattr(program, role)()
    except Exception:
        note(ascii(traceback.format_exc()))


class _Program:
    def __init__(self, client, pairing, to, note, busy):
        self._client, self._lane, self._to, self._note = client, pairing, to, note
        self._busy = busy  # a file that exists from the first transfer on
        self._pattern, self._spec = Pattern(client.cache), client.cache.spec
        self._random = random.Random()

    def prefill(self):
        count, size = self._random.randint(1, MOST_REQUESTS), self._spec.block_size
        lengths = [self._random.randint(1, MOST_BLOCKS) * size for _ in range(count)]
        requests = []
        for length, table in zip(lengths, self._allocate(lengths), strict=True):
            self._pattern.fill(id := uuid.uuid4().hex, table, length)
            sent = self._client.send(id, self._to, table, length, timeout=PATIENCE, tag=self._lane)
            requests.append((sent, table, length))
        self._busy.touch()
        for layer in range(self._spec.num_layers):
            time.sleep(self._random.random() / 200)
            self._client.ready(layer, [sent for sent, _, _ in requests])
        for sent, table, length in requests:
            outcome = _outcome(sent)
            self._note(self._pattern.check(sent.id, table, length) or outcome)
            self._pattern.poison(table)  # which a late read would deliver
            self._client.free(table)

    def decode(self):
        offers = [offer for offer in self._client.offers() if offer.tag == self._lane]
        del offers[MOST_REQUESTS:]
        tables, expected = self._allocate([offer.num_tokens for offer in offers]), []
        for (id, length, tag), table in zip(offers, tables, strict=True):
            self._pattern.poison(table)
            expected.append(self._client.expect(id, table, length, timeout=PATIENCE, tag=tag))
            self._busy.touch()
        for offer, table, received in zip(offers, tables, expected, strict=True):
            outcome = _outcome(received)
            wrong = outcome == "ok" and self._pattern.check(offer.id, table, offer.num_tokens)
            self._note(wrong or outcome)
            self._pattern.poison(table)
        time.sleep(0.003)  # in which a late write would show
        for table in tables:
            memory, layers = self._client.cache.memory, range(self._spec.num_layers)
            if any((memory.array(layer, "k")[table] != POISON).any() for layer in layers):
                self._note("a block was written after its transfer was done")
            self._client.free(table)

    def _allocate(self, lengths):
        """In one call, as programs that each hold some and wait for more could wait forever."""
        counts = [length // self._spec.block_size for length in lengths]
        blocks = self._client.allocate(sum(counts), PATIENCE)
        self._random.shuffle(blocks)
        return [[blocks.pop() for _ in range(count)] for count in counts]


def _outcome(transfer):
    try:
        transfer.wait()
    except kvxfer.TransferError as error:
        return error.reason
    return "ok"
