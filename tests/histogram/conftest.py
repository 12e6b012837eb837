import pytest


@pytest.fixture(params=["numpy", "numba"])
def kernel(request, monkeypatch):
    """Runs a test once for each kernel."""
    monkeypatch.setenv("FASTEV_KERNEL", request.param)
    return request.param
