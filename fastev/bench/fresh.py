"""What a program gets with default settings: each run is a new process, with nothing warmed up.

There the compiled kernel has yet to be loaded from the cache, which counts against fastev.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import fastev
from fastev.bench import measuring, training
from fastev.bench.agreement import check_agreement
from fastev.bench.measuring import Contender, Times
from fastev.bench.workloads import Workload

T = TypeVar("T")


def compare(make: Callable[[], Workload], jit: bool, rounds: int) -> dict[str, Any]:
    """As `measuring.compare`. With `jit`, "fastev" is held to numpy, as without that extra."""
    field = [Contender("torch", TorchWriter)]
    field += [Contender("fastev", fastev.SummaryWriter, "numpy" if jit else None)]
    field += [Contender("fastev jit", fastev.SummaryWriter)] * jit
    times: dict[str, list[Times]] = {contender.name: [] for contender in field}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            for contender in field:
                run = Path(scratch, contender.name)
                work, taken = _in_a_new_process(_log, make, contender, run)
                times[contender.name].append(taken)
                if contender is not field[0]:
                    check_agreement(run, Path(scratch, "torch"))
            sizes = {
                name: {"bytes": measuring.bytes_written(Path(scratch, name))} for name in times
            }
    return measuring.beside_torch(work, times, sizes)


def compare_training(steps: int, every: int, rounds: int, device: str) -> dict[str, Any]:
    """As `training.compare_training`."""
    field = {"bare": training.bare, "watch": functools.partial(training.watching, None)}
    times: dict[str, list[Times]] = {name: [] for name in field}
    for _ in range(rounds):
        for name, observer in field.items():
            taken = _in_a_new_process(training.time_training, observer, steps, every, device)
            times[name].append(taken)
    return training.beside_bare(times, steps, every)


def _log(make: Callable[[], Workload], contender: Contender, run: Path) -> tuple[str, Times]:
    torch.manual_seed(0)
    workload = make()
    return workload.name, measuring.time_workload(workload, contender, run)


def _in_a_new_process(work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _forget_settings) as pool:
        return pool.submit(work, *arguments).result()


def _forget_settings() -> None:
    for name in [name for name in os.environ if name.startswith("FASTEV_")]:
        del os.environ[name]
