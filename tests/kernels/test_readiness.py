"""`watch` makes a device's kernels ready before the first step."""

import pytest
import torch

import fastev
from fastev.kernels import checks, torch_kernel
from tests import readers
from tests.watching.models import mlp


@pytest.mark.parametrize("kernel", ["torch", "triton"])
def test_the_first_step_does_not_wait_for_the_checks(tmp_path, where, kernel, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", kernel)
    monkeypatch.setattr(checks, "_verdicts", {})
    model = mlp().to(where)
    with (
        fastev.SummaryWriter(tmp_path) as writer,
        fastev.watch(model, writer, activations=False) as watcher,
    ):
        monkeypatch.setattr(checks, "_judge", lambda *_: pytest.fail("it checked in the step"))
        watcher.step()
    assert checks._verdicts[torch_kernel, torch.device(where)]
    assert len(readers.histograms(tmp_path)) == 6
