"""`fastev.read` beside tbparse and TensorBoard's accumulator, each returning every point.

    python benchmarks/reading.py [--only scalars watch growth] [--readers NAME ...] [--repeats N]

Each reading is the first in a new process, after its imports, of files that the system has cached.
Scalars end in a DataFrame and histograms are all unpacked. Their counts and sums are checked.
"""

import argparse
import importlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fastev

TAGS = [
    f"{part}/{name}"
    for part in ("train", "val")
    for name in ("loss", "accuracy", "lr", "norm", "top_5")
]


def write_scalars(run, points):
    """Returns what a reader is to find: the number of scalars and of histograms, and their sums."""
    values = np.random.default_rng(0).random((points // len(TAGS), len(TAGS)), np.float32)
    with fastev.SummaryWriter(run) as writer:
        for step, row in enumerate(values):
            for tag, value in zip(TAGS, row.tolist(), strict=True):
                writer.add_scalar(tag, value, step)
    return [values.size, float(values.sum(dtype=np.float64)), 0, 0]


def write_watched(run, steps):
    """A four-layer transformer, with its weights, gradients and activations at every step."""
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 128, 0.0, torch.nn.GELU(), batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters())
    with (
        fastev.SummaryWriter(run) as writer,
        fastev.watch(model, writer, optimizer=optimizer, every=1),
    ):
        for step in range(steps):
            x = torch.randn(8, 16, 32)
            loss = (model(x) - x.flip(-1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            writer.add_scalar("train/loss", loss, step)


def with_fastev(run):
    runs = fastev.read(run)
    counts = [h.counts.sum() for one in runs["."].histograms.values() for h in one.values]
    return runs.to_frame(), counts


def with_tbparse(run):
    import tbparse

    reader = tbparse.SummaryReader(
        run, extra_columns={"wall_time"}, event_types={"scalars", "histograms"}
    )
    histograms = reader.histograms
    return reader.scalars, [counts.sum() for counts in histograms.get("counts", [])]


def with_accumulator(run):
    import pandas
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    # It also computes quantiles for the Distributions dashboard. This asks for the fewest.
    found = EventAccumulator(run, {"scalars": 0, "histograms": 0}, compression_bps=[10000]).Reload()
    tags = found.Tags()
    rows = [
        (".", tag, e.step, e.wall_time, e.value)
        for tag in tags["scalars"]
        for e in found.Scalars(tag)
    ]
    counts = [
        sum(e.histogram_value.bucket) for tag in tags["histograms"] for e in found.Histograms(tag)
    ]
    return pandas.DataFrame(rows, columns=["run", "tag", "step", "wall_time", "value"]), counts


READERS = {
    "fastev": (with_fastev, "fastev.reading.read"),
    "tbparse": (with_tbparse, "tbparse"),
    "accumulator": (with_accumulator, "tensorboard.backend.event_processing.event_accumulator"),
}


def memory(field):
    """In bytes, on Linux. Elsewhere it is NaN."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith(field)), math.nan)


def child(name, run):
    read, module = READERS[name]
    for each in ("pandas", "crc32c", module):
        importlib.import_module(each)
    before, began = memory("VmRSS"), time.perf_counter()
    frame, counts = read(run)
    seconds, grown = time.perf_counter() - began, memory("VmHWM") - before
    found = [len(frame), float(frame["value"].sum()), len(counts), float(sum(counts))]
    print(json.dumps([seconds, grown, found]))


def measure(name, run, repeats):
    """The median seconds and bytes, the spread of the seconds, and what was found."""
    command = [sys.executable, __file__, "--child", name, run]
    rows = [json.loads(subprocess.check_output(command)) for _ in range(repeats)]
    seconds, grown, found = zip(*rows, strict=True)
    return (
        statistics.median(seconds),
        statistics.median(grown),
        (min(seconds), max(seconds)),
        found[0],
    )


def compare(title, write, size, readers, repeats):
    with tempfile.TemporaryDirectory() as run:
        expected = write(run, size)
        megabytes = sum(file.stat().st_size for file in Path(run).iterdir()) / 1e6
        results = {name: measure(name, run, repeats if name == "fastev" else 1) for name in readers}
    ours, *_, expected_by_us = results["fastev"]
    scalars, _, histograms, _ = expected = expected or expected_by_us
    print(f"{title}: {scalars:,} scalars and {histograms:,} histograms in {megabytes:.0f} MB")
    for name, (seconds, grown, (least, most), found) in results.items():
        if not np.allclose(found, expected, rtol=1e-9, atol=0):
            raise SystemExit(f"{name} found {found}, not {expected}")
        note = f"({least:.3f} to {most:.3f})" if name == "fastev" else f"{seconds / ours:.0f}x"
        print(f"  {name:12} {grown / 1e6:6.0f} MB {seconds:8.3f} s  {note}", flush=True)


def main():
    parts = ["scalars", "watch", "growth"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--readers", nargs="+", choices=list(READERS)[1:], default=list(READERS)[1:]
    )
    parser.add_argument("--repeats", type=int, default=5, help="of fastev; a peer is run once")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return child(*options.child)
    everyone = ["fastev", *options.readers]
    for part, title, write, size, readers in [
        ("scalars", "Scalars", write_scalars, 10**6, everyone),
        ("watch", "A run of watch", write_watched, 300, everyone),
        ("growth", "Scalars", write_scalars, 10**6, ["fastev"]),
        ("growth", "Ten times the scalars", write_scalars, 10**7, ["fastev"]),
        ("growth", "A run of watch", write_watched, 300, ["fastev"]),
        ("growth", "Ten times the run of watch", write_watched, 3000, ["fastev"]),
    ]:
        if part in options.only:
            compare(title, write, size, readers, options.repeats)
    return None


if __name__ == "__main__":
    main()
