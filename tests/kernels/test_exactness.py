"""Every kernel against numpy, at sizes that reach each of its ways of counting."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from fastev import Histogram
from tests.kernels.oracle import EDGES, assert_exact
from tests.sweeps import FULL_SWEEP

pytestmark = [pytest.mark.usefixtures("kernel"), pytest.mark.sweep(10, torch=5, triton=1)]

FLOATS = [np.float16, np.float32, np.float64]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SIZES = [1, 500, 70_001, 600_011]
seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=60 if FULL_SWEEP else 8,
    suppress_health_check=list(HealthCheck),
)


def sample(kind, size, dtype):
    rng = np.random.default_rng(size)
    normal = rng.standard_normal(size)
    values = {
        "normal": lambda: normal,
        "half zeros": lambda: np.maximum(normal, 0),
        "constant": lambda: np.full(size, 0.1),
        "mostly one value": lambda: np.where(
            normal > 1.7, normal, np.arange(size) // 300_000 * 0.3
        ),
        "mostly infinite": lambda: np.where(normal > 1.7, normal, np.inf),
        "heavy tails": lambda: rng.standard_cauchy(size) ** 3,
        "narrow": lambda: 0.97 + 0.002 * normal,
        "tiny": lambda: normal * 1e-30,
        "huge": lambda: normal * 1e30,
        "nonfinite": lambda: np.where(
            normal > 2, rng.choice([np.nan, np.inf, -np.inf], size), normal
        ),
    }[kind]()
    with np.errstate(all="ignore"):
        return values.astype(dtype)


KINDS = ["normal", "half zeros", "constant", "heavy tails", "narrow", "tiny", "huge", "nonfinite"]
KINDS += ["mostly one value", "mostly infinite"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_distributions(kind, dtype):
    for size in SIZES:
        values = sample(kind, size, dtype)
        assert_exact(Histogram.of(values), values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_floats_on_either_side_of_every_edge(dtype):
    at = EDGES.astype(dtype)
    below, above = np.nextafter(at, dtype(-np.inf)), np.nextafter(at, dtype(np.inf))
    # Unequal numbers of each, so that two mistakes cannot cancel.
    for values in (below, at, above, np.concatenate([np.tile(below, 9), np.tile(at, 40), above])):
        assert_exact(Histogram.of(values), values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_bit_patterns(dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(1 << 20), dtype)
    assert_exact(Histogram.of(values), values)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("repeats", [1, 10_000])
def test_special_values(dtype, repeats):
    info = np.finfo(dtype)
    special = [0.0, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    values = np.tile(np.array(special + [-x for x in special], dtype), repeats)
    assert_exact(Histogram.of(values), values)


@pytest.mark.parametrize("size", [0, 1, 70_000])
def test_no_finite_values(size):
    values = np.full(size, np.nan, np.float32)
    assert_exact(Histogram.of(values), values)
    assert_exact(Histogram.of(values, bins=5), values, 5)


@pytest.mark.parametrize("dtype", [np.float16, np.int16, np.uint16])
def test_every_16_bit_pattern(dtype):
    values = np.arange(1 << 16).astype(np.uint16).view(dtype)
    for part in [values, *np.split(values, 16)]:
        assert_exact(Histogram.of(part), part)


@pytest.mark.parametrize("dtype", [*INTEGERS, np.bool_])
def test_integers(dtype):
    rng = np.random.default_rng(1)
    for size in (300, 70_000):
        if dtype is np.bool_:
            values = rng.random(size) < 0.3
        else:
            info = np.iinfo(dtype)
            values = rng.integers(info.min, info.max, size, dtype, endpoint=True)
        assert_exact(Histogram.of(values), values)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integers_in_a_narrow_range(dtype):
    info = np.iinfo(dtype)
    for least in (0, 3, info.min, info.max - 999, info.max // 2 - 500):
        values = np.random.default_rng(2).integers(least, least + 999, 20_000, dtype, endpoint=True)
        assert_exact(Histogram.of(values), values)


@pytest.mark.parametrize("bound", [1 << 24, (1 << 24) + 1])
def test_integers_at_the_limit_of_float32(bound):
    values = np.append(np.random.default_rng(3).integers(-bound, bound, 20_000), [-bound, bound])
    assert_exact(Histogram.of(values), values)
    assert_exact(Histogram.of(values, 1000), values, 1000)


LAYOUTS = {
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1),
    "no dimensions": lambda a: a[0, 0, ...],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [*FLOATS, np.int32])
def test_layouts(layout, dtype, kernel):
    for side in (12, 800 if FULL_SWEEP or kernel != "triton" else 270):
        values = LAYOUTS[layout](
            (100 * sample("normal", side**2, float)).astype(dtype).reshape(side, -1)
        )
        before = values.copy()
        assert_exact(Histogram.of(values), values)
        np.testing.assert_array_equal(values, before)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_number_of_bins(kind, dtype):
    for size, bins in [(500, 1), (500, 30), (70_001, 64), (70_001, 5000), (600_011, 10)]:
        values = sample(kind, size, dtype)
        assert_exact(Histogram.of(values, bins), values, bins)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_floats_on_either_side_of_even_edges(dtype):
    at = np.linspace(float(dtype(-0.3)), float(dtype(7.7)), 1001).astype(dtype)
    near = [np.nextafter(at[1:], dtype(-np.inf)), np.nextafter(at[:-1], dtype(np.inf))]
    values = np.concatenate([np.tile(at, 70), np.tile(near[0], 3), near[1]])
    assert_exact(Histogram.of(values, 1000), values, 1000)


@pytest.mark.parametrize("values", [[-1.7e308, 1.7e308], [1e300] * 2, [1, 1 + 2e-16], [0, 5e-324]])
@pytest.mark.parametrize("bins", [30, "auto", "fd", "scott", "doane"])
def test_ranges_that_numpy_cannot_divide_still_count(values, bins):
    for repeats in (1, 10_000):
        histogram = Histogram.of(np.tile(values, repeats), bins)
        assert histogram.counts.sum() == histogram.num == 2 * repeats


@pytest.mark.parametrize("bins", [[-1, 0, 0.1, 0.5], [-np.inf, 0, np.inf], [0, 0, 1, 1], [50, 60]])
@pytest.mark.parametrize("dtype", FLOATS)
def test_explicit_edges(bins, dtype):
    for size in (500, 70_001):
        values = sample("nonfinite", size, dtype).round(1)
        assert_exact(Histogram.of(values, bins), values, bins)


@pytest.mark.parametrize("rule", ["auto", "doane", "fd", "rice", "scott", "sqrt", "sturges"])
def test_numpy_rules(rule):
    values = sample("nonfinite", 5000, np.float32)
    assert_exact(Histogram.of(values, rule), values, rule)


@pytest.mark.parametrize("rule", ["auto", "fd"])
def test_an_outlier_cannot_make_a_rule_ask_for_all_memory(rule):
    histogram = Histogram.of(np.append(sample("normal", 1000, float), 1e9), rule)
    assert len(histogram.counts) <= 1_000_000
    assert histogram.counts.sum() == 1001


any_floats = hnp.arrays(st.sampled_from(FLOATS), st.integers(0, 40))


@seeded
@given(any_floats, st.sampled_from([1, 3000]))
def test_any_floats(values, repeats):
    values = np.tile(values, repeats)
    assert_exact(Histogram.of(values), values)


@seeded
@given(any_floats, any_floats)
def test_a_sum_is_the_histogram_of_both(a, b):
    with np.errstate(invalid="ignore"):
        both = np.concatenate([a, b])
    assert_exact(Histogram.of(a) + Histogram.of(b), both)
