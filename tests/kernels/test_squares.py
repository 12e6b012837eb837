"""The sum of squares alone, by every kernel."""

import numpy as np
import pytest
import torch

from fastev.histogram.edges import DEFAULT
from fastev.kernels import device, dispatch
from fastev.kernels.protocol import SQUARES, DeviceValues
from fastev.runtime.settings import forced_kernel
from tests.kernels.test_exactness import FLOATS, KINDS, LAYOUTS, sample

pytestmark = pytest.mark.usefixtures("kernel")


def assert_sums(arrays, given=None):
    with np.errstate(all="ignore"):
        wanted = [np.square(array.astype(np.float64)).sum() for array in arrays]
    found = [dispatch.sum_of_squares(values) for values in given or arrays]
    sources = [dispatch.located(values, DEFAULT, forced_kernel()) for values in given or arrays]
    if isinstance(sources[0], DeviceValues):
        found = [None] * len(sources)
        for indices, rows in device.count(sources, SQUARES):
            for index, row in zip(indices, rows.tolist(), strict=True):
                found[index] = row[0]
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
