"""What the benchmark logs. Every writer gets the same calls with the same data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastev.runtime.diagnostics import require

Log = Callable[[Any], None]


@dataclasses.dataclass
class Workload:
    name: str
    log: Log
    kernels: bool = False  # Whether the histogram kernel matters.
    warm: bool = False  # Time the second burst on a writer, not the first.
    memory: bool = False  # Also measure the peak memory.
    reference: Log | None = None  # What to give torch's writer where `log` would be corrupted.


def histograms(tensors: dict[str, torch.Tensor], steps: int) -> Log:
    def log(writer: Any) -> None:
        for step in range(steps):
            for tag, tensor in tensors.items():
                writer.add_histogram(tag, tensor, step)

    return log


def workloads(quick: bool, device: str) -> Iterator[Workload]:
    """Made one at a time, so that only one's data is in memory."""
    torch.manual_seed(0)
    losses = torch.rand(1000 if quick else 20_000, device=device)
    yield _scalars("scalars as floats", losses.tolist())
    yield _scalars("scalars as tensors", list(losses))
    yield from _histograms(quick, device)
    yield from _others(quick)


def fresh_workloads(quick: bool, device: str) -> list[tuple[Callable[[], Workload], bool]]:
    """What makes each in a new process, and whether the histogram kernel matters to it."""
    if quick:
        return [(functools.partial(_small_histograms, 10, device), True)]
    return [
        (_floats, False),
        (functools.partial(_small_histograms, 500, device), True),
        (functools.partial(transformer, 6, 1, device), True),
        (functools.partial(transformer, 6, 10, device), True),
    ]


def transformer(layers: int, steps: int, device: str, memory: bool = False) -> Workload:
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(512, 8) for _ in range(layers)))
    weights: dict[str, torch.Tensor] = dict(model.to(device).named_parameters())
    millions = sum(weight.numel() for weight in weights.values()) / 1e6
    name = f"transformer, {len(weights)} tensors, {millions:.0f} M"
    name += f", {steps} steps" if steps > 1 else ""
    return Workload(name, histograms(weights, steps), kernels=True, memory=memory)


def _floats() -> Workload:
    return _scalars("scalars as floats", torch.rand(20_000).tolist())


def _small_histograms(steps: int, device: str) -> Workload:
    log = histograms({"values": torch.randn(512, device=device)}, steps)
    return Workload(f"{steps} of 512 float32", log, kernels=True)


def _scalars(name: str, losses: list[Any]) -> Workload:
    def log(writer: Any) -> None:
        for step, loss in enumerate(losses):
            writer.add_scalar("loss", loss, step)

    return Workload(f"{len(losses):,} {name}", log)


def _histograms(quick: bool, device: str) -> Iterator[Workload]:
    def of(name: str, tensor: torch.Tensor, steps: int, **options: Any) -> Workload:
        log = histograms({"values": tensor}, steps)
        return Workload(f"{steps} of {name}", log, kernels=True, **options)

    mega, many = 1 << 20, 2 if quick else 16
    large = torch.randn(many * mega, device=device)
    yield _small_histograms(10 if quick else 500, device)
    yield of("10,000 float32", large[:10_000], 10 if quick else 300)
    yield of("1 M float32", large[:mega], 1 if quick else 16)
    yield of(f"{many} M float32", large, 1 if quick else 2, memory=True)
    if not quick:
        yield of(f"{many} M float32, half zeros", large.relu(), 2)
    narrow = large.bfloat16()
    steps = 1 if quick else 2
    yield of(
        f"{many} M bfloat16", narrow, steps, reference=histograms({"values": narrow.float()}, steps)
    )

    yield transformer(1 if quick else 6, 1, device, memory=not quick)

    burst = {f"values/{i}": part for i, part in enumerate(large[: many * mega // 2].split(mega))}
    yield Workload(f"burst of {len(burst)} x 1 M, warm", histograms(burst, 1), True, warm=True)


def _others(quick: bool) -> Iterator[Workload]:
    datasets = require("sklearn.datasets", "bench", "the benchmark")
    photo = torch.tensor(datasets.load_sample_image("china.jpg")[100:356, 100:356])
    image = photo.permute(2, 0, 1).contiguous() / 255
    frames, rows, steps = (1, 100, 10) if quick else (20, 10_000, 1000)

    def images(writer: Any) -> None:
        for step in range(frames):
            writer.add_image("photograph", image, step)

    yield Workload("3x256x256 photograph", images)

    points = torch.randn(rows, 128)
    yield Workload(f"embedding, {rows:,} x 128", lambda writer: writer.add_embedding(points))

    groups = [{f"key{i}": x for i, x in enumerate(row)} for row in torch.rand(steps, 20).tolist()]

    def grouped(writer: Any) -> None:
        for step, group in enumerate(groups):
            writer.add_scalars("group", group, step)

    yield Workload(f"add_scalars, 20 keys, {steps:,} steps", grouped)
