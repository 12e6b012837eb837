"""What watching adds to a training loop, beside the usual hooks on torch's writer."""

from __future__ import annotations

import contextlib
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import fastev
from fastev.cli.measuring import Contender, settle, spread, start_clock, using

Observer = Callable[
    [nn.Module, torch.optim.Optimizer, str, int],
    contextlib.AbstractContextManager[Callable[[int], None]],
]
"""Given a model, its optimizer, a directory and `every`: what to call after each backward pass."""


@contextlib.contextmanager
def bare(*_: object) -> Iterator[Callable[[int], None]]:
    yield lambda step: None


@contextlib.contextmanager
def recipe(model: nn.Module, _: object, run: str, every: int) -> Iterator[Callable[[int], None]]:
    """Forward hooks on the activations, and a loop over the parameters."""
    current = 0

    def hook(name: str, module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        if current % every == 0:
            writer.add_histogram(f"activations/{name}", output.detach().cpu(), current)

    def after_backward(step: int) -> None:
        nonlocal current
        if step % every == 0:
            for name, weight in model.named_parameters():
                writer.add_histogram(f"weights/{name}", weight, step)
                writer.add_histogram(f"grads/{name}", weight.grad, step)
        current = step + 1

    for name, module in model.named_modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_hook(functools.partial(hook, name))
    with TorchWriter(run) as writer:
        yield after_backward


@contextlib.contextmanager
def watching(
    kernel: str | None,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    run: str,
    every: int,
    first_step: int = 0,
) -> Iterator[Callable[[int], None]]:
    with (
        using(kernel),
        fastev.SummaryWriter(run) as writer,
        fastev.watch(model, writer, optimizer=optimizer, every=every, step=first_step),
    ):
        yield lambda step: None


def observers(field: list[Contender]) -> dict[str, Observer]:
    found: dict[str, Observer] = {"bare": bare, "hook recipe": recipe}
    for name, _, kernel in field:
        if kernel:
            found[name.replace("fastev", "watch")] = functools.partial(watching, kernel)
    return found


def compare_training(
    field: dict[str, Observer], steps: int, every: int, rounds: int, device: str
) -> dict[str, Any]:
    """Seconds for the whole loop until closed, and what each observer adds to the bare one."""
    seconds: dict[str, list[float]] = {name: [] for name in field}
    for observer in field.values():  # To warm up.
        _train(observer, 1, every, device)
    for _ in range(rounds):
        for name, observer in field.items():
            settle()
            seconds[name].append(_train(observer, steps, every, device))
    loops = {name: spread(each) for name, each in seconds.items()}
    for loop in loops.values():
        loop["added"] = loop["median"] / loops["bare"]["median"] - 1
    return {"steps": steps, "every": every, "loops": loops}


def unlogged_step_seconds(steps: int, rounds: int) -> float:
    """What `watch` adds to a step that it does not log.

    That is lost in the noise of a real step, so the same layers are timed with next to no data.
    """
    idle = functools.partial(watching, None, first_step=1)
    pairs = [
        [_train(observer, steps, steps + 1, "cpu", (2, 1, 1, 1)) for observer in (bare, idle)]
        for _ in range(rounds)
    ]
    return statistics.median(watched - alone for alone, watched in pairs) / steps


def _train(
    observer: Observer,
    steps: int,
    every: int,
    device: str,
    shape: tuple[int, ...] = (16, 32, 32, 32),
) -> float:
    torch.manual_seed(0)
    width = shape[1]
    blocks = [
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        for _ in range(8)
    ]
    model = nn.Sequential(*blocks).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(shape, device=device)
    with tempfile.TemporaryDirectory() as run:
        with observer(model, optimizer, run, every) as after_backward:
            start = start_clock()
            for step in range(steps):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                after_backward(step)
                optimizer.step()
        return start_clock() - start
