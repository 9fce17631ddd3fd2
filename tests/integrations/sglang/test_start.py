"""What real servers do at start with the flag, without it, and with their settings."""

import pytest

from kvxfer import SetupError
from kvxfer.bench.ttft.servers import read
from tests.engine_rig.network import only_loopback
from tests.sglang_rig.requests import alone, ask, generation, paired, send, together
from tests.sglang_rig.servers import Engine, serving, tiny

pytestmark = [pytest.mark.slow, pytest.mark.sglang, pytest.mark.timeout(900)]


def last_words(engine):
    with only_loopback(), engine, pytest.raises(SetupError):
        engine.wait()
    return engine.log.read_text()


@pytest.fixture
def next_release(tmp_path):
    """The environment of a server that takes itself for SGLang 1.1."""
    (folder := tmp_path / "sglang-1.1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: sglang\nVersion: 1.1.0\n")
    return {"PYTHONPATH": tmp_path}


def test_another_release_stops_only_a_server_that_has_the_flag(next_release):
    said = last_words(Engine(tiny(), "decode", env=next_release))
    assert "kvxfer does not fit SGLang 1.1.0" in said
    with serving(other := Engine(tiny(), "decode", env=next_release, backend="fake")):
        assert other.call("GET", "/health_generate")[0] == 200


def test_without_the_flag_nothing_is_hooked():
    with serving(single := Engine(tiny(), "single")):
        assert ask(single, generation(5))
        assert "kvxfer" not in single.call("GET", "/metrics")[1].replace(str(tiny()), "")
    assert all("from: rig" in line for line in single.said("Applied", "hook(s)"))


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--disaggregation-enable-kv-checksum"], {}, "support --disaggregation-enable-kv-check"),
        (["--dp-size", 2, "--load-balance-method", "round_robin"], {}, "support a --load-balance"),
        (["--tp-size", 2, "--dcp-size", 2], {}, "support --dcp-size with the cache"),
        ([], {"KVXFER_TIMEOUT": "soon"}, "KVXFER_TIMEOUT"),
        ([], {"KVXFER_LISTEN_HOST": "0.0.0.0"}, "secret"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, env, words):
    said = last_words(Engine(tiny(), "prefill", *flags, env=env))
    assert any("Error: " in line and words in line for line in said.splitlines())


def test_a_settings_file_with_a_secret_and_a_list_of_hosts(tmp_path):
    (tmp_path / "secret").write_text("a" * 32)
    (file := tmp_path / "kvxfer.toml").write_text("""
        secret-file = "secret"
        transport = "shm"
        [sglang]
        transport = "tcp"
        checksum = true
        listen-host = "0.0.0.0"
        advertise = "127.0.0.2"
        prefill-hosts = ["127.0.0.0/30"]
    """)
    model, env = tiny(), {"KVXFER_CONFIG": file}
    prefill, decode = (Engine(model, mode, env=env) for mode in ("prefill", "decode"))
    stranger = Engine(model, "decode", env={"KVXFER_SECRET": "b" * 32, "KVXFER_TIMEOUT": 2})
    with serving(prefill, decode, stranger, single := Engine(model, "single")):
        body = generation(200)
        assert together(prefill, decode, body) == alone(single, body)
        assert decode.said("tcp with 127.0.0.2")
        unlisted = paired(body, prefill) | {"bootstrap_host": "127.0.0.9"}
        assert "may not dial 127.0.0.9" in read(send(decode, unlisted))[1]
        status, text = read(send(stranger, paired(body, prefill)))
        assert status == 500 and "secret" in text
