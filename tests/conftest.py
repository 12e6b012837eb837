import gc
import os
import sys
import warnings

import pytest

from fastev.kernels import cpu

# For the fused kernel on CPU tensors. Triton reads it when it is imported, which torch may do.
os.environ["TRITON_INTERPRET"] = "1"
# Hundreds of tests start a process, and each would compile fastev again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_collection_finish():
    # The frameworks are a million objects, which every full collection would go through.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # Which kernel a test or its fixtures get must not depend on what was counted before.
    cpu._compiled, cpu._may_load = None, False
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """fastev reports a failure in the background by a warning, which must not go unnoticed."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    assert [str(each.message) for each in caught if str(each.message).startswith("fastev: ")] == []


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def where(request):
    """Runs a test on the CPU and, if there is one, on a GPU."""
    import torch

    return torch.device(request.param)
