"""Which secrets a file or a text gives, also while the file is being replaced."""

import functools
import os
import warnings
from pathlib import Path

import pytest

from kvxfer.control import auth
from tests.harness.endpoints import until

OLD, NEW, COMMENT = "0d" * 32, "5e" * 32, "# written by the deploy job, do not edit"


@functools.cache
def public(secret):
    return auth.Key(secret.encode()).public


def has(keys, *secrets):
    return [key.public for key in keys] == list(map(public, secrets))


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "secret").write_text(OLD)
    return file


@pytest.fixture
def never_settles(monkeypatch):
    monkeypatch.setattr(auth, "SETTLE_SECONDS", 1e9)


@pytest.mark.parametrize(
    ("text", "secrets"),
    [
        (f"{COMMENT}\n{NEW}\n", [NEW]),
        (f"\ufeff#\r\n{NEW}\r\n  # the old one\r\n{OLD}", [NEW, OLD]),
        (f"\n#{NEW}\n\n", [f"#{NEW}"]),
        (f"{NEW} # all of it", [f"{NEW} # all of it"]),
    ],
)
def test_a_comment_is_no_secret_unless_it_is_the_only_line(file, monkeypatch, text, secrets):
    file.write_text(text)
    monkeypatch.setenv("KVXFER_SECRET", text)
    assert has(auth.load_keys(file), *secrets) and has(auth.load_keys(None), *secrets)


def test_comments_alone_are_an_error(file, monkeypatch):
    file.write_text(text := f"{COMMENT}\n#{OLD}\n")
    monkeypatch.setenv("KVXFER_SECRET", text)
    for source in file, None:
        with pytest.raises(ValueError, match="at least 16 bytes"):
            auth.load_keys(source)


@pytest.mark.parametrize(
    "text",
    ["/etc/kvxfer/secret", "~/.kvxfer/My-Secret", "./secrets/kvxfer.key", "a-file-that-is-here"],
)
def test_text_like_a_path_warns_and_is_still_the_secret(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a-file-that-is-here").touch()
    with pytest.warns(UserWarning, match="looks like a path.*secret_file") as caught:
        assert has(auth.load_keys(text), text)
    assert text not in str(caught[0].message)


@pytest.mark.parametrize("secret", [OLD, "/k3Jx/9QpLm2Zr8TtVb1NcY7uHs0WdEa", bytes(range(256))])
def test_a_random_secret_does_not_warn(secret):
    with warnings.catch_warnings(action="error"):
        assert len(auth.load_keys(secret)) == 1


def test_a_mount_that_kubernetes_swaps_is_followed_from_any_folder(tmp_path, monkeypatch):
    def publish(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "secret").write_text(text)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("..1", OLD)
    (tmp_path / "secret").symlink_to("..data/secret")
    monkeypatch.chdir(tmp_path)
    keys = auth.load_keys(Path("secret"))
    monkeypatch.chdir("/")
    publish("..2", f"{OLD}\n{NEW}")
    assert has(keys, OLD, NEW)
    publish("..3", NEW)
    until(lambda: has(keys, NEW))


def test_a_missing_or_wrong_file_keeps_its_secrets_and_warns_once(file, caplog, monkeypatch):
    monkeypatch.setattr(auth, "SETTLE_SECONDS", 0)
    keys = auth.load_keys(file)
    for spoil in file.unlink, file.touch, lambda: file.write_text(f"{NEW}\n" * 3):
        caplog.clear()
        spoil()
        assert has(keys, OLD) and has(keys, OLD)
        assert len(caplog.records) == 1 and str(file) in caplog.text and NEW not in caplog.text
    file.write_text(NEW)
    assert has(keys, NEW) and "replaced in one step" in caplog.text


def test_a_half_written_file_loses_no_secret_and_admits_no_comment(file, never_settles):
    keys, text = auth.load_keys(file), f"{COMMENT}\n{NEW}\n{OLD}\n"
    for length in 0, 20, len(COMMENT) + 1, len(COMMENT) + 5:
        file.write_text(text[:length])
        assert has(keys, OLD)
    file.write_text(f"{COMMENT}\n{NEW}\n")
    assert has(keys, OLD, NEW)
    auth.reread_files()
    assert has(keys, NEW)


def test_a_secret_that_was_removed_long_ago_is_not_accepted_even_once(file):
    keys = auth.load_keys(file)
    file.write_text(NEW)
    os.utime(file, (0, 0))
    assert has(keys, NEW)


def test_a_pipe_is_read_once(caplog):
    ours, theirs = os.pipe()
    os.write(theirs, OLD.encode())
    os.close(theirs)
    keys = auth.load_keys(Path(f"/dev/fd/{ours}"))
    os.close(ours)
    assert has(keys, OLD) and not caplog.records


def test_a_change_is_seen_with_no_use_of_the_keys(file, caplog):
    caplog.set_level("INFO", "kvxfer")
    keys = auth.load_keys(file)
    file.write_text(f"{OLD}\n{NEW}")
    until(lambda: f"read {file} again: it has 2" in caplog.text)
    file.unlink()
    assert has(keys, OLD, NEW)


def test_a_variable_may_name_the_file_unless_another_has_the_secret(file, monkeypatch):
    monkeypatch.setenv("KVXFER_SECRET_FILE", str(file))
    monkeypatch.setenv("KVXFER_SECRET", "")
    assert has(auth.load_keys(None), OLD)
    monkeypatch.setenv("KVXFER_SECRET", NEW)
    assert has(auth.load_keys(None), NEW)
