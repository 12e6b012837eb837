"""The feature maps of one named layer, for a photograph."""

from collections import OrderedDict

import torch
from sklearn.datasets import load_sample_image
from torch import nn

import fastev

torch.manual_seed(0)
photograph = torch.tensor(load_sample_image("flower.jpg")[::4, ::4]).permute(2, 0, 1) / 255
model = nn.Sequential(
    OrderedDict(
        conv1=nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        conv2=nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
    )
)

with fastev.capture(model, "conv2.0") as seen:
    model(photograph[None])

with fastev.SummaryWriter(fastev.unique_dir("runs/feature_maps")) as writer:
    writer.add_image("input", photograph)
    writer.add_feature_maps("conv2.0", seen["conv2.0"].output, 0)

print(f"tensorboard --logdir {writer.log_dir}")
