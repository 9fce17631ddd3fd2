"""Starting a daemon with --socket, and who may attach to it."""

import os
import stat
import tempfile
from pathlib import Path

import pytest

import kvxfer
from kvxfer.attached import messages
from tests.attached.services import BLOCK_SIZE, Services, move
from tests.daemon.processes import GEOMETRY, TOKEN_BYTES, error_of, run
from tests.harness.endpoints import CONTEXT

NOBODY = 65534


def attach_as_nobody(path, pipe):
    attach = kvxfer.attach  # imported while the package can still be read
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    try:
        attach(path)
        pipe.send("attached")
    except kvxfer.SetupError as error:
        pipe.send(str(error))


def test_only_the_daemons_user_can_open_its_socket():
    with tempfile.TemporaryDirectory() as name, Services(Path(name)) as services:
        os.chmod(name, 0o755)
        daemon, path = services.start("decode"), services.folder / "decode"
        daemon.logged("serving programs")
        assert stat.filemode(path.stat().st_mode) == "srw-------"
        if os.geteuid() == 0:  # nobody else can become another user
            for mode in (0o600, 0o666):
                path.chmod(mode)
                ours, theirs = CONTEXT.Pipe()
                CONTEXT.Process(target=attach_as_nobody, args=(path, theirs), daemon=True).start()
                assert ours.poll(60) and "is another user's" in ours.recv()
            daemon.logged(r"refused process \d+, as it is another user's")
        assert services.attach("decode").healthy


def test_a_program_does_not_attach_to_another_users_daemon(pair, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(kvxfer.SetupError, match="is another user's"):
            kvxfer.attach(pair.folder / "decode")


def test_another_release_is_refused(pair, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(messages, "VERSION", messages.VERSION + 1)
        with pytest.raises(kvxfer.SetupError, match="another release"):
            kvxfer.attach(pair.folder / "decode")


def test_attaching_to_nothing_says_what_to_start(tmp_path):
    for path in (tmp_path / "none", tmp_path / "no" / "folder"):
        with pytest.raises(kvxfer.SetupError, match=f"no daemon serves {path}.*--socket"):
            kvxfer.attach(path, timeout=0.05)
    with pytest.raises(ValueError, match="path must"):
        kvxfer.attach(None)


def test_a_daemon_takes_no_path_that_is_in_use(pair, tmp_path):
    (file := tmp_path / "file").write_text("kept")
    for path, complaint in (
        (pair.folder / "prefill", "serves it already"),
        (file, "is not a socket"),
        (tmp_path / "no" / "folder", "No such file"),
    ):
        assert complaint in error_of(run(f"prefill {GEOMETRY} --max-block-num 1 --socket", path))
    assert file.read_text() == "kept"
    move(*pair.attach_both())


def test_the_pool_is_sized_in_bytes_and_the_sockets_path_may_be_long(tmp_path):
    (folder := tmp_path / ("long" * 40)).mkdir()
    with Services(folder) as services:
        services.start("prefill", geometry=f"{GEOMETRY} --pool-size 1MiB")
        assert services.attach("prefill").cache.num_blocks == 2**20 // (BLOCK_SIZE * TOKEN_BYTES)


def test_a_daemon_that_serves_programs_runs_no_workload(pair):
    done = run("prefill --blocks-per-transfer 1 --to", pair.daemons["decode"].address)
    assert "runs no workload" in error_of(done)


def test_a_forked_child_is_told_to_attach_again(pair):
    decode = pair.attach("decode")
    if not (child := os.fork()):
        try:
            decode.allocate(1)
        except ValueError as error:
            os._exit("attach again" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert len(decode.allocate(1)) == 1
