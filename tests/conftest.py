import warnings

import pytest

from fastev.kernels import cpu


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """fastev reports a failure in the background by a warning, which must not go unnoticed."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    assert [str(each.message) for each in caught if each.filename == "fastev"] == []


@pytest.fixture(autouse=True)
def no_unasked_jit(monkeypatch):
    """Which kernel a test gets must not depend on how much the tests before it have counted."""
    monkeypatch.setattr(cpu, "_compiled", None)
    monkeypatch.setattr(cpu, "_may_load", False)
