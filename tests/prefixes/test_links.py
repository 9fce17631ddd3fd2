"""Engines come and go, and each knows what the others hold."""

import pytest

from kvxfer import KVCache, Network, PrefixSharing, Sender, SetupError, TransferError
from kvxfer.control.address import parse_address
from kvxfer.prefixes import dialing, messages
from kvxfer.prefixes.sharing import set_model
from tests.endpoint.test_duplex import SPEC
from tests.harness.endpoints import until
from tests.prefixes.support import PROMPT, request

SECRET = "s" * 32


def test_one_link_serves_both_with_what_they_held_before_and_after(fleet):
    here = fleet.here(block_size=24)
    here.offer(120)
    other = fleet.other(peers=here.address)
    other.wait_for(120)
    other.offer(160)
    here.wait_for(160)
    assert [here.longest(have) for have in (150, 160)] == [160, 0]
    assert [here.longest(0, PROMPT[:n] + [0] * 99) for n in (15, 16, 100)] == [0, 16, 96]
    other.withdraw(48)
    here.wait_for(48)
    other.kill()
    until(lambda: not here.num_peers())
    assert here.find() is None and here.lookups("no_peers") == 1


def test_the_longest_of_many_peers_is_chosen(fleet):
    here = fleet.here()
    for port, (size, length) in enumerate([(16, 64), (50, 150), (32, 128)], 1):
        fleet.other(workers=f"127.0.0.1:{port}", block_size=size, peers=here.address).offer(length)
    here.wait_for(150)
    assert here.find().source == ["127.0.0.1:2"]


def test_engines_that_dial_each_other_and_themselves_keep_one_link(fleet):
    here, other = fleet.here(), fleet.other()
    everyone = [
        e.address.replace("127.0.0.1", h) for e in (here, other) for h in ("127.0.0.1", "localhost")
    ]
    other.run(link_all, everyone), link_all(here, everyone)
    other.offer(32)
    here.wait_for(32)
    connections, dialed = here.sharing._fleet._manager.connections, here.sharing._fleet._dialing
    until(lambda: all(each.link and each.link.engine for each in dialed._targets.values()))
    until(lambda: len(connections) == 1 and other.num_peers() == 1)
    here.wait_for(32)
    assert here.metric("prefix_peers") == 1


def link_all(engine, addresses):
    for address in addresses:
        engine.sharing.link(address)


def test_a_listed_peer_is_dialed_again_when_it_is_back_with_another_cache(fleet):
    other = fleet.other()
    here = fleet.here(peers=other.address)
    other.offer(160)
    here.wait_for(160)
    other.kill()
    fleet.other(listen=other.address).offer(32)
    here.wait_for(32)


def test_a_name_stands_for_all_its_addresses_as_they_change(fleet, monkeypatch):
    first = fleet.other(listen="127.0.0.2:0")
    port, addresses = parse_address(first.address)[1], ["127.0.0.2"]
    monkeypatch.setattr(dialing, "RESOLVE_SECONDS", 0)
    monkeypatch.setattr(dialing, "resolve_all", lambda _: list(addresses))
    here = fleet.here(listen=f"127.0.0.1:{port}", peers=f"fleet.test:{port}")
    until(lambda: here.num_peers() == 1)
    fleet.other(listen=f"127.0.0.3:{port}").offer(64)
    addresses += ["127.0.0.1", "127.0.0.3"]
    here.wait_for(64)
    assert here.num_peers() == 2


def test_a_frozen_peer_is_passed_over_and_links_again_when_it_thaws(fleet):
    other = fleet.other()
    here = fleet.here(peers=other.address, network=Network(peer_timeout=3))
    other.offer(64)
    here.wait_for(64)
    fetch = here.find()
    fetch.start(0)
    other.freeze()
    until(lambda: fetch.hopeless)
    assert here.find() is None
    until(lambda: not here.num_peers())
    other.thaw()
    here.wait_for(64)


def test_an_offer_while_nobody_listens_outlives_an_earlier_withdrawal(fleet, monkeypatch):
    monkeypatch.setattr("kvxfer.prefixes.fleet._WITHDRAWAL_SECONDS", 3600)
    here = fleet.here()
    first = fleet.other(peers=here.address)
    until(here.num_peers)
    here.withdraw(0)
    first.kill()
    until(lambda: not here.num_peers())
    here.offer(64)
    second = fleet.other(peers=here.address)
    second.wait_for(64)
    here.offer(32, other_prompt := PROMPT[::-1])
    until(lambda: second.longest(0, other_prompt))
    assert second.longest() == 64


@pytest.mark.parametrize("secret", [None, "t" * 32])
def test_only_the_same_secret_links(fleet, secret, caplog):
    other = fleet.other(secret=SECRET)
    here = fleet.here(peers=other.address, secret=secret)
    until(lambda: "cannot share prefixes" in caplog.text and "auth" in caplog.text)
    assert here.num_peers() == other.num_peers() == 0
    until(fleet.here(peers=other.address, secret=SECRET).num_peers)


def test_nothing_is_dialed_or_fetched_against_the_rules(fleet, caplog):
    def may_dial(host):
        return {"127.0.0.1": True, "127.0.0.2": False}[host]  # and raises for a name

    with pytest.raises(ValueError, match="may not be dialed"):
        PrefixSharing("127.0.0.1:1", 16, peers="127.0.0.2:1", may_dial=may_dial)
    with pytest.raises(ValueError, match="needs a secret"):
        PrefixSharing("127.0.0.1:1", 16, listen="0.0.0.0:0")
    other = fleet.other(workers="127.0.0.2:1")
    here = fleet.here(may_dial=may_dial, peers=other.address.replace("127.0.0.1", "localhost"))
    with pytest.raises(ValueError, match="may not be dialed"):
        here.sharing.link("127.0.0.2:1")
    other.offer(64)
    until(lambda: not here.find() and here.lookups("holder_unusable"))
    until(lambda: "127.0.0.2 may not be dialed" in caplog.text)


def with_weights(engine, weights):
    model = {"weights": {"files": weights}}
    set_model(engine.sharing, model, model)


def test_a_peer_with_another_model_is_passed_over_until_the_two_agree(fleet):
    here = fleet.here()
    other = fleet.other(peers=here.address)
    with_weights(here, "new"), other.run(with_weights, "old"), other.offer(64)
    until(lambda: not here.find() and here.lookups("holder_unusable"))
    other.run(with_weights, "new")
    here.wait_for(64)


def test_a_port_for_caches_and_one_for_prefixes_refuse_each_other(fleet, caplog):
    with Sender(KVCache.allocate(SPEC, 1), listen="127.0.0.1:0") as sender:
        here = fleet.here(peers=sender.address)
        until(lambda: "cannot share prefixes" in caplog.text and "mismatch" in caplog.text)
        with pytest.raises(TransferError, match="one port shares prefixes"):
            sender.connect(here.address)
    with pytest.raises(SetupError, match="cannot listen"):
        fleet.here(listen=here.address)


@pytest.mark.parametrize(
    "bodies",
    [
        [messages.Keys(b"odd")],
        [messages.Describe(bytes(16), 16, ["127.0.0.1:0"])],
        [messages.Describe(bytes(16), 0, ["127.0.0.1:1"])],
        [request("an id of the engine's own")],
        [request("prefix/1"), request("prefix/1")],
        ["text"],
    ],
)
def test_a_peers_bad_message_ends_only_its_link(fleet, bodies):
    here, bad = fleet.here(), fleet.other()
    fleet.other(peers=here.address).offer(64)
    bad.run(link_all, [here.address])
    until(lambda: here.num_peers() == 2 and bad.num_peers())
    links = set(here.sharing._fleet.links.values())
    for body in bodies:
        bad.say(body)
    until(lambda: any(link.connection.error for link in links))
    assert [link.connection.error.reason for link in links if link.connection.error] == ["protocol"]
    assert here.sharing.asks() == []
    here.wait_for(64)


def test_a_later_releases_message_is_passed_over(fleet):
    here = fleet.here()
    other = fleet.other(peers=here.address)
    until(lambda: here.num_peers() and other.num_peers())
    (link,) = here.sharing._fleet.links.values()
    other.say({"op": "new"}), other.offer(64)
    here.wait_for(64)
    assert link.connection.is_open
