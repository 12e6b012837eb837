"""How much logging slows a Python-bound loop, like one that only launches GPU kernels.

Each step is a few ms of pure Python. The time that is added is split into what is spent inside
the logging calls, what the loop loses between them to background threads, and the final `close`.

python benchmarks/gil.py
"""

import statistics
import tempfile
import time

import torch
from rich.console import Console
from rich.table import Table

from fastev.bench.measuring import contenders, settle, using

STEPS, ROUNDS = 500, 3
TENSORS = [torch.randn(size) for size in [512] * 16 + [1 << 20] * 4]


def scalars(writer, step):
    for tag in "abcdefghij":
        writer.add_scalar(tag, 0.5, step)


def histograms(writer, step):
    if step % 100 == 0:
        for i, tensor in enumerate(TENSORS):
            writer.add_histogram(f"weights/{i}", tensor, step)


def loop(contender, log):
    """The time in the calls, lost between them, and in `close`, over the work's own CPU time."""
    working = between = calling = 0.0
    settle()
    with tempfile.TemporaryDirectory() as run, using(contender.kernel):
        writer = contender.writer(run)
        for step in range(STEPS):
            start, cpu = time.perf_counter(), time.thread_time()
            sum(i * i for i in range(20_000))
            working += time.thread_time() - cpu
            worked = time.perf_counter()
            log(writer, step)
            between, calling = between + worked - start, calling + time.perf_counter() - worked
        start = time.perf_counter()
        writer.close()
        return calling / working, between / working - 1, (time.perf_counter() - start) / working


def nothing(writer, step):
    pass


if __name__ == "__main__":
    field = [each for each in contenders(jit=True) if each.name != "tensorboardX"]
    table = Table("added to the loop", "writer", "in calls", "between calls", "in close")
    for name, log, writers in (
        ("no logging", nothing, field[:1]),
        ("10 scalars a step", scalars, field[:2]),
        ("20 histograms every 100 steps", histograms, field),
    ):
        for contender in writers:
            shares = [loop(contender, log) for _ in range(ROUNDS)]
            medians = map(statistics.median, zip(*shares, strict=True))
            table.add_row(name, contender.name, *(f"{share:.1%}" for share in medians))
    Console().print(table)
