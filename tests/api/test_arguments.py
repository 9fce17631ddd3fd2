"""Whatever a call accepts works, and anything else is a ValueError at the call."""

import inspect
from dataclasses import fields

import numpy as np
import pytest
import torch

from kvxfer import CacheGroup, CacheSpec, KVCache, Network, Receiver, Sender
from kvxfer.cache.spec import spec_to_dict

SPEC = {"num_layers": 2, "num_kv_heads": 2, "head_dim": 8, "block_size": 4, "dtype": "uint8"}
GROUP = {"name": "a", "layers": [0, 1]}
SCALARS = pytest.mark.parametrize(
    "scalar",
    [lambda value: np.array(value)[()], np.array, torch.tensor],
    ids=["np", "0-d", "torch"],
)


def spec_of(scalar, text):
    numbers = {"num_kv_heads": 2, "head_dim": 8, "v_head_dim": 4, "block_size": 4}
    both = {name: scalar(n) for name, n in (numbers | {"scales": False, "mla": False}).items()}
    both |= {"dtype": text("uint8"), "layout": text("HND")}
    layers = [scalar(0), scalar(1)]
    group = CacheGroup(text("a"), layers, window=scalar(8), state=scalar(False), **both)
    rank = {"tp_size": scalar(2), "tp_rank": scalar(1), "layers": layers}
    return CacheSpec(scalar(2), **both, **rank, model=text("m"), groups=[group])


@SCALARS
def test_a_spec_holds_only_built_in_types(scalar):
    assert repr(spec_to_dict(spec_of(scalar, np.str_))) == repr(
        spec_to_dict(spec_of(lambda value: value, str))
    )


@pytest.mark.parametrize("wrong", [object(), 1.5, np.float32(2), "\ud800", np.ones(2), b"x", -1])
def test_a_wrong_value_in_any_field_of_a_spec_is_a_value_error(wrong):
    for field in fields(CacheSpec):
        with pytest.raises(ValueError, match=r"must be|surrogate"):
            CacheSpec(**SPEC | {field.name: wrong})
    for field in fields(CacheGroup):
        if (field.name, type(wrong)) != ("layers", bytes):
            with pytest.raises(ValueError, match=r"must be|surrogate"):
                CacheSpec(**SPEC, groups=[CacheGroup(**GROUP | {field.name: wrong})])


@SCALARS
def test_a_transfer_made_of_scalars_works(scalar):
    spec, id = spec_of(scalar, np.str_), np.str_("request")
    source, target = KVCache.allocate(spec, scalar(4)), KVCache.allocate(spec, scalar(4))
    source.v[1].fill_(7)
    with Sender(source, checksum=scalar(True)) as sender, Receiver(target) as receiver:
        to, seconds = np.str_(receiver.address), scalar(np.float32(60))
        sender.connect(to, seconds)
        blocks = {np.str_("a"): [scalar(3), scalar(1)]}
        received = receiver.expect(
            id, blocks, scalar(8), skip_tokens=scalar(4), timeout=seconds, tag=5
        )
        more = {"tag": scalar(5), "upto": scalar(4), "has_payload": scalar(True)}
        more["priority"] = scalar(-3)
        sent = sender.send(id, to, blocks, scalar(8), timeout=scalar(60), **more)
        sent.renew(seconds)
        for layer in map(scalar, range(2)):
            sent.ready(layer)
        sent.extend(blocks, scalar(8))
        for layer in map(scalar, range(2)):
            sender.ready(layer, [sent])
        sent.set_payload(np.bytes_(b"token"))
        sent.wait(seconds), received.wait(scalar(60))
        assert received.payload == b"token" and sender.drain(seconds)
    assert target.v[1].amax((1, 2, 3)).tolist() == [0, 7, 0, 0]


def test_what_only_looks_like_a_number_is_refused():
    cache = KVCache.allocate(CacheSpec(**SPEC), 4)
    with Sender(cache, listen="127.0.0.1:0") as sender:
        for name, wrong in [
            ("num_tokens", torch.tensor(True)),
            ("num_tokens", np.float64(4)),
            ("num_tokens", torch.tensor(4, device="meta")),
            ("timeout", np.True_),
            ("timeout", np.float32("nan")),
            ("timeout", torch.ones(2)),
            ("tag", np.float32(1)),
            ("has_payload", "false"),
        ]:
            with pytest.raises(ValueError, match=f"{name} must be"):
                sender.send("a", **{"blocks": [0], "num_tokens": 4, name: wrong})
        sent = sender.send("a", blocks=[0], num_tokens=4, timeout=10**400)
        for wrong in np.float32(0.5), torch.tensor(0.5):
            with pytest.raises(ValueError, match="layer must be an integer"):
                sent.ready(wrong)
        sent.cancel()
        assert sender.drain(10**400)


@pytest.mark.parametrize("wrong", [2**63, -(2**63) - 1, 1.0, True, None, "1"])
def test_a_priority_is_a_signed_64_bit_integer(wrong):
    cache = KVCache.allocate(CacheSpec(**SPEC), 4)
    with Sender(cache) as sender, Receiver(cache) as receiver:
        with pytest.raises(ValueError, match="priority must be an integer"):
            receiver.expect("a", [0], 4, priority=wrong)
        with pytest.raises(ValueError, match="priority must be an integer"):
            sender.send("a", receiver.address, [1], 4, priority=wrong)


def test_tables_that_no_message_could_hold_are_refused_at_the_call():
    groups = [CacheGroup(name, [layer], window=4) for layer, name in enumerate("ab")]
    cache = KVCache.allocate(CacheSpec(**SPEC | {"block_size": 1}, groups=groups), 4)
    blocks = dict.fromkeys("ab", np.broadcast_to(np.int32(0), 1 << 24))
    words = "needs 33554432 entries .* use larger blocks"
    with Sender(cache) as sender, Receiver(cache) as receiver:
        with pytest.raises(ValueError, match=words):
            receiver.expect("a", blocks, 1 << 24)
        with pytest.raises(ValueError, match=words):
            sender.send("a", receiver.address, blocks, 1 << 24, upto=1)


@SCALARS
def test_settings_hold_only_built_in_types(scalar):
    given = {"mtu": 1024, "tcp_streams": 2, "peer_timeout": 2.5, "relaxed_ordering": False}
    assert repr(Network(**{name: scalar(n) for name, n in given.items()})) == repr(Network(**given))


@pytest.mark.parametrize("wrong", [object(), 1.5j, np.ones(2), b"x", -1])
def test_a_wrong_setting_or_option_is_a_value_error(wrong):
    for field in fields(Network):
        with pytest.raises(ValueError, match=field.name):
            Network(**{field.name: wrong})
    cache = KVCache.allocate(CacheSpec(**SPEC), 4)
    for name in list(inspect.signature(Receiver).parameters):
        with pytest.raises(ValueError):
            Receiver(**{"cache": cache, name: wrong})
    with Receiver(cache) as receiver, pytest.raises(ValueError, match="callback must be"):
        receiver.expect("a", [0], 1).add_done_callback(wrong)


def test_read_only_arrays_can_be_sent_but_not_received_into():
    spec, shape = CacheSpec(**SPEC | {"num_layers": 1}, v_head_dim=0), (1, 4, 2, 8)
    cache = KVCache.wrap(spec, [np.frombuffer(bytes(range(64)), np.uint8).reshape(shape)])
    with pytest.raises(ValueError, match="read-only arrays cannot receive"):
        Receiver(cache)
    target = np.zeros(shape, np.uint8)
    with Sender(cache) as sender, Receiver(KVCache.wrap(spec, [target])) as receiver:
        sender.send("a", receiver.address, [0], 4).ready(0)
        receiver.expect("a", [0], 4).wait(60)
    assert target.tobytes() == bytes(range(64))
