"""Does anything grow or slow down over a long run? Needs Linux, for /proc.

python benchmarks/soak.py [--scale 0.1]
"""

import argparse
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from fastev import SummaryWriter

PARTS = 10
WEIGHTS = np.random.default_rng(0).standard_normal(20_000).astype(np.float32)


def scalar(writer, step):
    writer.add_scalar("loss", 0.5, step)


def histogram(writer, step):
    writer.add_histogram("weights", WEIGHTS, step)


def new_tag(writer, step):
    writer.add_scalar(f"layers/{step}/loss", 0.5, step)


def new_writer(writer, step):
    with SummaryWriter(os.path.join(writer.log_dir, str(step))) as other:
        other.add_scalar("loss", 0.5, step)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def soak(name, count, log):
    """Print the figures of each tenth of the run. The rate counts the time until it is written."""
    size, rows = count // PARTS, []
    with tempfile.TemporaryDirectory() as run, SummaryWriter(run) as writer:
        for part in range(PARTS):
            start = time.perf_counter()
            for step in range(part * size, (part + 1) * size):
                log(writer, step)
            writer.flush()
            rate = size / (time.perf_counter() - start)
            descriptors = len(os.listdir("/proc/self/fd"))
            rows.append((rate, resident_megabytes(), threading.active_count(), descriptors))
    print(f"{count:,} {name}")
    labels = ("per second", "resident MB", "threads", "descriptors")
    for label, figures in zip(labels, zip(*rows, strict=True), strict=True):
        print(f"  {label:12}", *(f"{figure:8,.0f}" for figure in figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every count")
    scale = parser.parse_args().scale
    soak("scalars", int(10_000_000 * scale), scalar)
    soak("histograms", int(100_000 * scale), histogram)
    soak("distinct tags", int(100_000 * scale), new_tag)
    soak("writers", int(10_000 * scale), new_writer)
