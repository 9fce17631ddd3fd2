"""Request fields and settings."""

from types import SimpleNamespace

import pytest
import torch

from kvxfer.integrations.vllm.params import read_prefill, read_ticket
from kvxfer.integrations.vllm.settings import Settings
from tests.vllm.helpers import request


@pytest.mark.parametrize("value", [None, "", 7, ["a"], "a b", "a\n", "a/1", "é", "x" * 129])
def test_a_bad_transfer_id_is_refused_by_name(value):
    with pytest.raises(ValueError, match="transfer_id"):
        read_ticket(request(transfer_id=value))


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


def test_a_bootstrap_address_may_be_ipv6():
    found = read_prefill(request(remote_bootstrap_addr="http://[::1]:8998/"))
    assert found == ("::1", 8998, "kvxfer-dp0")


def test_both_engines_give_each_prompt_and_sample_the_same_name_of_its_own():
    def names(base, suffix):
        ids = [f"{s}cmpl-{base}-{p}-{suffix}" for s in ("0_", "1_") for p in (0, 1)]
        return [read_ticket(request(id, transfer_id="x")).name for id in ids]

    assert names("a-12", "12345678") == names("b", "deadbeef")
    assert len(set(names("b", "deadbeef"))) == 4


@pytest.mark.parametrize(
    "change",
    [
        {"prompt_token_ids": [1] * 100},
        {"prompt_embeds": torch.ones(100, 4, dtype=torch.bfloat16)},
        {"cache_salt": "salt"},
        {"lora_request": SimpleNamespace(lora_name="sql")},
        {"mm_features": [SimpleNamespace(identifier="a", mm_position=SimpleNamespace(offset=3))]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_tag_covers_what_the_cache_depends_on(change):
    changed = SimpleNamespace(**vars(request()) | change)
    assert read_ticket(changed).tag != read_ticket(request()).tag == read_ticket(request()).tag


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ({"prefil_hosts": []}, "prefil_hosts"),
        ({"prefill_hosts": "192.0.2.1"}, "prefill_hosts"),
        ({"prefill_hosts": ["192.0.2.0/99"]}, "prefill_hosts"),
        ({"insecure": "false"}, "insecure"),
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
