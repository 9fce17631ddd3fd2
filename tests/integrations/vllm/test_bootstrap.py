"""Prefill's bootstrap server, and decode's use of it."""

import socket
from contextlib import closing

import pytest

from kvxfer import SetupError
from kvxfer.control import auth
from kvxfer.integrations.common import bootstrap, directory
from kvxfer.integrations.common.directory import Directory
from kvxfer.integrations.vllm.settings import Settings

HOST = "127.0.0.1"


@pytest.fixture
def server():
    with closing(bootstrap.Bootstrap(HOST, 0, "key")) as server:
        server.port = server.server_address[1]
        server.add(0, [f"{HOST}:1", f"{HOST}:2"])
        yield server


def find(port, engine="kvxfer-dp0", **settings):
    return Directory(Settings(**settings)).find(HOST, port, engine).result(20).workers


def test_each_data_parallel_rank_has_workers_of_its_own(server):
    bootstrap.register(HOST, server.port, "key", 1, [f"{HOST}:3"])
    assert find(server.port) == [f"{HOST}:1", f"{HOST}:2"]
    assert find(server.port, "kvxfer-dp1") == [f"{HOST}:3"]
    with pytest.raises(ValueError, match="no engine kvxfer-dp2"):
        find(server.port, "kvxfer-dp2")


def test_an_engine_says_how_many_tokens_it_holds_back_and_an_older_one_holds_one(server):
    bootstrap.register(HOST, server.port, "key", 1, [f"{HOST}:3"], held_back=3)
    del server.engines["0"]["held_back"]
    assert [engine.held_back for engine in bootstrap.query(HOST, server.port).values()] == [1, 3]


def test_a_stranger_cannot_register(server):
    with pytest.raises(SetupError, match="403"):
        bootstrap.register(HOST, server.port, "another key", 0, [f"{HOST}:3"])
    assert find(server.port) == [f"{HOST}:1", f"{HOST}:2"]


def test_a_rank_registers_with_any_secret_that_rank_0s_file_has_now(tmp_path):
    def register(*secrets):
        bootstrap.register(HOST, port, "key", 1, [f"{HOST}:3"], secrets=auth.load_keys(secrets))

    old, new, file = "0d" * 16, "5e" * 16, tmp_path / "secret"
    file.write_text(old)
    with closing(bootstrap.Bootstrap(HOST, 0, "key", Settings(secret_file=file).keys)) as server:
        port = server.server_address[1]
        register(new, old)
        file.write_text(f"# rotated\n{new}")
        auth.reread_files()
        register(new)
        for secrets in [old], []:
            with pytest.raises(SetupError, match="403"):
                register(*secrets)


def test_a_port_in_use_is_a_clear_error(server):
    with pytest.raises(SetupError, match="bootstrap_port"):
        bootstrap.Bootstrap(HOST, server.port, "key")


def test_a_host_that_is_not_listed_is_never_dialled():
    with socket.create_server((HOST, 0)) as listener:
        with pytest.raises(ValueError, match="prefill_hosts"):
            find(listener.getsockname()[1], prefill_hosts=["127.0.0.2"])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_workers_that_a_prefill_names_must_be_listed_too(server):
    server.add(0, ["127.0.0.2:1"])
    with pytest.raises(ValueError, match=r"may not dial 127\.0\.0\.2"):
        find(server.port, prefill_hosts=[HOST])


def test_an_answer_is_used_only_while_it_is_fresh(server, monkeypatch):
    asker = Directory(Settings())
    monkeypatch.setattr(directory, "FRESH", 1000)
    before = asker.find(HOST, server.port, "kvxfer-dp0").result(20).workers
    server.add(0, [f"{HOST}:9"])
    assert asker.find(HOST, server.port, "kvxfer-dp0").result(0).workers == before
    monkeypatch.setattr(directory, "FRESH", 0)
    assert asker.find(HOST, server.port, "kvxfer-dp0").result(20).workers == [f"{HOST}:9"]


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"private words\r\n",
        b"HTTP/1.0 302 Found\r\nLocation: /private\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nprivate words",
        b'HTTP/1.0 200 OK\r\n\r\n{"0": {"engine_id": "kvxfer-dp0", "workers": "private"}}',
        b'HTTP/1.0 200 OK\r\n\r\n{"0": {"engine_id": "", "workers": [""], "held_back": "private"}}',
    ],
)
def test_another_kind_of_server_fails_the_search_and_is_not_quoted(answer, monkeypatch):
    monkeypatch.setattr(bootstrap, "TIMEOUT", 1)
    with socket.create_server((HOST, 0)) as listener:
        found = Directory(Settings()).find(HOST, listener.getsockname()[1], "kvxfer-dp0")
        with listener.accept()[0] as connection:
            connection.recv(4096)
            if answer:
                connection.sendall(answer)
                connection.shutdown(socket.SHUT_WR)
            error = found.exception(20)
    assert isinstance(error, ValueError) and "private" not in str(error)
