"""`Histogram.mean`, `std` and `quantile`, against numpy."""

import numpy as np
import pytest

from fastev import Histogram

SHARES = np.array([0, 0.001, 0.01, 0.25, 0.5, 0.75, 0.99, 1])


@pytest.mark.parametrize("seed", range(30))
def test_they_are_within_their_stated_errors(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 2, 17, 5003]))
    draw = [rng.standard_normal, rng.standard_cauchy, rng.random][seed % 3]
    values = draw(size) * 10.0 ** rng.integers(-14, 14) * (rng.random(size) < rng.choice([0.4, 1]))
    values = values.astype(rng.choice(["f4", "f8"]))
    found, exact = Histogram.of(np.append(values, values.dtype.type("nan"))), values.astype(float)
    assert found.mean == pytest.approx(exact.mean(), abs=1e-12 * abs(exact).max(), rel=0)
    assert found.std == pytest.approx(exact.std(), rel=1e-9, abs=0)
    truth, estimates = np.quantile(exact, SHARES, method="inverted_cdf"), found.quantile(SHARES)
    assert (abs(estimates - truth) <= np.maximum(0.1 * abs(truth), 1e-12)).all()
    assert (estimates[0], estimates[-1]) == (exact.min(), exact.max())
    assert (np.diff(estimates) >= 0).all()
    even = Histogram.of(exact, bins=10)
    assert (abs(even.quantile(SHARES) - truth) <= np.diff(even.edges).max()).all()


def test_the_median_of_a_mostly_dead_layer_is_zero():
    median = Histogram.of([0, 0, 0, 0, 5]).quantile(0.5)
    assert (median, type(median)) == (0, float)


def test_a_constant_has_no_spread():
    assert Histogram.of(np.full(1000, 0.1)).std == 0


def test_with_no_values_they_are_nan():
    empty = Histogram.of([np.inf])
    assert np.isnan([empty.mean, empty.std, empty.quantile(0.5)]).all()


@pytest.mark.parametrize("q", [-0.1, 50, np.nan, [0.5, 2]])
def test_a_share_is_from_0_to_1(q):
    with pytest.raises(ValueError, match="from 0 to 1"):
        Histogram.of([1]).quantile(q)
