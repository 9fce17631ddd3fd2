"""The examples of docs/attaching.md, run as they are printed."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.daemon.processes import ROOT, environment, free_port, report

PAGE = (ROOT / "docs" / "attaching.md").read_text()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.S)[1]


def shell(script, folder, device):
    """Return what a script prints. Nothing that it starts outlives it."""
    (folder / "examples").symlink_to(ROOT / "examples")
    python = shlex.quote(sys.executable)
    commands = f'kvxfer() {{ exec {python} -m kvxfer "$@"; }}\npython() {{ {python} "$@"; }}\n'
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        ["bash", "-ec", f"{commands}{script}wait"],
        cwd=folder,
        env=environment(KVXFER_DEVICE=device, PYTHONPATH=path),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            printed, log = process.communicate(timeout=400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0 and "Traceback" not in log and " error: " not in log, log
    return printed


@pytest.mark.second_series
@pytest.mark.timeout(600)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_transformers_programs_give_the_tokens_of_one_process(request, tmp_path, device):
    """With `--all`, on a CPU, the model is the page's own. Otherwise it is small and random."""
    from tests.daemon import models

    real = request.config.getoption("--all") and device == "cpu"
    model = SMOL if real else models.save_tiny_model(tmp_path / "model")
    script = example("sh").replace(SMOL, model).replace(":9882", f":{free_port()}")
    prompts = re.findall(r'"(.*?)"', script.partition("attach_prefill.py")[2])
    expected = models.greedy(model, prompts, 16, device)
    assert len(set(map(tuple, expected))) == 8

    lines = shell(script, tmp_path, device).splitlines()
    assert [json.loads(line)["token_ids"] for line in lines] == expected


def test_the_clients_example_prints_what_it_says(pair, monkeypatch, capsys):
    monkeypatch.chdir(pair.folder)
    exec(code := example("python").replace(".sock", ""), {})
    assert capsys.readouterr().out == code.rpartition("# ")[2]


def test_the_benchmark_moves_and_checks_both_ways():
    line = "--transport shm --device cpu --blocks-per-transfer 1 --benchmark-iters 2"
    result = report(line, command=[sys.executable, "-m", "kvxfer.bench.attached"])
    assert (result["transport"], result["bytes_per_iteration"]) == ("shm", 519_700_480 // 64)
    assert result["ratio"] == result["attached"]["gb_per_s"] / result["embedded"]["gb_per_s"]
