"""What `benchmarks.gpu` measures. Each part yields names with their figures, in seconds."""

import functools
import statistics
import tempfile
import time
from importlib.metadata import version
from typing import NamedTuple

import torch
import torch._dynamo  # Optimizers import it, which would take seconds in each part.

import fastev
from fastev.bench import measuring, models, training
from fastev.bench.measuring import Contender, start_clock, using
from fastev.bench.steps import step_costs
from fastev.bench.workloads import Workload, histograms
from fastev.histogram.edges import DEFAULT
from fastev.kernels import checks, device
from fastev.kernels.protocol import DeviceValues, Plan


class Sizes(NamedTuple):
    device: str
    values: int  # In the largest tensor.
    calls: int  # Of the smallest kind, to a writer.
    rounds: int
    steps: int
    compiler: str
    loops: dict  # The models that default `watch` is timed on.
    logged: object  # The model whose logged step is timed.


FULL = Sizes(
    device="cuda",
    values=1 << 28,
    calls=2000,
    rounds=5,
    steps=130,
    compiler="inductor",
    loops={
        "bound by the GPU": functools.partial(models.gpt2, 50257, 768, 12, 12, (8, 1024)),
        "bound by launches": models.narrow_gpt2,
    },
    logged=functools.partial(models.gpt2, 50257, 1024, 24, 16, (1, 128)),  # GPT-2-medium.
)
_TINY = functools.partial(models.gpt2, 16, 4, 0, 1, (1, 4))
SHRUNK = Sizes("cpu", 1 << 12, 10, 1, 17, "eager", {"tiny": _TINY}, _TINY)


class Figures:
    def __init__(self, sizes):
        self.sizes = sizes
        self.on_gpu = sizes.device == "cuda"

    def hardware(self):
        yield from measuring.hardware(self.sizes.device).items()
        yield "triton", version("triton")

    def watching(self, compiled):
        """What default `watch` adds to unlogged, sampled and logged steps."""

        def make(setup):
            loop = models.Training(setup, self.sizes.device, autocast=self.on_gpu)
            if compiled:
                loop.model.compile(backend=self.sizes.compiler)
            return loop

        for name, setup in self.sizes.loops.items():
            costs = step_costs(functools.partial(make, setup), self.sizes.steps)
            yield name, {**costs, "share of a usual step": costs["usual"] / costs["bare"]}

    def kernel(self, name):
        where = torch.empty(0, device=self.sizes.device).device
        if not checks.kernels_for(where, name)[0].__name__.endswith(f"{name}_kernel"):
            raise RuntimeError(f"the {name} kernel failed its check")
        torch.manual_seed(0)
        with using(name):
            yield from self.bandwidth()
            yield from self.logged_step()
        yield from self.writers(name)

    def device_seconds(self, work):
        """From the first operation to the last, queued behind a pause so that the host is ahead."""
        seconds = []
        for _ in range(self.sizes.rounds + self.on_gpu):
            if self.on_gpu:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                torch.cuda._sleep(20_000_000)
                start.record()
                work()
                end.record()
                end.synchronize()
                seconds.append(start.elapsed_time(end) / 1e3)
            else:
                start = time.perf_counter()
                work()
                seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[self.on_gpu :])

    def bandwidth(self):
        """On the largest tensor, beside a copy, which reads and writes it."""

        def reduce(tensor, plan):
            [block] = device.count([DeviceValues(tensor)], plan)
            assert torch.is_tensor(block.rows), block.rows

        normal = torch.randn(self.sizes.values, device=self.sizes.device)
        copy = functools.partial(torch.empty_like(normal).copy_, normal)
        ceiling = 2 * normal.nbytes / self.device_seconds(copy)
        yield "bytes that a copy moves in a second", ceiling
        usual, zoom = Plan(DEFAULT), Plan(DEFAULT, zoom=True)
        cases = {
            "float32": (lambda: normal, usual),
            "float32, half zeros": (normal.relu, usual),
            "float32, constant": (lambda: torch.full_like(normal, 0.1), usual),
            "float32, 40 orders of magnitude": (lambda: normal * 10 ** (7 * normal.roll(1)), usual),
            "float32 weight": (lambda: normal, zoom),
            "float32 weight, narrow": (lambda: 1 + normal / 50, zoom),
            "bfloat16": (normal.bfloat16, usual),
            "float16": (normal.half, usual),
        }
        for name, (make, plan) in cases.items():
            tensor = make()
            seconds = self.device_seconds(functools.partial(reduce, tensor, plan))
            share = tensor.nbytes / seconds / ceiling
            yield name, {"seconds": seconds, "share of the copy's bandwidth": share}

    def logged_step(self):
        """All weights and gradients on an idle device, with no training to hide behind."""
        loop = models.Training(self.sizes.logged, self.sizes.device)
        loop.step()
        seconds = {"on the host": [], "until flushed": []}
        with (
            tempfile.TemporaryDirectory() as run,
            fastev.SummaryWriter(run) as writer,
            fastev.watch(loop.model, writer, optimizer=None, every=1, activations=False) as watcher,
        ):
            for _ in range(2 * self.sizes.rounds - 1):
                start = start_clock()
                watcher.step()
                seconds["on the host"].append(time.perf_counter() - start)
                writer.flush()
                seconds["until flushed"].append(time.perf_counter() - start)
            figures = {name: statistics.median(each) for name, each in seconds.items()}
            figures["on the device"] = self.device_seconds(watcher.step)
        with tempfile.TemporaryDirectory() as run, training.recipe(loop.model, None, run, 1) as log:
            start = start_clock()
            log(0)
            figures["with torch's writer"] = time.perf_counter() - start
        yield "a logged step", figures

    def writers(self, kernel):
        """Beside torch's writer, whose output must be the same."""
        calls, most = self.sizes.calls, self.sizes.values // 16
        large = torch.randn(max(most, 512 * calls // 10), device=self.sizes.device)
        losses = list(large[:calls])
        small = {f"values/{i}": x for i, x in enumerate(large[: 512 * calls // 10].split(512))}

        def scalars(writer):
            for step, loss in enumerate(losses):
                writer.add_scalar("loss", loss, step)

        def together(writer):
            if isinstance(writer, fastev.SummaryWriter):
                writer.add_histograms(small, 0)
            else:
                histograms(small, 1)(writer)

        field = [Contender("torch", measuring.TorchWriter)]
        field += [Contender("fastev", fastev.SummaryWriter, kernel)]
        for workload in [
            Workload(f"{calls:,} scalars", scalars),
            Workload(f"{len(small)} histograms of 512 values", histograms(small, 1)),
            Workload("the same in one call", together),
            Workload(f"one of {most // 16:,} values", histograms({"x": large[: most // 16]}, 1)),
            Workload(f"one of {most:,} values", histograms({"x": large[:most]}, 1)),
        ]:
            found = measuring.compare(workload, field, min(self.sizes.rounds, 3))["writers"]
            yield workload.name, {key: found["fastev"][key] for key in ("in_calls", "until_closed")}
