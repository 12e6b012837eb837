"""Timing writers in turn, until they are closed."""

from __future__ import annotations

import compileall
import contextlib
import gc
import importlib.util
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import fastev
from fastev.bench.agreement import check_agreement
from fastev.bench.workloads import Workload
from fastev.kernels.cpu import compiled_kernel
from fastev.runtime.settings import forced_kernel, thread_limit


class Contender(NamedTuple):
    name: str
    writer: Callable[[str], Any]
    kernel: str | None = None  # None for a peer.


class Times(NamedTuple):
    """In seconds, from the first call."""

    in_calls: float
    until_closed: float
    cpu: float  # Of all threads, until closed.


@contextlib.contextmanager
def using(kernel: str | None) -> Iterator[None]:
    before = os.environ.get("FASTEV_KERNEL", "")
    os.environ["FASTEV_KERNEL"] = kernel or before
    try:
        yield
    finally:
        os.environ["FASTEV_KERNEL"] = before


def contenders(jit: bool, device: str = "cpu") -> list[Contender]:
    """torch's writer first. The compiled kernel is loaded here, before any timing."""
    found = [Contender("torch", TorchWriter)]
    if importlib.util.find_spec("tensorboardX"):
        found.append(
            Contender("tensorboardX", importlib.import_module("tensorboardX").SummaryWriter)
        )
    kernel = forced_kernel() or (
        "numpy" if device == "cpu" else "triton" if device.startswith("cuda") else "torch"
    )
    found.append(Contender("fastev", fastev.SummaryWriter, kernel))
    if jit and device == "cpu" and not forced_kernel() and importlib.util.find_spec("llvmlite"):
        found.append(Contender("fastev jit", fastev.SummaryWriter, "jit"))
    with using(found[-1].kernel):
        compiled_kernel()
    return found


def spread(seconds: list[float]) -> dict[str, float]:
    return {"median": statistics.median(seconds), "min": min(seconds), "max": max(seconds)}


def settle() -> None:
    """Wait until no thread is busy. BLAS's spin for 0.1 s after a peer's last call to it."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def start_clock() -> float:
    """The time, once the device has nothing left to do."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def cpu_since(start: float) -> float:
    """Never zero, although Windows counts it in ticks of 16 ms."""
    return max(time.process_time() - start, time.get_clock_info("process_time").resolution)


def compare(workload: Workload, field: list[Contender], rounds: int) -> dict[str, Any]:
    """Each contender's figures. A first round, untimed, warms up and is read back."""
    if not workload.kernels:
        field = [contender for contender in field if contender.name != "fastev jit"]
    if workload.reference:  # tensorboardX refuses bfloat16.
        field = [contender for contender in field if contender.name != "tensorboardX"]
    sizes: dict[str, dict[str, int]] = {}
    times: dict[str, list[Times]] = {contender.name: [] for contender in field}
    with tempfile.TemporaryDirectory() as scratch:
        for contender in field:
            run = Path(scratch, contender.name)
            with _peak_memory(workload.memory) as peak:
                time_workload(workload, contender, run)
            sizes[contender.name] = {"bytes": bytes_written(run), **peak}
        expected = Path(scratch, "torch")
        if workload.reference:
            expected = Path(scratch, "reference")
            time_workload(Workload("", workload.reference), field[0], expected)
        for contender in field:
            if contender.kernel:
                check_agreement(Path(scratch, contender.name), expected)
        run = Path(scratch, "timed")
        for _ in range(rounds):
            for contender in field:
                times[contender.name].append(time_workload(workload, contender, run))
                shutil.rmtree(run)
    return beside_torch(workload.name, times, sizes)


def beside_torch(
    work: str, times: dict[str, list[Times]], sizes: dict[str, dict[str, int]]
) -> dict[str, Any]:
    """Each writer's `sizes`, with the spread of its `times` and its speed-up in each."""
    writers: dict[str, dict[str, Any]] = {name: dict(sizes[name]) for name in times}
    for name, result in writers.items():
        for key, seconds in zip(Times._fields, zip(*times[name], strict=True), strict=True):
            result[key] = spread(list(seconds))
            result[key]["speedup"] = writers["torch"][key]["median"] / result[key]["median"]
    return {"work": work, "writers": writers}


def bytes_written(run: Path) -> int:
    return sum(file.stat().st_size for file in run.rglob("*") if file.is_file())


def time_workload(workload: Workload, contender: Contender, run: Path) -> Times:
    settle()
    with using(contender.kernel):
        writer = contender.writer(str(run))
        if workload.warm:
            workload.log(writer)
            writer.flush()
        gc.collect(1)
        start, cpu = start_clock(), time.process_time()
        workload.log(writer)
        logged = time.perf_counter()
        writer.close()
        return Times(logged - start, time.perf_counter() - start, cpu_since(cpu))


@contextlib.contextmanager
def _peak_memory(wanted: bool) -> Iterator[dict[str, int]]:
    """The most that Python and numpy allocate in the block, on any thread."""
    peak: dict[str, int] = {}
    if wanted:
        tracemalloc.start()
    yield peak
    if wanted:
        peak["peak_memory"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


def import_times(rounds: int) -> dict[str, Any]:
    """Seconds to import, each in a fresh interpreter, from bytecode as after an install."""
    compileall.compile_dir(Path(fastev.__file__).parent, quiet=2)
    statements = {
        "numpy": "import numpy",
        "fastev": "from fastev import SummaryWriter",
        "first writer": f"import fastev; fastev.SummaryWriter({tempfile.gettempdir()!r})",
    }
    seconds: dict[str, list[float]] = {name: [] for name in statements}
    for _ in range(rounds):
        for name, statement in statements.items():
            code = f"from time import perf_counter as t; s = t(); {statement}; print(t() - s)"
            seconds[name].append(float(subprocess.check_output([sys.executable, "-c", code])))
    return {name: spread(each) for name, each in seconds.items()}


def hardware(device: str = "cpu") -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.processor(),
        "cores": os.cpu_count(),
        "kernel threads": thread_limit(),
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "fastev": fastev.__version__,
        **{package: version(package) for package in ("numpy", "torch", "tensorboard")},
    }
