"""An image classifier, with its curves, graph, inputs, histograms and mistakes."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastev

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)
batches = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=50, shuffle=True)
test_images, test_labels = images[1500:], labels[1500:]

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10)
)
optimizer = torch.optim.Adam(model.parameters(), 0.01)


def score(images, labels):
    logits = model(images)
    return nn.functional.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()


with fastev.SummaryWriter(fastev.unique_dir("runs/classifier")) as writer:
    writer.add_graph(model, images[:1])
    writer.add_images("inputs", images[:32], captions=labels[:32].tolist())

    with fastev.watch(model, writer, optimizer=optimizer, every=len(batches), activations=False):
        for epoch in range(5):
            for step, batch in enumerate(batches, epoch * len(batches)):
                loss, accuracy = score(*batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                writer.add_metrics({"batch/loss": loss, "batch/accuracy": accuracy}, step)
            with torch.no_grad():
                loss, accuracy = score(test_images, test_labels)
            writer.add_metrics({"epoch/loss": loss, "epoch/accuracy": accuracy}, epoch)

    guesses = model(test_images).argmax(1)
    wrong = (guesses != test_labels).nonzero()[:, 0]
    captions = [f"{test_labels[i]} as {guesses[i]}" for i in wrong]
    writer.add_images("misclassified", test_images[wrong], epoch, captions=captions)

print(f"tensorboard --logdir {writer.log_dir}")
