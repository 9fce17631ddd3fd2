"""Request fields and settings."""

from types import SimpleNamespace

import pytest
import torch

from kvxfer.integrations.vllm import params
from kvxfer.integrations.vllm.params import read_key, read_prefill, wanted_transfer_id
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.native import _core
from kvxfer.protocol.contents import identity, mismatch
from tests.integrations.vllm.helpers import describe, request

IMAGE = SimpleNamespace(
    identifier="a",
    mm_hash="content:a",
    modality="image",
    mm_position=SimpleNamespace(offset=3, length=4),
    data=None,
)


@pytest.mark.parametrize("value", [None, "", 7, ["a"], "a b", "a\n", "a/1", "é", "x" * 129])
def test_a_bad_transfer_id_is_refused_by_name(value):
    with pytest.raises(ValueError, match="transfer_id"):
        wanted_transfer_id(request(transfer_id=value))


@pytest.mark.parametrize(
    "url",
    [
        None,
        5,
        "",
        "localhost",
        "https://localhost:1",
        "http://localhost:1/x",
        "http://a@localhost:1",
        "http://localhost:99999",
        "http://localhost:1\r\n",
        "ipc:///tmp/x",
    ],
)
def test_a_bad_bootstrap_address_is_refused(url):
    with pytest.raises(ValueError, match=r"remote_bootstrap_addr|port"):
        read_prefill(request(remote_bootstrap_addr=url))


def difference(sent, wanted):
    both = identity(1, b"", sent), identity(1, b"", wanted)
    return _core.difference(*both) and mismatch("a", *both).message


def test_a_bootstrap_address_may_be_ipv6():
    found = read_prefill(request(remote_bootstrap_addr="http://[::1]:8998/"))
    assert found == ("::1", 8998, "kvxfer-dp0")


@pytest.mark.parametrize(("host", "port"), [("::1", 8998), ("a.test", 8998.0)])
def test_prefills_address_may_come_in_two_fields(host, port):
    found = read_prefill(request(remote_bootstrap_addr=None, remote_host=host, remote_port=port))
    assert found == (host, 8998, "kvxfer-dp0")


@pytest.mark.parametrize(
    ("host", "port"),
    [("a/b", 1), (7, 1), ("a@b", 1), ("a", 0), ("a", "1"), ("a", True), ("a", 1.5), ("a", None)],
)
def test_a_bad_host_or_port_is_refused_by_name(host, port):
    with pytest.raises(ValueError, match=r"remote_(host|port)"):
        read_prefill(request(remote_bootstrap_addr=None, remote_host=host, remote_port=port))


@pytest.mark.parametrize("header", ["a", "job-12", "1_x-deadbeef", "é :/" + "x" * 5000])
@pytest.mark.parametrize("form", ["cmpl-{}-0", "3_cmpl-{}-12", "chatcmpl-{}", "generate-tokens-{}"])
def test_both_engines_derive_one_transfer_id_from_the_routers_header(form, header):
    at_prefill = params.header_of(request(form.format(header) + "-12345678"))
    at_decode = request(
        form.format(header) + "-0badcafe", transfer_id=None, remote_request_id=header
    )
    assert params.transfer_id_of(at_prefill) == wanted_transfer_id(at_decode)


def test_both_engines_give_each_prompt_and_sample_the_same_name_of_its_own():
    def names(base, suffix):
        ids = [f"{s}cmpl-{base}-{p}-{suffix}" for s in ("0_", "1_") for p in (0, 1)]
        return [read_key(request(id), "x").name for id in ids]

    assert names("a-12", "12345678") == names("b", "deadbeef")
    assert len(set(names("b", "deadbeef"))) == 4


@pytest.mark.parametrize(
    "change",
    [
        {"prompt_token_ids": [1] * 100},
        {"prompt_embeds": torch.ones(100, 4, dtype=torch.bfloat16)},
        {"cache_salt": "salt"},
        {"lora_request": SimpleNamespace(lora_name="sql")},
        {"mm_features": [IMAGE]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_tag_and_the_contents_cover_what_the_cache_depends_on(change):
    changed, same, again = (
        describe(SimpleNamespace(**vars(request()) | each)).result() for each in (change, {}, {})
    )
    assert changed.tag != same.tag == again.tag
    assert difference(same.contents, again.contents) is None
    # An adapter's contents come from the workers.
    assert bool(difference(same.contents, changed.contents)) == ("lora_request" not in change)


def test_media_are_compared_by_vllms_hash_only_if_that_is_of_their_content():
    def contents(hash):
        item = SimpleNamespace(**vars(IMAGE) | {"mm_hash": hash})
        return (
            describe(SimpleNamespace(**vars(request()) | {"mm_features": [item]})).result().contents
        )

    assert difference(contents("content:1"), contents("content:1")) is None
    assert "media" in difference(contents("content:1"), contents("content:2"))
    assert "cannot be compared" in difference(contents("uuid:cat"), contents("uuid:cat"))


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ({"prefil_hosts": []}, "prefil_hosts"),
        ({"prefill_hosts": "192.0.2.1"}, "prefill_hosts"),
        ({"prefill_hosts": ["192.0.2.0/99"]}, "prefill_hosts"),
        ({"insecure": "false"}, "insecure"),
        ({"check_weights": None}, "check_weights"),
        ({"copy_at_end": "auto"}, "copy_at_end"),
        ({"timeout": 0}, "timeout"),
        ({"transport": "ucx"}, "transport"),
        ({"network": {"nic": "mlx5_0"}}, "nic"),
    ],
)
def test_a_bad_setting_is_refused_by_name(config, word):
    with pytest.raises(ValueError, match=word):
        Settings.parse(config)


def test_decode_may_dial_loopback_or_anyone_with_a_secret_or_only_those_listed(monkeypatch):
    hosts = ["127.0.0.1", "192.0.2.7", "198.51.100.1", "a.prefill.test", "192.0.2.7.evil.test"]

    def allowed(**config):
        return list(filter(Settings.parse(config).may_dial, hosts))

    monkeypatch.delenv("KVXFER_SECRET", raising=False)
    assert allowed() == allowed(insecure=True) == ["127.0.0.1"]
    monkeypatch.setenv("KVXFER_SECRET", "a secret of sixteen bytes or more")
    assert allowed() == hosts
    assert allowed(prefill_hosts=[]) == []
    listed = ["192.0.2.0/24", "*.prefill.test"]
    assert allowed(prefill_hosts=listed) == ["192.0.2.7", "a.prefill.test"]
