import os
import random

import pytest

from tests.sweeps import FULL_SWEEP

ON_A_GPU = [pytest.param(f"{name} on a GPU", marks=pytest.mark.gpu) for name in ("torch", "triton")]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test marked `sweep(n)` runs `n` of its cases for each kernel, chosen by `SWEEP_SEED`.

    `sweep(n, triton=m)` gives one kernel another number. With `FULL_SWEEP=1` all cases run, and
    those on a GPU always do.
    """
    if FULL_SWEEP:
        return
    sweeps, left_out = {}, set()
    for item in items:
        mark = item.get_closest_marker("sweep")
        if mark and hasattr(item, "callspec") and not item.get_closest_marker("gpu"):
            kernel = item.callspec.params.get("kernel")
            count = mark.kwargs.get(kernel, mark.args[0])
            sweeps.setdefault((item.nodeid.partition("[")[0], kernel, count), []).append(item)
    for key, cases in sweeps.items():
        random.Random(f"{os.environ.get('SWEEP_SEED', '0')} {key}").shuffle(cases)
        left_out.update(cases[key[-1] :])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(params=["numpy", "jit", "torch", "triton", *ON_A_GPU])
def kernel(request, monkeypatch):
    """Runs a test once for each kernel. Without a GPU, Triton's interpreter runs the fused one."""
    name, _, variant = request.param.partition(" ")
    monkeypatch.setenv("FASTEV_KERNEL", name)
    if variant:
        from fastev.kernels import device

        def moved(values, from_host=device.from_host):
            tensor = from_host(values)
            return tensor._replace(data=tensor.data.cuda())

        monkeypatch.setattr(device, "from_host", moved)
    return name
