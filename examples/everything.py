"""Logs one of everything: `python examples/everything.py [LOG_DIR]`."""

import sys

import numpy as np
import onnx.parser
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits, load_sample_image
from torch import nn

import fastev


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10))

    def forward(self, images):
        features = self.stem(images)
        return self.head(features + self.block(features))


def train(writer, model, images, labels, learning_rate):
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for step in range(60):
        batch = torch.randint(len(images), (64,))
        losses = nn.functional.cross_entropy(model(images[batch]), labels[batch], reduction="none")
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        low, middle, high = losses.detach().quantile(torch.tensor([0.25, 0.5, 0.75]))
        writer.add_scalar("loss/mean", losses.mean(), step)
        writer.add_metrics({"loss/median": middle, "loss/low": low, "loss/high": high}, step)
        if step % 5 == 0:
            writer.add_histogram("head/weight", model.head[2].weight, step)
            norms = {name: part[0].weight.norm() for name, part in list(model.named_children())[:2]}
            writer.add_scalars("norm", norms, step)
    writer.add_custom_scalars_multilinechart(["loss/mean", "loss/median"], "Loss", "Averages")
    writer.add_custom_scalars_marginchart(
        ["loss/median", "loss/low", "loss/high"], "Loss", "Spread"
    )


@torch.no_grad()
def evaluate(writer, model, images, labels):
    scores = model(images).softmax(1)
    guesses = scores.argmax(1)
    wrong = (guesses != labels).nonzero()[:15, 0]
    captions = [f"{labels[i]}, not {guesses[i]}" for i in wrong]
    writer.add_images("digits/misread", images[wrong], captions=captions, columns=5)
    writer.add_feature_maps("digits/stem", model.stem(images[:1]))
    writer.add_pr_curve("eights", labels == 8, scores[:, 8])
    writer.add_embedding(model(images), labels, images, tag="logits")
    writer.add_graph(model, images[:4])

    confusion = torch.bincount(10 * labels + guesses, minlength=100).reshape(10, 10)
    writer.add_tensor("confusion", confusion)
    figure = Figure(figsize=(4, 3), layout="tight")
    figure.add_subplot(xlabel="read as", ylabel="digit").imshow(confusion.numpy())
    writer.add_figure("digits/confusion", figure)

    accuracy = (guesses == labels).float().mean()
    writer.add_text("report", f"**{accuracy:.1%}** of {len(labels)} unseen digits were read.")
    return accuracy


def log_media(writer):
    photo = load_sample_image("flower.jpg")[::2, ::2]
    writer.add_image("media/photo", photo, dataformats="HWC")
    box = [[82, 40, 228, 182]]
    writer.add_image_with_boxes("media/boxes", photo, box, dataformats="HWC", labels=["flower"])
    pan = np.stack([photo[40:168, left : left + 128] for left in range(40, 160, 12)])
    writer.add_video("media/pan", pan.transpose(0, 3, 1, 2)[None], fps=10)

    seconds = np.arange(16000) / 8000
    writer.add_audio("fifth", 0.5 * np.sin(2 * np.pi * np.outer([440, 660], seconds)), 0, 8000)

    corners = [[0, 0, 1], [0, 1, -1], [-1, -1, -1], [1, -1, -1]]
    colors = [[255, 255, 255], [255, 0, 0], [0, 255, 0], [0, 0, 255]]
    faces = [[0, 1, 2], [0, 3, 1], [0, 2, 3], [1, 3, 2]]
    writer.add_mesh("tetrahedron", corners, colors, faces)


def log_onnx(writer):
    text = """<ir_version: 8, opset_import: ["": 17]>
        linear (float[N, 64] x, float[64, 10] weight) => (float[N, 10] scores) {
            logits = MatMul(x, weight)
            scores = Softmax(logits)
        }"""
    writer.add_onnx_graph(onnx.parser.parse_model(text))


def main(log_dir):
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
    labels = torch.tensor(digits.target)
    with fastev.SummaryWriter(log_dir) as writer:
        model, learning_rate = Classifier(), 0.01
        train(writer, model, images[:1200], labels[:1200], learning_rate)
        accuracy = evaluate(writer, model, images[1200:], labels[1200:])
        settings = {"optimizer": {"name": "Adam", "lr": learning_rate}, "residual": True}
        writer.add_hparams(settings, {"accuracy": accuracy}, run_name=".")
        log_media(writer)
    with fastev.SummaryWriter(f"{log_dir}/onnx") as writer:  # A run shows one graph.
        log_onnx(writer)
    print(f"tensorboard --logdir {log_dir}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else fastev.unique_dir("runs/everything"))
