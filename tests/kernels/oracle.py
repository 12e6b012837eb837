"""What numpy says a histogram should be."""

import math

import numpy as np


def tensorboard_edges():
    """The edges of torch's writer."""
    side, edge = [], 1e-12
    while edge < 1e20:
        side.append(edge)
        edge *= 1.1
    return np.array([-e for e in reversed(side)] + [0.0] + side)


EDGES = tensorboard_edges()


def expected_buckets(values, edges=EDGES):
    """{right limit: count} of the buckets that hold something."""
    counts = np.histogram(np.asarray(values, np.float64), edges)[0]
    return {limit: n for limit, n in zip(edges[1:], counts, strict=True) if n}


def assert_exact(histogram, values, bins=None):
    """`values` must convert to float64 as numpy would convert them."""
    with np.errstate(all="ignore"):
        wide = np.asarray(values).astype(np.float64).ravel()
    finite = wide[np.isfinite(wide)]
    if bins is None:
        inner = np.histogram(finite, EDGES)[0]
        counts = [(finite < EDGES[0]).sum(), *inner, (finite > EDGES[-1]).sum()]
        edges = [-np.inf, *EDGES, np.inf]
    else:
        counts, edges = np.histogram(finite, bins)
    np.testing.assert_array_equal(histogram.edges, edges)
    np.testing.assert_array_equal(histogram.counts, counts)
    assert histogram.num == finite.size
    assert histogram.min == finite.min(initial=math.inf)
    assert histogram.max == finite.max(initial=-math.inf)
    assert histogram.zeros == (finite == 0).sum()
    assert histogram.nans == np.isnan(wide).sum()
    assert histogram.infs == np.isinf(wide).sum()
    with np.errstate(all="ignore"):
        magnitude, squares = np.abs(finite).sum(), (finite * finite).sum()
    if math.isfinite(magnitude):
        assert abs(histogram.sum - finite.sum()) <= 1e-6 * magnitude
    if 1e-300 < squares < math.inf or not finite.any():
        assert abs(histogram.sum_squares - squares) <= 1e-6 * squares
