"""Every ReLU and Tanh deep inside a UNet++, which learns to find discs in noise."""

import torch
from torch import nn

import fastev


class Block(nn.Module):
    """Its one ReLU is called twice, so it is logged as `relu` and `relu#1`."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs))
            for width in (inputs, outputs)
        )
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.second(self.relu(self.first(x))))


class UNetPlusPlus(nn.Module):
    """`nodes[level][column]` sees all that is left of it, and the level below, enlarged."""

    def __init__(self, widths=(4, 8, 16)):
        super().__init__()
        self.nodes = nn.ModuleList()
        for level, width in enumerate(widths):
            row = nn.ModuleList([Block(widths[level - 1] if level else 1, width)])
            for column in range(1, len(widths) - level):
                row.append(Block(column * width + widths[level + 1], width))
            self.nodes.append(row)
        self.head = nn.Sequential(nn.Conv2d(widths[0], 1, 1), nn.Tanh())

    def forward(self, x):
        below = []
        firsts = []
        for level, row in enumerate(self.nodes):
            x = row[0](nn.functional.max_pool2d(x, 2) if level else x)
            firsts.append(x)
        for row, first in zip(reversed(self.nodes), reversed(firsts), strict=True):
            outputs = [first]
            for block, coarse in zip(row[1:], below, strict=True):
                enlarged = nn.functional.interpolate(coarse, scale_factor=2)
                outputs.append(block(torch.cat([*outputs, enlarged], 1)))
            below = outputs
        return self.head(below[-1])


def discs(count, side=16):
    """Noisy images, and masks that are 1 on the disc and -1 around it."""
    rows, columns = torch.rand(2, count, 1, 1, 1) * side
    axis = torch.arange(side)
    masks = torch.where((axis[:, None] - rows) ** 2 + (axis - columns) ** 2 < 25, 1.0, -1.0)
    return masks + torch.randn_like(masks), masks


torch.manual_seed(0)
model = UNetPlusPlus()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

with (
    fastev.SummaryWriter(fastev.unique_dir("runs/unet_plus_plus")) as writer,
    fastev.watch(model, writer, optimizer=optimizer, every=10),
):
    for step in range(51):
        images, masks = discs(8)
        loss = nn.functional.mse_loss(model(images), masks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        writer.add_scalar("loss", loss, step)

print(f"tensorboard --logdir {writer.log_dir}")
