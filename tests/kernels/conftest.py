import pytest
import torch

from kvxfer import kernels


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each test must read, with a reset, whatever it expects to be out of range."""
    torch.manual_seed(0)
    kernels.out_of_range_count(request.param, reset=True)
    yield request.param
    assert kernels.out_of_range_count(request.param, reset=True) == 0
