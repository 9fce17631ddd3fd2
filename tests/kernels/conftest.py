import pytest
import torch

from kvxfer import kernels
from kvxfer.kernels import _attention
from kvxfer.kernels._attention import batch, gpu, prefill


@pytest.fixture
def device(request):
    """Each test must read, with a reset, whatever it expects to be out of range."""
    torch.manual_seed(0)
    kernels.out_of_range_count(request.param, reset=True)
    yield request.param
    assert kernels.out_of_range_count(request.param, reset=True) == 0


def pytest_generate_tests(metafunc):
    if "attention_kernel" in metafunc.fixturenames:
        on_gpu = [
            pytest.param("cuda", kernel, marks=pytest.mark.gpu)
            for kernel in ("default", "prefill", "decode", "ampere")
        ]
        metafunc.parametrize(
            ("device", "attention_kernel"), [("cpu", "twin"), *on_gpu], indirect=True
        )
    elif "device" in metafunc.fixturenames:
        on_gpu = pytest.param("cuda", marks=pytest.mark.gpu)
        metafunc.parametrize("device", ["cpu", on_gpu], indirect=True)


@pytest.fixture
def attention_kernel(request, monkeypatch):
    """Runs attention as it chooses, as on large batches, as when decoding, and as on Ampere."""
    describe = batch.describe
    monkeypatch.setattr(_attention._attention, "_plans", {})
    if request.param == "prefill":
        # With few thread blocks, each takes many tiles, as it does in a large batch.
        monkeypatch.setattr(batch, "describe", lambda x: describe(x)._replace(multiprocessors=3))
        monkeypatch.setattr(prefill, "_fills_the_gpu", lambda *_: True)
        monkeypatch.setattr(gpu, "_has_few_rows", lambda _: False)
    elif request.param == "decode":
        monkeypatch.setattr(gpu, "_has_few_rows", lambda _: True)
    elif request.param == "ampere":
        monkeypatch.setattr(batch, "describe", lambda x: describe(x)._replace(arch=80))
