"""A small CNN on scikit-learn's digits, with its scalars, weights, gradients and activations."""

from collections import OrderedDict

import torch
from sklearn.datasets import load_digits
from torch import nn

import fastev

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)
training, held_out = torch.randperm(len(images)).split(1500)

model = nn.Sequential(
    OrderedDict(
        conv1=nn.Conv2d(1, 16, 3, padding=1),
        norm1=nn.BatchNorm2d(16),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(16, 16, 3, stride=2, padding=1),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        hidden=nn.Linear(16 * 4 * 4, 32),
        tanh=nn.Tanh(),
        head=nn.Linear(32, 10),
    )
)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

step = 0
with (
    fastev.SummaryWriter(fastev.unique_dir("runs/digits")) as writer,
    fastev.watch(model, writer, optimizer=optimizer, every=10, updates=True),
):
    for epoch in range(8):
        model.train()
        for batch in training[torch.randperm(len(training))].split(50):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            writer.add_scalar("train/loss", loss, step)
            step += 1

        model.eval()
        with torch.no_grad():
            logits = model(images[held_out])
        loss = nn.functional.cross_entropy(logits, labels[held_out])
        accuracy = (logits.argmax(1) == labels[held_out]).float().mean()
        writer.add_metrics({"held_out/loss": loss, "held_out/accuracy": accuracy}, step)
        print(f"epoch {epoch}: {accuracy:.1%} of held-out digits right")

print(f"tensorboard --logdir {writer.log_dir}")
