"""Scalars, histograms and text beside torch's writer, and the tensors that users pass."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import tbparse
import torch
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from fastev import Histogram, SummaryWriter
from tests import readers
from tests.kernels.oracle import assert_exact
from tests.readers import occupied

WEIGHTS = torch.randn(50, 40, generator=torch.Generator().manual_seed(0))
BINS = ["tensorflow", 1, 30, "auto", "fd", [-1, 0, 0.5, 2], np.linspace(-9, 9, 19)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Our run and torch's, from the same calls."""
    root = tmp_path_factory.mktemp("runs")
    for name, make in (("ours", SummaryWriter), ("torch", TorchWriter)):
        with make(root / name) as writer:
            for step in range(3):
                writer.add_scalar("训练/train loss", WEIGHTS[step, 0], step, walltime=10.0 + step)
                writer.add_scalar("new", 0.1 * step, step, 5.0, new_style=True)
                writer.add_text("notes", f"*étape* {step}", step, 5.0)
                for i, bins in enumerate(BINS):
                    writer.add_histogram(f"weights/{i}", WEIGHTS * (step + 1), step, bins, 5.0)
            writer.add_histogram_raw("raw", 0.5, 2, 3, 4, 6.5, [1, 2], [1, 2], 7, 5.0)
    return root / "ours", root / "torch"


def test_all_but_counted_histograms_are_the_same_events(runs):
    def others(run):
        found = readers.events(run)[1:]
        return [event for event in found if not event.summary.value[0].tag.startswith("weights")]

    assert len(others(runs[0])) == 10
    assert others(runs[0]) == others(runs[1])


@pytest.mark.parametrize("i", range(len(BINS)))
def test_histograms_have_the_same_buckets_and_statistics(runs, i):
    ours, theirs = (readers.histograms(run)[f"weights/{i}"] for run in runs)
    assert len(ours) == 3
    for (step, a), (torch_step, b) in zip(ours, theirs, strict=True):
        assert (step, a.min, a.max, a.num, occupied(a)) == (
            torch_step,
            b.min,
            b.max,
            b.num,
            occupied(b),
        )
        assert (a.sum, a.sum_squares) == pytest.approx((b.sum, b.sum_squares))


def test_distributions_are_the_same(runs):
    ours, theirs = (readers.accumulator(run).CompressedHistograms("weights/0") for run in runs)
    assert len(ours) == 3
    assert ours == theirs


def test_tbparse_reads_the_same(runs):
    ours, theirs = (tbparse.SummaryReader(str(run)) for run in runs)
    assert (len(ours.scalars), len(ours.text), len(ours.histograms)) == (3, 3, 22)
    assert ours.scalars.equals(theirs.scalars)
    assert ours.text.equals(theirs.text)
    row = ours.histograms.query("tag == 'weights/0'").iloc[0]
    _, masses = tbparse.SummaryReader.histogram_to_bins(row.counts, row.limits, -5, 5, 10)
    np.testing.assert_allclose(masses, np.histogram(WEIGHTS, 10, (-5, 5))[0], atol=8)


def test_double_precision_is_kept_and_its_limit_named(tmp_path):
    with pytest.warns(UserWarning, match="load_fast=false"), SummaryWriter(tmp_path) as writer:
        writer.add_scalar("a", 0.1, new_style=True, double_precision=True)
    assert list(readers.values(tmp_path)["a"][0][1].tensor.double_val) == [0.1]


def test_bfloat16_keeps_its_range(tmp_path):
    values = torch.tensor([1e-9, 1e5], dtype=torch.bfloat16)
    with SummaryWriter(tmp_path) as writer:
        writer.add_metrics({"small": values[0], "large": values[1]})
        writer.add_histogram("both", values)
    small, large = values.tolist()
    assert readers.scalars(tmp_path) == {"small": [(0, small)], "large": [(0, large)]}
    [(_, both)] = readers.histograms(tmp_path)["both"]
    assert (both.min, both.max) == (small, large)


@pytest.mark.parametrize("kernel", ["numpy", "numba", "torch"])
@pytest.mark.parametrize(
    "name",
    ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"],
)
def test_every_pattern_of_the_narrow_floats(name, kernel, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", kernel)
    dtype = getattr(torch, name)
    patterns = np.arange(1 << 16).astype(f"u{dtype.itemsize}")
    for part in (patterns, patterns[::97].copy()):
        array = part.view(getattr(ml_dtypes, name, np.float16))
        assert_exact(Histogram.of(torch.from_numpy(part).view(dtype)), array)
        assert_exact(Histogram.of(array), array)


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return WEIGHTS.numpy()


SPARSE = WEIGHTS.relu()
INPUTS = {
    "needs grad": lambda: (torch.nn.Parameter(WEIGHTS) * 1, WEIGHTS),
    "strided": lambda: (WEIGHTS.T[::2], WEIGHTS.T[::2]),
    "strided bfloat16": lambda: (WEIGHTS.bfloat16().T[::2], WEIGHTS.bfloat16().float().T[::2]),
    "lazily negated": lambda: (torch.complex(WEIGHTS, WEIGHTS).conj().imag, -WEIGHTS),
    "bool": lambda: (WEIGHTS > 0, WEIGHTS > 0),
    "int64": lambda: (WEIGHTS.long(), WEIGHTS.long()),
    "coo": lambda: (SPARSE.to_sparse(), SPARSE),
    "coo with repeats": lambda: (torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [3]), [0, 5, 0]),
    "coo of positives": lambda: (torch.tensor([0.0, 4, 5]).to_sparse(), [0, 4, 5]),
    "csr": lambda: (SPARSE.to_sparse_csr(), SPARSE),
    "scipy": lambda: (scipy.sparse.csr_matrix(SPARSE.numpy()), SPARSE),
    "nested": lambda: (torch.nested.nested_tensor(list(WEIGHTS), layout=torch.jagged), WEIGHTS),
    "list": lambda: (WEIGHTS.tolist(), WEIGHTS),
    "list of tensors": lambda: (list(torch.nn.Parameter(WEIGHTS)), WEIGHTS),
    "huge integers": lambda: ([10**30, 1], [1e30, 1]),
    "masked": lambda: (np.ma.masked_less([1.0, -9.0, 2.0], 0), [1, 2]),
    "__array__": lambda: (OnlyArray(), WEIGHTS),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kernel", ["numpy", "torch"])
@pytest.mark.parametrize("name", INPUTS)
def test_inputs(name, kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", kernel)
    given, dense = INPUTS[name]()
    dense = dense.numpy() if isinstance(dense, torch.Tensor) else np.array(dense)
    assert_exact(Histogram.of(given), dense)
    assert_exact(Histogram.of(given, 7), dense, 7)
    assert_exact(Histogram.of(given, "sqrt"), dense, "sqrt")
    with SummaryWriter(tmp_path) as writer:
        writer.add_histogram("h", given)
    [(_, proto)] = readers.histograms(tmp_path)["h"]
    assert (proto.num, proto.min, proto.max) == (dense.size, dense.min(), dense.max())


@pytest.mark.parametrize("method", ["add_scalar", "add_histogram"])
@pytest.mark.parametrize(
    ("cause", "tensor"), [("meta", torch.empty(1, device="meta")), ("complex", torch.tensor([1j]))]
)
def test_tensors_without_real_values_raise(tmp_path, method, cause, tensor):
    with pytest.raises((TypeError, ValueError), match=f"'tag'.*{cause}"):
        getattr(SummaryWriter(tmp_path), method)("tag", tensor)
