"""The bare kernels beside other histogram routines, from 100 to 100 M values of GPT-2's weights.

python benchmarks/bare_kernels.py [--plot docs/images/kernels.png]
python benchmarks/bare_kernels.py --shapes     each dtype and distribution, over torch's writer
"""

import argparse
import os
import statistics
import time

import boost_histogram as bh
import fast_histogram
import matplotlib.pyplot as plt
import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from torch.utils.tensorboard.summary import histogram as torch_summary
from transformers import AutoModel

from fastev import Histogram
from fastev.bench.measuring import settle, using

SIZES = [10**power for power in range(2, 9)]
EDGES = Histogram.of([]).edges[1:-1]
BUCKETS = len(EDGES) - 1


def ours(kernel, threads=""):
    def count(values):
        os.environ["FASTEV_THREADS"] = threads
        with using(kernel):
            return Histogram.of(values)

    return count


def even_range(values):
    return float(values.min()), float(values.max())


# The peers give counts alone, with no statistics. Those marked "equal" also have an easier job:
# buckets of equal width, between a min and a max that are found as part of it.
ROUTINES = {
    "fastev numpy": ours("numpy"),
    "fastev numpy, 1 thread": ours("numpy", "1"),
    "fastev jit": ours("jit"),
    "fastev jit, 1 thread": ours("jit", "1"),
    "np.histogram": lambda values: np.histogram(values, EDGES),
    "boost-histogram": lambda values: bh.Histogram(bh.axis.Variable(EDGES)).fill(values),
    "np.histogram, equal": lambda values: np.histogram(values, BUCKETS),
    "torch.histc, equal": lambda values: torch.histc(torch.from_numpy(values), BUCKETS),
    "fast-histogram, equal": lambda x: fast_histogram.histogram1d(x, BUCKETS, even_range(x)),
    "boost-histogram, equal": lambda x: bh.Histogram(bh.axis.Regular(BUCKETS, *even_range(x))).fill(
        x
    ),
    "one read, 1 thread": np.max,
}


def seconds_each(routines, values):
    """The median time of a call to each routine. They take turns."""
    calls = max(1, min(50, 10**6 // len(values)))
    times = {name: [] for name in routines}
    for _ in range(3 if len(values) > 10**7 else 7):
        for name, routine in routines.items():
            settle()
            start = time.perf_counter()
            for _ in range(calls):
                routine(values)
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def by_size(plot):
    model = AutoModel.from_pretrained("openai-community/gpt2")
    weights = torch.cat([weight.detach().ravel() for weight in model.parameters()]).numpy()
    columns = {size: seconds_each(ROUTINES, weights[:size]) for size in SIZES}
    table = Table("ns per value", *(f"{size:,}" for size in SIZES))
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for name in ROUTINES:
        nanoseconds = [1e9 * columns[size][name] / size for size in SIZES]
        table.add_row(name, *(f"{figure:.1f}" for figure in nanoseconds))
        if not (name.startswith("fastev") and "thread" in name):
            style = "--" if "equal" in name else ":" if "read" in name else "-"
            axes.loglog(SIZES, nanoseconds, style, label=name, lw=3 if "fastev" in name else 1.3)
    Console().print(table)
    if plot:
        axes.set(xlabel="float32 values", ylabel="ns per value (lower is faster)")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", ncols=2)
        figure.savefig(plot, dpi=100)


def by_shape():
    """torch's side is only its function from values to a message, without its costly framing."""
    torch.manual_seed(0)
    normal, sizes = torch.randn(1 << 22), [100, 10_000, 100_000, 1 << 22]
    shapes = {
        "normal": normal,
        "half zeros": normal.relu(),
        "95% zeros": (normal - 1.645).relu(),
        "constant": torch.ones_like(normal),
        "heavy tails": torch.empty_like(normal).cauchy_().clamp(-6e4, 6e4),
    }
    edges = EDGES.tolist()
    routines = {
        "torch": lambda x: torch_summary("", x, edges),
        "numpy": ours("numpy"),
        "jit": ours("jit"),
    }
    table = Table("speed-up: numpy, jit", *(f"{size:,}" for size in sizes))
    for dtype in (
        torch.float64,
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.int64,
        torch.int8,
    ):
        for name, values in shapes.items():
            times = [seconds_each(routines, values[:size].to(dtype)) for size in sizes]
            cells = [f"{t['torch'] / t['numpy']:.1f}, {t['torch'] / t['jit']:.1f}" for t in times]
            table.add_row(f"{dtype} {name}", *cells)
    Console().print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--shapes", action="store_true")
    options = parser.parse_args()
    ours("jit")([0.0])  # Loads it.
    by_shape() if options.shapes else by_size(options.plot)
