"""The sum of squares alone, by both of the host's kernels."""

import numpy as np
import pytest
import torch

from fastev.kernels import dispatch
from tests.kernels.test_exactness import FLOATS, KINDS, LAYOUTS, sample


@pytest.fixture(autouse=True, params=["numpy", "jit"])
def host_kernel(request, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", request.param)


def assert_sums(arrays, given=None):
    with np.errstate(all="ignore"):
        wanted = [np.square(array.astype(np.float64)).sum() for array in arrays]
    found = [dispatch.sum_of_squares(values) for values in given or arrays]
    np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_many_tensors_at_once(kind):
    assert_sums([sample(kind, size, dtype) for size in (0, 1, 500, 70_000) for dtype in FLOATS])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 40_000, -1])
def test_one_value_that_is_not_finite_shows(bad, place):
    values = sample("normal", 70_001, np.float32)
    values[place] = bad
    assert_sums([values, values[1:-1].astype(np.float16)])


def test_layouts_and_other_types():
    values = sample("normal", 160 * 160, np.float32).reshape(160, -1)
    assert_sums([layout(values) for layout in LAYOUTS.values()] + [(99 * values).astype(np.int8)])
    narrow = torch.from_numpy(values).bfloat16().requires_grad_()
    assert_sums([narrow.detach().float().numpy()], [narrow])
