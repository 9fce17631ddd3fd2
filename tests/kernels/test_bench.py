import json

import pytest
import torch
import typer
from typer.testing import CliRunner

from kvxfer import kernels
from kvxfer.bench.kernels import KERNELS
from kvxfer.cli import bench_kernels


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    app = typer.Typer()
    app.command()(bench_kernels.kernels)
    return lambda flags: CliRunner().invoke(app, flags.split())


def test_json_has_every_kernel_beside_torch(bench):
    report = json.loads(
        bench("--json --seqlen 90 --batch-size 3 --page-len 4 --dtype float32").stdout
    )
    assert list(report["summary"]) == list(KERNELS)
    for case in report["cases"]:
        ours, plain = case["results"]["kvxfer"], case["results"]["torch"]
        assert 0 < ours["p10_us"] <= ours["median_us"] <= ours["p90_us"]
        assert plain["ratio"] == pytest.approx(plain["median_us"] / ours["median_us"])
    appends = {
        case["shape"]: case["bytes"] for case in report["cases"] if case["kernel"] == "append"
    }
    assert appends["8x64x2, 30x3"] == 90 * 8 * 64 * 4 * 4


def test_the_flags_of_the_engines_batches(bench):
    line = "--json --kernel prompts --kernel batches --kernel fp8 --kernel window"
    report = json.loads(bench(f"{line} --page-len 64 --head-dim 64").stdout)
    assert list(report["summary"]) == ["prompts", "batches", "fp8", "window"]
    assert report["cases"][0]["bytes"] == 128 * 2 * (32 + 8) * 64 * 2
    assert "kvxfer, no window" in report["summary"]["window"]


def test_the_table_shows_totals_and_means(bench):
    text = bench("--quick --kernel append --seqlen 64").stdout
    assert all(word in text for word in ("GB/s", "all layers", "geometric mean", "8x8"))
    assert "attention" not in text


@pytest.mark.parametrize(
    ("kernel", "call"),
    [("store", "store_cache"), ("append", "append_paged_kv_cache"), ("rope_store", "rope_store")],
)
def test_a_wrong_kernel_is_not_timed(bench, monkeypatch, kernel, call):
    monkeypatch.setattr(kernels, call, lambda *_: None)
    result = bench(f"--kernel {kernel} --json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "kvxfer gave a wrong result" in result.stderr


@pytest.mark.parametrize("flags", ["--seqlen 4", "--page-len 0", "--dtype int8", "--kernel x"])
def test_bad_flags_are_usage_errors(bench, flags):
    assert bench(flags).exit_code == 2
