import json
import logging
import os

import pytest
import typer

from kvxfer.cli import fastdeploy, logs
from kvxfer.cli.app import app
from kvxfer.cli.options import with_settings
from kvxfer.cli.status import StatusSettings
from kvxfer.util.config import read_config, resolve
from kvxfer.workload.settings import PrefillRunSettings
from tests.daemon.processes import error_of, patched, run

FILE = """\
transport = "tcp"
num-layers = 7
head_dim = 32
nics = ["mlx5_0", "mlx5_1"]
scales = false
listen = "127.0.0.1:7000"  # decode's

[prefill]
head-dim = 48

[decode]
head-dim = 96
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Return prefill's settings for some flags and the bytes of a file."""
    for name in [name for name in os.environ if name.startswith("KVXFER_")]:
        monkeypatch.delenv(name)
    found, probe = [], typer.Typer(context_settings=app.info.context_settings)

    @probe.command()
    @with_settings
    def prefill(settings: PrefillRunSettings):
        found.append(settings)

    def read(flags="", file=b""):
        path = tmp_path / "kvxfer.toml"
        path.write_bytes(file.encode() if isinstance(file, str) else file)
        probe([*flags.split(), "--config", str(path)], standalone_mode=False)
        return found.pop()

    return read


def test_a_flag_beats_a_variable_which_beats_the_file(read, monkeypatch):
    settings = read(file=FILE)
    assert settings.geometry() == {"num_layers": 7, "head_dim": 48, "scales": False}
    assert settings.network().nics == ("mlx5_0", "mlx5_1")
    monkeypatch.setenv("KVXFER_NUM_LAYERS", "8")
    monkeypatch.setenv("KVXFER_SCALES", "yes")
    monkeypatch.setenv("KVXFER_TRANSPORT", "")
    settings = read(file=FILE)
    assert (settings.num_layers, settings.scales, settings.transport) == (8, True, "tcp")
    settings = read("--num_layers 9 --no_scales", FILE)
    assert (settings.num_layers, settings.scales) == (9, False)


@pytest.mark.parametrize(
    ("flags", "variable", "table", "place"),
    [
        ({}, "", "", "socket"),
        ({}, "", "to = 'c:3'", "to"),
        ({}, "b:2", "to = 'c:3'", "metrics"),
        ({"to": "c:3"}, "b:2", "", "to"),
    ],
)
def test_status_asks_where_its_strongest_source_says(
    tmp_path, monkeypatch, flags, variable, table, place
):
    path = tmp_path / "kvxfer.toml"
    path.write_text(f"socket = 'a'\nmetrics = 'a:1'\nsecret-file = 's'\ntp = 2\n[status]\n{table}")
    monkeypatch.setenv("KVXFER_METRICS", variable)
    found = vars(resolve(StatusSettings, flags, read_config(path, "status")))
    assert dict(found.items() - vars(StatusSettings()).items()).keys() == {place, "secret_file"}


def test_status_reads_the_daemons_file(tmp_path):
    (tmp_path / "kvxfer.toml").write_text(f"{FILE.split('[prefill]')[0]}socket = '{tmp_path}/none'")
    refusal = error_of(run("status --config", tmp_path / "kvxfer.toml"))
    assert f"no daemon serves {tmp_path}/none" in refusal


def test_flags_take_dashes_or_underscores_and_values_keep_theirs(read):
    flags = "--gid-index 3 --traffic-class=106 --transport cuda-ipc --min-gb-per-s 1.5"
    respelled = "--gid_index=3 --traffic_class 106 --transport CUDA_IPC --min_gb-per_s 1.5"
    assert read(flags) == read(respelled) != read()
    assert read("--prompt a_b --prompt=--c_d").prompt == ("a_b", "--c_d")


def test_every_network_flag_reaches_the_network(read):
    flags = "--nics a,b --gid-index 3 --traffic-class 106 --service-level 2 --mtu 1024"
    flags += " --gpu-memory staged --advertise h --data-port 9 --tcp-streams 2 --socket-dir /run/x"
    flags += " --partition-key 0x8001 --queue-pairs 4 --gpu-packing-mib 64"
    network = vars(read(f"{flags} --peer-timeout 4").network())
    default = vars(read().network())
    same = {name for name in network if network[name] == default[name]}
    assert same == {"ib_timeout", "relaxed_ordering"}


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("num-layers = 7", 'NUM_LAYERS = "7"').rstrip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, saved):
    assert read(file=saved) == read(file=FILE)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("num_layer = 3", r"unknown key 'num_layer'; did you mean 'num_layers'\?"),
        ("[decode]\nlistn = 'x'", r"unknown key 'listn'; did you mean 'listen'\?"),
        ("[prefil]\nto = 'x'", r"unknown table 'prefil'; did you mean 'prefill'\?"),
        ("transport = 'rmda'", r"transport in .*toml must be one of .*did you mean 'rdma'\?"),
        ("num_layers = 1.5", "must be an integer from 1 to 4096, not 1.5"),
        ("num_layers = true", "must be an integer from 1 to 4096, not True"),
        ("timeout = nan", "must be a number from"),
        ("insecure = 'maybe'", "must be true or false, not 'maybe'"),
        ("num_layers = 1\nnum-layers = 2", "'num-layers' is set twice"),
        ("transport = tcp", "not valid TOML.*line 1"),
        ("tp = 1\nmtu =\N{NO-BREAK SPACE}256", r"line 2.*'mtu =\\xa0256'"),
        ("tp = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_in_a_file_is_named(read, file, message):
    with pytest.raises(ValueError, match=message):
        read(file=file)


def test_a_bad_value_is_named_with_its_source():
    assert "--num-queries must be an integer from 1" in error_of(run("loopback --num_queries 0"))
    assert "KVXFER_MTU must be one of" in error_of(run("decode", env={"KVXFER_MTU": "1500"}))
    assert "missing.toml" in error_of(run("prefill", env={"KVXFER_CONFIG": "missing.toml"}))


def test_fastdeploys_line_becomes_ours():
    def translate(line):
        return " ".join(fastdeploy.translate(line.split()))

    assert translate("--splitwise_role decode --num_layers 2") == (
        "decode --once --listen 127.0.0.1:9882 --data-port 9881 --num_layers 2"
    )
    assert translate("--decode-ip ::1 --splitwise_role=prefill --decode_zmq_port 7") == (
        "prefill --to [::1]:7"
    )
    assert translate("--help") == "--help"
    with pytest.raises(ValueError, match="'mixed'"):
        translate("--splitwise_role mixed")


@pytest.mark.parametrize("command", ["", "decode", "prefill", "loopback"])
def test_help_needs_nothing_heavy(command):
    block = "import sys; sys.modules.update(torch=None, zmq=None, transformers=None)"
    done = run(f"{command} --help", command=patched(block))
    assert (done.returncode, "Usage: kvxfer" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize("log_format", ["plain", "json"])
def test_text_from_a_peer_stays_on_one_line_of_the_log(log_format, capsys, monkeypatch):
    logger, text = logging.getLogger("kvxfer"), "a\nb\x1b[0m"
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    logs.configure(log_format)
    logger.warning("%s", text, extra={"transfer": text, "peer": "h:1"})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable()
    if log_format == "json":
        assert json.loads(line).items() >= {"transfer": text, "peer": "h:1"}.items()
    else:
        assert line.endswith(r"warning: a\nb\x1b[0m transfer='a\nb\x1b[0m' peer='h:1'")


def test_a_relative_path_that_leads_nowhere_is_found_beside_the_file(read, tmp_path, monkeypatch):
    for name in "elsewhere", "run", "llama":
        (tmp_path / name).mkdir()
    (tmp_path / "secret").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    paths = {"secret_file": "secret", "socket": "run/a", "socket_dir": "run", "model": "llama"}
    file = "".join(f"{name} = '{text}'\n" for name, text in paths.items())
    settings = read(file=file)
    assert all(str(getattr(settings, n)) == str(tmp_path / text) for n, text in paths.items())
    assert str(read("--secret-file secret", file).secret_file) == "secret"


def test_a_relative_path_that_works_from_here_stays(read, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    for name in "secret", "trace.json", "elsewhere/secret":
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    settings = read(file="secret-file = 'secret'\ntrace = 'trace.json'\nmodel = 'org/llama'")
    assert (str(settings.secret_file), str(settings.trace)) == ("secret", "trace.json")
    assert settings.model == "org/llama"
