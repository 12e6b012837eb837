"""The GPU tests, and then the GPU's figures: `python -m benchmarks.gpu --json gpu.json`.

Run it in a clone, with any Python that has torch for CUDA, transformers, tensorboard, crc32c, rich,
pillow, pytest, pytest-timeout, pytest-xdist and hypothesis. It downloads nothing.
"""

import argparse
import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version

import torch
import transformers
from rich.console import Console

import fastev
from fastev.bench import measuring, training
from fastev.bench.measuring import Contender, spread, start_clock, using
from fastev.bench.tables import print_writers
from fastev.bench.workloads import Workload, histograms
from fastev.histogram.edges import DEFAULT
from fastev.kernels import device
from fastev.kernels.protocol import SQUARES, DeviceValues, Plan

KERNELS = {"fused": "triton", "torch kernel": "torch"}
TESTS = ["tests/kernels", "tests/test_gpu.py"]


def device_seconds(work, rounds):
    """From the first operation to the last, queued behind a pause so that the host is ahead."""
    seconds = []
    for _ in range(rounds + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)
        start.record()
        work()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1e3)
    return statistics.median(seconds[1:])


def reduce(tensors, plan):
    assert all(torch.is_tensor(block.rows) for block in device.count(tensors, plan))


def bandwidth():
    """Each kernel on 256 M values, beside a copy, which reads and writes them."""
    normal = torch.randn(1 << 28, device="cuda")
    copy = functools.partial(torch.empty_like(normal).copy_, normal)
    ceiling = 2 * normal.nbytes / device_seconds(copy, 9)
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
        "float32, sum of squares alone": (lambda: normal, SQUARES),
    }
    figures = {"copy bytes per second": ceiling}
    print(f"256 M values. A copy moves {ceiling / 1e9:,.0f} GB/s.")
    for name, (make, plan) in cases.items():
        tensor, figures[name] = make(), {}
        for label, kernel in KERNELS.items():
            with using(kernel):
                seconds = device_seconds(functools.partial(reduce, [DeviceValues(tensor)], plan), 5)
            share = tensor.nbytes / seconds / ceiling
            figures[name][label] = {"seconds": seconds, "share of copy bandwidth": share}
            print(f"  {name:32} {label:13} {1e3 * seconds:7.3f} ms {share:6.1%}")
    return figures


def writers():
    """Beside torch's writer, whose output must be the same."""
    large = torch.randn(1 << 24, device="cuda")
    losses = list(large[:2000])
    small = {f"values/{i}": part for i, part in enumerate(large[: 512 * 200].split(512))}

    def scalars(writer):
        for step, loss in enumerate(losses):
            writer.add_scalar("loss", loss, step)

    def together(writer):
        if isinstance(writer, fastev.SummaryWriter):
            writer.add_histograms(small, 0)
        else:
            histograms(small, 1)(writer)

    workloads = [
        Workload("2,000 scalars", scalars),
        Workload("200 of 512 float32", histograms(small, 1)),
        Workload("the same in one call", together),
        Workload("8 of 1 M float32", histograms({"values": large[: 1 << 20]}, 8)),
        Workload("2 of 16 M float32", histograms({"values": large}, 2)),
    ]
    field = [Contender("torch", measuring.TorchWriter)]
    field += [Contender(name, fastev.SummaryWriter, kernel) for name, kernel in KERNELS.items()]
    figures = [measuring.compare(workload, field, 3) for workload in workloads]
    print_writers(Console(width=110), figures)
    return figures


def train(model, optimizer, tokens, steps, observer):
    """Seconds for each step, until the observer is closed and the device has finished."""
    with tempfile.TemporaryDirectory() as run:
        with observer(model, optimizer, run, 1) as after_backward:
            start = start_clock()
            for step in range(steps):
                optimizer.zero_grad()
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(tokens, labels=tokens).loss
                loss.backward()
                after_backward(step)
                optimizer.step()
        return (start_clock() - start) / steps


@contextlib.contextmanager
def watching(kernel, model, optimizer, run, every):
    with (
        using(kernel),
        fastev.SummaryWriter(run) as writer,
        fastev.watch(model, writer, optimizer=optimizer, every=every, activations=False),
    ):
        yield lambda step: None


def logging_alone(model, rounds):
    """One logged step on an idle device, with no training to hide behind."""
    seconds = {"in the call": [], "until flushed": []}
    with using("triton"), tempfile.TemporaryDirectory() as run, fastev.SummaryWriter(run) as writer:
        watcher = fastev.watch(model, writer, every=1, activations=False)
        for _ in range(rounds):
            start = start_clock()
            watcher.step()
            seconds["in the call"].append(time.perf_counter() - start)
            writer.flush()
            seconds["until flushed"].append(time.perf_counter() - start)
        figures = {name: statistics.median(each) for name, each in seconds.items()}
        figures["on the device"] = device_seconds(lambda: watcher.step(), 5)
    return figures


def gpt2_medium():
    """What logging all weights and gradients adds to each step."""
    config = transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16, use_cache=False)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    field = {"bare": training.bare, "fused": functools.partial(watching, "triton")}
    slow = {"torch kernel": functools.partial(watching, "torch")}
    figures = {}
    for shape in [(8, 1024), (1, 128)]:
        run = functools.partial(train, model, optimizer, torch.randint(50257, shape, device="cuda"))
        for observer in (field | slow).values():
            run(2, observer)
        rounds = [{name: run(12, observer) for name, observer in field.items()} for _ in range(5)]
        bare = spread([each["bare"] for each in rounds])
        added = {"fused": spread([each["fused"] - each["bare"] for each in rounds])}
        added["torch kernel"] = spread([run(6, slow["torch kernel"]) - bare["median"]])
        figures[f"batch of {shape[0]} x {shape[1]}"] = {"bare step": bare, "added": added}
        print(f"GPT-2-medium on {shape}: a bare step takes {1e3 * bare['median']:.1f} ms.")
        for name, times in added.items():
            print(f"  {name} adds", ", ".join(f"{1e3 * t:.1f} ms {k}" for k, t in times.items()))
    figures["logging alone"] = logging_alone(model, 15)
    print("Alone:", ", ".join(f"{1e3 * t:.1f} ms {k}" for k, t in figures["logging alone"].items()))
    figures["added by torch's writer"] = peer = run(1, training.recipe) - bare["median"]
    print(f"A loop over torch's writer adds {1e3 * peer:,.0f} ms.")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", metavar="FILE", default="gpu.json")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    report = {"hardware": {**measuring.hardware("cuda"), "triton": version("triton")}}
    status = 0
    if not options.no_tests:
        pytest = [sys.executable, "-m", "pytest", "-q", "-n", "4", "-m", "gpu"]
        report["tests' exit status"] = status = subprocess.run(pytest + TESTS).returncode
    torch.manual_seed(0)
    for part in (bandwidth, writers, gpt2_medium):
        report[part.__name__] = part()
        with open(options.json, "w", encoding="utf-8") as file:
            json.dump(report, file, indent=2)
    sys.exit(status)


if __name__ == "__main__":
    main()
