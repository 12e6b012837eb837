"""How much logging slows a Python-bound loop, like one that only launches GPU kernels.

Each step is about 2 ms of pure Python. The time that is added is split into what is spent inside
the logging calls, what the loop loses between them to background threads, and the final `close`.

python benchmarks/gil.py
"""

import statistics
import tempfile
import time

import torch
from rich.console import Console
from rich.table import Table

from fastev.cli.measuring import contenders, using

STEPS, ROUNDS = 1000, 5
TENSORS = [torch.randn(size) for size in [512] * 16 + [1 << 20] * 4]


def scalars(writer, step):
    for tag in "abcdefghij":
        writer.add_scalar(tag, 0.5, step)


def histograms(writer, step):
    if step % 100 == 0:
        for i, tensor in enumerate(TENSORS):
            writer.add_histogram(f"weights/{i}", tensor, step)


def loop(contender, log):
    """Seconds in Python work, in the calls, and in `close`."""
    working = calling = 0.0
    with tempfile.TemporaryDirectory() as run, using(contender.kernel):
        writer = contender.writer(run)
        for step in range(STEPS):
            start = time.perf_counter()
            sum(i * i for i in range(20_000))
            worked = time.perf_counter()
            log(writer, step)
            working, calling = working + worked - start, calling + time.perf_counter() - worked
        start = time.perf_counter()
        writer.close()
        return working, calling, time.perf_counter() - start


if __name__ == "__main__":
    field = [each for each in contenders(jit=True) if each.name != "tensorboardX"]
    table = Table("added to the loop", "writer", "in calls", "between calls", "in close")
    for log, name in ((scalars, "10 scalars a step"), (histograms, "20 histograms in 100 steps")):
        for contender in field:
            shares = []
            for _ in range(ROUNDS):
                bare = loop(contender, lambda *_: None)[0]
                working, calling, closing = loop(contender, log)
                shares.append((calling / bare, working / bare - 1, closing / bare))
            medians = map(statistics.median, zip(*shares, strict=True))
            table.add_row(name, contender.name, *(f"{share:.1%}" for share in medians))
    Console().print(table)
