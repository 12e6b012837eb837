"""The size and opening time of the page of a large run: `python -m benchmarks.page [DIR]`.

The run has 1,000 tensors at each of 1,000 steps. It goes to DIR, by default `build/large`, and is
kept for the next time. Needs `make chromium`.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

import fastev
from fastev.__main__ import main as command
from tests import chromium


class Block(nn.Sequential):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


def train(logdir):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(nn.Linear(16, 16), nn.Tanh()) for _ in range(200)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with (
        fastev.SummaryWriter(logdir) as writer,
        fastev.watch(model, writer, optimizer=optimizer, every=1, activations=nn.Tanh),
    ):
        for step in range(1000):
            x = torch.randn(16, 16)
            loss = (model(x) - x.roll(1, 1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            writer.add_scalar("loss", loss.item(), step)


def seconds_to_open(browser, path):
    """Until every chart is drawn, in a window that is tall enough to hold them all."""
    with browser.new_page(viewport={"width": 1440, "height": 4000}) as page:
        start = time.perf_counter()
        page.goto(path.as_uri())
        chromium.wait_until_drawn(page)
        return time.perf_counter() - start


def main(out):
    if not (out / "run").exists():
        train(out / "run")
    start = time.perf_counter()
    command(["report", str(out / "run"), "--html", str(path := out / "page.html")])
    print(f"written in {time.perf_counter() - start:.0f} s, {path.stat().st_size / 1e6:.1f} MB")
    with chromium.launch() as browser:
        times = [seconds_to_open(browser, path) for _ in range(5)]
    print(f"opens in {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/large").resolve())
