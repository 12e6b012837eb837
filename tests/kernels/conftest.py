import pytest

from fastev.kernels import counters


@pytest.fixture(params=["numpy", "numpy as on other CPUs", "numba", "torch"])
def kernel(request, monkeypatch):
    """Runs a test once for each kernel."""
    name, _, variant = request.param.partition(" ")
    monkeypatch.setenv("FASTEV_KERNEL", name)
    if variant:
        monkeypatch.setattr(counters, "SORTS_QUICKLY", not counters.SORTS_QUICKLY)
    return name
