"""A residual network in which faults can be planted, and a loop that trains it."""

import torch
from torch import nn

from tests.watching.models import batch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.fault = None

    def forward(self, x):
        y = self.down(nn.functional.relu(self.up(self.norm(x))))
        return x + (self.fault(y) if self.fault else y)


class Residual(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Linear(6, 16)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def adam(model, lr=1e-3, **options):
    return torch.optim.Adam(model.parameters(), lr, **options)


def loss_of(model, step, change=None):
    x = batch(step, rows=32)
    targets = x[:, :2] * x[:, 2:4]
    return (model(change(x) if change else x).float() - targets).square().mean()


def fit(model, optimizer, steps, loss_at=None, clip=None):
    for step in range(steps):
        optimizer.zero_grad()
        (loss_at(step) if loss_at else loss_of(model, step)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def faulty(model, block, when, fault):
    """The loss at a step, with `fault` applied to that block's branch at one of them."""

    def loss_at(step):
        model.blocks[block].fault = fault if step == when else None
        return loss_of(model, step)

    return loss_at


def stack(curve, depth=3, width=32, bias=True):
    torch.manual_seed(0)
    sizes = [6] + [width] * depth
    pairs = [(nn.Linear(n, width, bias), curve()) for n in sizes[:-1]]
    return nn.Sequential(*(one for pair in pairs for one in pair), nn.Linear(width, 2))


def brief(findings):
    return [(finding.kind, finding.step, finding.where[0]) for finding in findings]
