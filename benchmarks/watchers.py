"""`fastev.watch` beside the hook recipe and torchlens's `watch`, all logging every step.

python benchmarks/watchers.py
"""

import contextlib

import torch
from rich.console import Console
from torchlens import trackers

from fastev.bench.measuring import contenders
from fastev.bench.tables import print_training
from fastev.bench.training import compare_training, observers


@contextlib.contextmanager
def torchlens(model, optimizer, run, every):
    """Given the same tensors, it writes no histograms of weights, and coarser ones of the rest."""
    current = 0
    relus = [name for name, module in model.named_modules() if isinstance(module, torch.nn.ReLU)]

    def after_backward(step):
        nonlocal current
        current = step

    with trackers.watch(
        model,
        to=trackers.TensorBoardSink(run),
        signals=("parameters", "gradients", "activations"),
        select=[*relus, *dict(model.named_parameters())],
        optimizer=optimizer,
        step=lambda: current,
        every=every,
        hist_every=every,
        example_input=torch.zeros(2, 32, 32, 32),
    ):
        yield after_backward


if __name__ == "__main__":
    field = {**observers(contenders(jit=True)), "torchlens": torchlens}
    print_training(Console(), compare_training(field, steps=5, every=1, rounds=5, device="cpu"))
