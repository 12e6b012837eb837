"""The ordinary training loop, and the two ways to observe it."""

import contextlib
import tempfile

import torch
from torch import nn

import fastev


class Trial:
    """What a program is given: something that watches its model, and counts its steps."""

    step = 0

    def watch(self, model, optimizer):
        raise NotImplementedError

    def steps(self, count):
        for step in range(count):
            self.step = step
            yield step
        self.step = count


class Watched(Trial):
    """Under `fastev.watch` at its defaults."""

    def __init__(self, directory):
        self.directory = directory
        self.findings = []
        self.told_at = {}

    @contextlib.contextmanager
    def watch(self, model, optimizer):
        with (
            fastev.SummaryWriter(tempfile.mkdtemp(dir=self.directory)) as writer,
            fastev.watch(model, writer, optimizer=optimizer, on_finding=self._tell) as watcher,
        ):
            yield
        self.findings += watcher.findings

    def _tell(self, finding):
        self.told_at.setdefault(finding, self.step)


def fit(trial, model, optimizer, loss_at, steps=150, *, clip=None, schedule=None, scaler=None):
    """Minimise `loss_at(step)`, and return the losses."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    losses = []
    with trial.watch(model, optimizer):
        for step in trial.steps(steps):
            optimizer.zero_grad()
            loss = loss_at(step)
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            if schedule:
                schedule.step()
            losses.append(loss.item())
    return losses


def adam(model, lr=1e-3, **options):
    return torch.optim.Adam(model.parameters(), lr, **options)


def adamw(model, lr=2e-3, **options):
    return torch.optim.AdamW(model.parameters(), lr, **options)


def sgd(model, lr=0.05, **options):
    return torch.optim.SGD(model.parameters(), lr, **options)


def cross_entropy(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def supervised(model, batches, criterion=cross_entropy, *, autocast=None, dtype=None):
    """The loss at a step. `dtype` is that of a model that was cast as a whole."""

    def loss_at(step):
        inputs, targets = batches(step)
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            outputs = model(inputs.to(dtype or inputs.dtype))
        return criterion(outputs.float(), targets)

    return loss_at


def causal(model, batches):
    """The loss at a step of one of Hugging Face's language models."""

    def loss_at(step):
        tokens, _ = batches(step)
        return model(input_ids=tokens, labels=tokens).loss

    return loss_at


def with_event(loss_at, when, event):
    """Call `event` once, before the forward pass of step `when`."""

    def changed(step):
        if step == when:
            with torch.no_grad():
                event()
        return loss_at(step)

    return changed


def set_rate(optimizer, lr):
    for group in optimizer.param_groups:
        group["lr"] = lr
