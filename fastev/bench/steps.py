"""What `watch`, with its default settings, adds to each kind of training step."""

from __future__ import annotations

import contextlib
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

import fastev
from fastev.bench.measuring import settle, start_clock, using
from fastev.bench.models import Training

STUBBED = "stubbed"
"""In place of a kernel: the device's path on the CPU, less the arithmetic of its norms."""

_LOGGED_EVERY = 100
_SAMPLED = range(16, 256, 16)
"""Some of the steps that the checks sample. From step 4 on, all of those are multiples of 4."""


class _Pair(NamedTuple):
    """The seconds of one step without `watch`, and how many more it took with it."""

    bare: float
    added: float


def step_costs(
    make: Callable[[], Training], steps: int, kernel: str | None = None
) -> dict[str, float]:
    """Seconds of a bare step, and the seconds that `watch` adds to each kind of step.

    Two copies of the model step in turn, and each is the watched one for one run of `steps` steps.
    "usual", "sampled" and "logged" are medians, and "low" and "high" bound the first with 95%
    confidence. "all" is the share that it adds to both runs as a whole, closing included.
    """
    copies = [make(), make()]
    list(_run(copies[0], copies[1], 2, kernel))  # Imports and caches.
    runs = [list(_run(watched, alone, steps, kernel)) for watched, alone in (copies, copies[::-1])]
    usual = sorted(run[step].added for run in runs for step in range(5, steps) if step % 4)
    typical = statistics.median(usual)
    # The end of the step before may prepare for a sampled one.
    sampled = [
        run[step].added + run[step - 1].added - typical
        for run in runs
        for step in _SAMPLED
        if step < steps
    ]
    logged = [pair.added for run in runs for pair in run[:steps:_LOGGED_EVERY]]
    bare, added = zip(*runs[0], *runs[1], strict=True)
    rank = max(int(len(usual) / 2 - 0.98 * math.sqrt(len(usual))) - 1, 0)
    return {
        "bare": statistics.median(filter(None, bare)),
        "usual": typical,
        "low": usual[rank],
        "high": usual[-1 - rank],
        "sampled": statistics.median(sampled),
        "logged": statistics.median(logged),
        "all": sum(added) / sum(bare),
    }


def _run(watched: Training, alone: Training, steps: int, kernel: str | None) -> Iterator[_Pair]:
    """A pair for each step, and one for closing."""
    with _stubbed() if kernel == STUBBED else using(kernel), tempfile.TemporaryDirectory() as run:
        with (
            fastev.SummaryWriter(run) as writer,
            fastev.watch(watched.model, writer, optimizer=watched.optimizer),
        ):
            settle()
            for step in range(steps):
                seconds = {}
                for training in (watched, alone) if step % 2 else (alone, watched):
                    start = start_clock()
                    training.step()
                    if training is watched and step % _LOGGED_EVERY == 0:
                        writer.flush()  # Or its background work would slow the other copy.
                    seconds[training] = start_clock() - start
                yield _Pair(seconds[alone], seconds[watched] - seconds[alone])
            start = start_clock()
        yield _Pair(0.0, start_clock() - start)


@contextlib.contextmanager
def _stubbed() -> Iterator[None]:
    """A GPU would take the norms while the host goes on. The host still makes a tensor for each."""

    def norms_of(tensors: list[Any], order: float, dtype: torch.dtype) -> list[torch.Tensor]:
        return list(torch.ones(len(tensors), dtype=dtype).unbind())

    with using("torch"), mock.patch("fastev.watching.meter.norms_of", norms_of):
        yield
