"""What watching adds to a training loop, beside the usual hooks on torch's writer."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import fastev
from fastev.bench.agreement import check_agreement
from fastev.bench.measuring import Contender, Times, cpu_since, settle, spread, start_clock, using
from fastev.bench.models import Training, cnn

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
    """Forward hooks on the activations, a loop over the parameters, and the final weights."""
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
        for name, weight in model.named_parameters():
            writer.add_histogram(f"weights/{name}", weight, current)


@contextlib.contextmanager
def watching(
    kernel: str | None,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    run: str,
    every: int,
) -> Iterator[Callable[[int], None]]:
    with (
        using(kernel),
        fastev.SummaryWriter(run) as writer,
        fastev.watch(model, writer, optimizer=optimizer, every=every),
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
    """What each observer adds to the bare loop. A first round, untimed, is read back."""
    _check(field, every, device)
    times: dict[str, list[Times]] = {name: [] for name in field}
    for _ in range(rounds):
        for name, observer in field.items():
            times[name].append(time_training(observer, steps, every, device))
    return beside_bare(times, steps, every)


def beside_bare(times: dict[str, list[Times]], steps: int, every: int) -> dict[str, Any]:
    """Each loop's seconds until closed and on the CPU, and the shares that it adds to them."""
    loops: dict[str, dict[str, Any]] = {name: {} for name in times}
    for name, loop in loops.items():
        for key in ("until_closed", "cpu"):
            loop[key] = spread([getattr(each, key) for each in times[name]])
            loop[key]["added"] = loop[key]["median"] / loops["bare"][key]["median"] - 1
    return {"steps": steps, "every": every, "loops": loops}


def time_training(observer: Observer, steps: int, every: int, device: str) -> Times:
    training = Training(cnn, device)
    settle()
    with tempfile.TemporaryDirectory() as run:
        with observer(training.model, training.optimizer, run, every) as after_backward:
            start, cpu = start_clock(), time.process_time()
            for step in range(steps):
                training.step(functools.partial(after_backward, step))
            trained = time.perf_counter()
        return Times(trained - start, start_clock() - start, cpu_since(cpu))


def _check(field: dict[str, Observer], every: int, device: str) -> None:
    """Each observer follows the same loop as a recipe, since a device may not repeat itself."""
    for name, observer in field.items():
        training = Training(cnn, device)
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            checked = name.startswith("watch")
            reference = recipe if checked else bare
            with (
                observer(training.model, training.optimizer, ours, every) as one,
                reference(training.model, training.optimizer, theirs, every) as other,
            ):
                for step in range(every + 1):
                    training.step(functools.partial(one, step), functools.partial(other, step))
            if checked:
                check_agreement(Path(ours), Path(theirs), watched=True)
