"""`watch` starts on a kernel that is slow to make ready before the first step, if that will pay."""

import pytest
import torch

import fastev
from fastev.kernels import checks, torch_kernel
from tests import readers
from tests.watching.models import mlp


@pytest.mark.parametrize(
    ("width", "every", "loads"), [(3000, 100, True), (300, 100, False), (3000, None, False)]
)
def test_the_compiled_kernel_loads_for_a_large_model_alone(tmp_path, width, every, loads):
    code = f"""
        import os, sys, torch, fastev
        model = torch.nn.Linear({width}, {width})
        fastev.watch(model, fastev.SummaryWriter(sys.argv[1]), every={every})
        if not os.fork():  # A fork waits for the loader.
            os._exit(0)
        print("fastev.kernels.numba_kernel" in sys.modules)
    """
    assert readers.python(code, tmp_path, env={"FASTEV_KERNEL": ""}).stdout == f"{loads}\n"


@pytest.mark.parametrize("kernel", ["torch", "triton"])
def test_the_first_step_does_not_wait_for_the_checks(tmp_path, where, kernel, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", kernel)
    monkeypatch.setattr(checks, "_verdicts", {})
    with (
        fastev.SummaryWriter(tmp_path) as writer,
        fastev.watch(mlp().to(where), writer, activations=False) as watcher,
    ):
        monkeypatch.setattr(checks, "_judge", lambda *_: pytest.fail("it checked in the step"))
        watcher.step()
    assert checks._verdicts[torch_kernel, torch.device(where)]
    assert len(readers.histograms(tmp_path)) == 6
