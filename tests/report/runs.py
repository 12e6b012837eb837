"""Runs that `watch` writes."""

import warnings

import torch
from torch import nn

import fastev


class Net(nn.Module):
    def __init__(self, depth=11):
        super().__init__()
        self.body = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(depth))

    def forward(self, x):
        for block in self.body:
            x = x + 0.3 * block(x)
        return x


def train(logdir, steps=60, breaks_at=None, **options):
    """Returns the findings, and the parameters before the first step."""
    torch.manual_seed(0)
    model = Net()
    start = {name: one.detach().numpy().copy() for name, one in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with warnings.catch_warnings():
        if breaks_at is not None:
            warnings.filterwarnings("ignore", "fastev")
        with (
            fastev.SummaryWriter(logdir) as writer,
            fastev.watch(model, writer, optimizer=optimizer, every=10, **options) as watcher,
        ):
            for step in range(steps):
                x = torch.randn(32, 8)
                if step == breaks_at:
                    model.body[4][0].weight.data[0, 0] = torch.nan
                loss = (model(x) - x.roll(1, 1)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                writer.add_scalar("train/loss", loss.item(), step)
    return getattr(watcher, "findings", []), start
