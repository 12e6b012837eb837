"""An epoch's weight logging by fastev's Keras callback and by the stock one.

    python benchmarks/keras_weights.py [--repeats N]

The model is ResNet50. Each repeat times one callback from the start of training, through the end
of one epoch, until its files are closed. KERAS_BACKEND chooses the backend, by default torch.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras
import numpy as np
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray

from fastev.bench.measuring import settle, using
from fastev.integrations.keras import TensorBoard

CALLBACKS = {
    "stock": (keras.callbacks.TensorBoard, None),
    "fastev": (TensorBoard, "numpy"),
    "fastev jit": (TensorBoard, "jit"),
}


def resnet50():
    """With noise on every weight, since biases and norms are constant before training."""
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(weights=None)
    noise = np.random.default_rng(0)
    model.set_weights([w + noise.normal(0, 0.01, w.shape) for w in model.get_weights()])
    return model


def log_an_epoch(kind, model, log_dir):
    """Seconds until `on_epoch_end` returns, and until the files are closed."""
    callback = kind(log_dir, histogram_freq=1, write_graph=False)
    callback.set_model(model)
    settle()
    began = time.perf_counter()
    callback.on_train_begin()
    callback.on_epoch_end(0)
    returned = time.perf_counter()
    callback.on_train_end()
    return returned - began, time.perf_counter() - began


def counted(log_dir):
    """How many values each histogram holds, by TensorBoard's reader."""
    files = Path(log_dir, "train").glob("*tfevents*")
    events = (event for file in files for event in EventFileLoader(str(file)).Load())
    rows = (make_ndarray(value.tensor) for event in events for value in event.summary.value)
    return sorted(round(buckets[:, 2].sum(dtype=np.float64)) for buckets in rows if buckets.ndim)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    model = resnet50()
    sizes = sorted(int(np.prod(weight.shape)) for weight in model.weights)
    times = {name: [] for name in CALLBACKS}
    for repeat in range(repeats + 1):  # The first warms up, and its output is checked.
        for name, (kind, kernel) in CALLBACKS.items():
            with tempfile.TemporaryDirectory() as log_dir, using(kernel):
                seconds = log_an_epoch(kind, model, log_dir)
                if repeat:
                    times[name].append(seconds)
                elif counted(log_dir) != sizes:
                    raise SystemExit(f"{name} did not count every value of every weight once")
    print(f"Keras {keras.__version__} on {keras.backend.backend()}: ", end="")
    print(f"{len(sizes)} weights, {sum(sizes):,} values; median (least to most) of {repeats}")
    for column, label in enumerate(["inside the callback", "until closed"]):
        stock = statistics.median(row[column] for row in times["stock"])
        for name, rows in times.items():
            ms = [1000 * row[column] for row in rows]
            median = statistics.median(ms)
            print(f"{label:20} {name:11} {median:7.1f} ms ({min(ms):.1f} to {max(ms):.1f})", end="")
            print(f" {1000 * stock / median:5.1f}x")


if __name__ == "__main__":
    main()
