"""Seeded damage to messages and frames. The end that reads them must neither crash nor hang."""

import os
import threading
from collections import Counter
from contextlib import suppress
from random import Random

import msgpack
import pytest
import zmq

from kvxfer import CacheSpec, Network, TransferError
from kvxfer.control.connection import Connection
from kvxfer.protocol import codec, messages
from tests.endpoint.faults.script import FRAME, Script, recording, table
from tests.endpoint.faults.support import DST, NEVER, SPEC, SRC, TOKENS, move, on, resources
from tests.harness.endpoints import until

SEED = int(os.environ.get("FUZZ_SEED", "0"))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "60"))
PATIENT = Network(peer_timeout=NEVER, tcp_streams=1)
NUMBERS = [0, 1, 2, 3, 31, 32, 41, 2**15, 2**24 + 1, 2**31 - 1, 2**32 - 1, 2**63, 2**64 - 1]
ODD = [-1, None, True, 0.5, 1e18, float("nan"), "", "\n" * 300, b"", b"\xff" * 12, [], [0, 0], {}]
TYPES = ["want", "offer", "grant", "extend", "confirm", "ack", "renew", "fail", "stopped", "open"]


def damaged(value, random):
    """Return a copy with one thing changed, at any depth."""
    if isinstance(value, list | tuple) and value and random.random() < 0.8:
        at = random.randrange(len(value))
        return [*value[:at], damaged(value[at], random), *value[at + 1 :]]
    if isinstance(value, dict) and value and ("type" in value or random.random() < 0.9):
        key = random.choice([key for key in value if key not in ("link", "n")])
        if random.random() < 0.1:
            return {name: each for name, each in value.items() if name != key}
        new = random.choice(TYPES) if key == "type" else damaged(value[key], random)
        return value | {key: new}
    if isinstance(value, bytes) and value and random.random() < 0.7:
        at = random.randrange(len(value))
        return value[:at] + random.randbytes(random.randrange(3)) + value[at + 1 :]
    if isinstance(value, bool) and random.random() < 0.7:
        return not value
    return random.choice(NUMBERS if type(value) is int and random.random() < 0.8 else ODD)


def test_damaged_bytes_decode_or_raise_value_error():
    random, results = Random(SEED), Counter()
    seeds = [data for side in ("sender", "receiver") for *_, data in recording(side)]
    seeds += [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xc6\x7f\xff\xff\xff", b"\x81\x90\x00"]
    for _ in range(300 * ROUNDS):
        data = random.choice(seeds)
        for _ in range(random.randrange(4)):
            data = data if not isinstance(new := damaged(data, random), bytes) else new
        try:
            results[type(codec.decode(data)).__base__] += 1
        except ValueError:
            results[ValueError] += 1
    assert results.keys() == {messages.Message, ValueError}


def still_serves(cluster, receiver, spec, *request):
    until(lambda: not receiver.run(resources)["peers"] and not receiver.run(resources)["channels"])
    assert receiver.api("healthy")
    move(cluster.sender(spec), receiver, "after", *request, seed=1)


@on("tcp")
def test_damaged_hellos_and_setup_steps_cost_only_their_own_link(cluster):
    random, answers = Random(SEED), Counter()
    receiver = cluster.receiver(spec := CacheSpec(2, 1, 4, 2, "uint8"), network=PATIENT)
    said = [(kind, data) for who, kind, data in recording("sender") if who == "sender"]
    hello, *setup = [msgpack.unpackb(data) for _, data in said[:6]]
    for _ in range(4 * ROUNDS):
        with Script(receiver.address) as script:
            if random.random() < 0.7:
                pool = {"pool": damaged(hello["pool"], random)}
                changed = damaged(hello, random) if random.random() < 0.2 else hello | pool
                script.socket.send(msgpack.packb(changed))
                steps = setup
            else:
                script.socket.send(msgpack.packb(hello))
                steps = [damaged(m, random) if random.random() < 0.4 else m for m in setup]
            for message in steps:
                script.socket.send(msgpack.packb(message))
            answers[script.hear()["type"]] += 1
    assert answers.keys() == {"hello", "bye"}
    still_serves(cluster, receiver, spec, [0, 1], [3, 2], 4)


@on("tcp")
def test_damaged_frames_write_nothing_outside_their_grant(cluster):
    random, results = Random(SEED), Counter()
    receiver, block_bytes = cluster.receiver(SPEC, network=PATIENT), SPEC.block_bytes // 4
    for id in map(str, range(ROUNDS)):
        receiver.expect(id, [4, 5], 32, timeout=NEVER)
        frames = [[1, layer, 1, block, 1, block_bytes] for layer in range(4) for block in (0, 1)]
        random.shuffle(frames)
        for frame in random.sample(frames, random.randrange(3)):
            field = random.randrange(6)
            frame[field] = random.choice(NUMBERS) % 2 ** (64 if field in (0, 5) else 32)
        with Script(receiver.address) as script:
            script.hello(SPEC)
            script.open_channel().offer(id, 32)
            script.hear("grant")
            script.say("confirm", id=id, ticket=1)
            with suppress(ConnectionError):
                for frame in frames:
                    script.stream.sendall(FRAME.pack(*frame) + random.randbytes(block_bytes))
            script.stream.close()
            script.hear("ack", "hangup", "bye")
        results[receiver.outcome(id)] += 1
    assert {"ok", "protocol"} <= results.keys() <= {"ok", "protocol", "peer_lost"}
    receiver.fill([4, 5], 32)
    assert receiver.holds_only(([4, 5], 32))
    still_serves(cluster, receiver, SPEC, SRC, DST, TOKENS)


class Liar(threading.Thread):
    """Relays a sender's connection, and damages a third of what one side says about transfers.

    Setup stays true, as it names ports.
    """

    def __init__(self, receiver_address, side):
        super().__init__()
        self._to, self._side, self._random = receiver_address, side, Random(SEED)
        self._context, self._over = zmq.Context(), threading.Event()
        self._front = self._context.socket(zmq.ROUTER)
        self.address = f"127.0.0.1:{self._front.bind_to_random_port('tcp://127.0.0.1')}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self.join()
        self._context.destroy(linger=0)

    def run(self):
        poller, backs = zmq.Poller(), {}
        poller.register(self._front, zmq.POLLIN)
        while not self._over.is_set():
            for socket, _ in poller.poll(20):
                if socket is not self._front:
                    name = next(name for name, back in backs.items() if back is socket)
                    self._front.send_multipart([name, self._told(socket.recv(), 1)])
                    continue
                name, data = socket.recv_multipart()
                if name not in backs:
                    backs[name] = self._context.socket(zmq.DEALER)
                    backs[name].connect(f"tcp://{self._to}")
                    poller.register(backs[name], zmq.POLLIN)
                backs[name].send(self._told(data, 0))

    def _told(self, data, side):
        message = msgpack.unpackb(data)
        if side != self._side or "id" not in message or self._random.random() > 0.33:
            return data
        # With every field of every type, so that a changed type gets past the first check.
        others = {"ticket": 1, "skip": 0, "upto": TOKENS, "blocks": table(SRC), "seconds": 1.0}
        others |= {"bytes": 0, "waited": 0.0, "wire": 0.0, "reason": "closed", "message": ""}
        lie = damaged(message, self._random)
        return msgpack.packb(lie if lie.get("type") == message["type"] else others | lie)


def keep_messages_on_zmq(end):
    Connection.add_unix_socket = lambda *_: None


def give_up_soon(end, id):
    with suppress(TimeoutError):
        return end.outcome(id, 0.03)
    end.transfers[id].cancel()
    return end.outcome(id)


def send_in_two_chunks(end, id, to):
    end.send(id, to, SRC[:1], TOKENS, timeout=NEVER, upto=16, has_payload=True)
    end.ready(id)
    end.transfers[id].extend(SRC, TOKENS)
    end.ready(id)
    end.transfers[id].renew(NEVER)
    end.transfers[id].set_payload(b"token")


@on("shm", "tcp")
@pytest.mark.parametrize("liar", [0, 1], ids=["sender", "receiver"])
def test_damaged_transfer_messages_break_neither_end_nor_other_blocks(cluster, liar):
    sender, receiver = ends = [
        kind(SPEC, network=PATIENT) for kind in (cluster.sender, cluster.receiver)
    ]
    sender.run(keep_messages_on_zmq)
    results = Counter()
    with Liar(receiver.address, liar) as relay:
        for id in map(str, range(ROUNDS)):
            with suppress(TransferError):  # the link that the last lie ended
                sender.api("connect", relay.address)
            receiver.expect(id, DST, TOKENS, timeout=NEVER)
            sender.run(send_in_two_chunks, id, relay.address)
            results.update(end.run(give_up_soon, id) for end in ends)
    assert results["protocol"] and all(end.api("healthy") for end in ends)
    receiver.fill(DST, TOKENS)
    assert receiver.holds_only((DST, TOKENS))
    move(cluster.sender(SPEC), receiver, "after", seed=1)
    move(sender, cluster.receiver(SPEC), "after", seed=1)
