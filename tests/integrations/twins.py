"""A model for two ranks to shard, and its twin, which one process trains on both ranks' data."""

import functools
from types import SimpleNamespace

import torch
from torch import nn

from tests.watching.models import batch
from tests.watching.planted import Residual

STEPS, EVERY, CLIP, RATE = 3, 2, 0.5, 0.02


class Net(Residual):
    """Its sizes leave padding, two layers share a weight, and a fault may come at step 2."""

    def __init__(self, fault=None):
        super().__init__()
        del self.blocks[2:]
        self.head, self.odd, self.tied = nn.Linear(16, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight, self.last = self.odd.weight, nn.Linear(3, 1)
        self.kind = fault

    def forward(self, x):
        return self.last(self.tied(self.odd(super().forward(x))))


FAULTS = {"nan": lambda y: (y - 1e3).log(), "backward_nan": lambda y: (y * 0).sqrt()}


def rows(step, rank, part):
    return batch(4 * step + 2 * rank + part, rows=8)


def loss_of(model, net, step, rank, part):
    """That of one of a rank's two passes in a step."""
    fault = FAULTS.get(net.kind) if (step, rank) == (2, 1) else None
    block = getattr(net.blocks[1], "module", net.blocks[1])
    block.fault = (lambda y: y * 0) if net.kind == "detached" else fault
    x = rows(step, rank, part)
    outputs = model(x.to(next(net.parameters()).dtype))
    return (outputs.float() - 9 * x[:, :1] * x[:, 1:2]).square().mean()


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), RATE, momentum=0.5)


@functools.cache
def twin():
    """What torch gives, with no watcher: tensors by tag and step, norms, and rank 0's losses."""
    net, seen = Net(), SimpleNamespace(tensors={}, norms=[], losses=[])
    optimizer = optimizer_for(net)

    def note(kind, step, read):
        for name, one in net.named_parameters():
            seen.tensors[f"{kind}/{name}", step] = read(name, one).detach().clone()

    for step in range(STEPS):
        optimizer.zero_grad()
        losses = [loss_of(net, net, step, rank, part) for rank in (0, 1) for part in (0, 1)]
        (sum(losses) / 4).backward()
        seen.losses.append(sum(losses[:2]).item() / 2)
        seen.norms.append(nn.utils.clip_grad_norm_(net.parameters(), CLIP).item())
        note("weights", step, lambda _, one: one)
        note("grads", step, lambda _, one: one.grad)
        optimizer.step()
        note("updates", step, lambda name, one, at=step: one - seen.tensors[f"weights/{name}", at])
    note("weights", STEPS, lambda _, one: one)
    return seen
