import pytest


@pytest.fixture(params=["numpy", "numba", "torch"])
def kernel(request, monkeypatch):
    """Runs a test once for each kernel."""
    monkeypatch.setenv("FASTEV_KERNEL", request.param)
    return request.param
