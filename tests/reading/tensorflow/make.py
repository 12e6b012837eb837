"""Has TensorFlow write the runs beside this file.

make test-tensorflow && .venv-tensorflow/bin/python tests/reading/tensorflow/make.py
"""

import os
import shutil
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
import tensorflow as tf
from tensorboard.plugins.hparams import api as hp

HERE = Path(__file__).parent
VALUES = np.linspace(-1, 3, 101) ** 3
PIXELS = np.arange(2 * 4 * 4 * 3, dtype=np.uint8).reshape(2, 4, 4, 3)


def version_2(run):
    writer = tf.summary.create_file_writer(run)

    @tf.function
    def traced(step):
        tf.summary.scalar("traced", tf.cast(step, tf.float32) / 4, step)

    with writer.as_default():
        hp.hparams({"lr": 0.01, "optimizer": "adam", "nesterov": True})
        for step in range(40):
            tf.summary.scalar("loss", 1 / (step + 1), 5 * step, description="What is minimised")
            traced(tf.constant(step, tf.int64))
        for step in range(2):
            tf.summary.histogram("cubes", VALUES + step, step)
            tf.summary.image("pictures", PIXELS + step, step)
            tf.summary.text("note", f"étape {step}", step)
        tf.summary.histogram("constant", [2.0] * 7, 0)
        tf.summary.histogram("empty", tf.zeros([0]), 0)
        tf.summary.text("table", [["a", "b"], ["c", "d"]], 0)
        tf.summary.audio("sound", tf.zeros([1, 8, 1]), 8000, 0)
    writer.close()


def version_1(run):
    """Its `FileWriter` keeps a tag's metadata on the first event alone."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [])
        v1.summary.scalar("loss", 1 / (x + 1))
        metadata = v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})
        v1.summary.tensor_summary("as_tensor", x * 2, summary_metadata=metadata)
        v1.summary.tensor_summary("count", tf.cast(x, tf.int32), summary_metadata=metadata)
        v1.summary.tensor_summary("big", tf.cast(x, tf.int64) * 2**40, summary_metadata=metadata)
        v1.summary.tensor_summary("half", tf.cast(x / 8, tf.float16), summary_metadata=metadata)
        often = v1.summary.merge_all()
        metadata = v1.SummaryMetadata(plugin_data={"plugin_name": "histograms"})
        rows = tf.cast([[0.0, 1.0, x], [1.0, 2.0, 3.0]], tf.float64)
        rarely = v1.summary.merge(
            [
                v1.summary.histogram("cubes", VALUES + tf.cast(x, tf.float64)),
                v1.summary.tensor_summary("rows", rows, summary_metadata=metadata),
                v1.summary.image("pictures", PIXELS),
                v1.summary.text("note", tf.strings.as_string(x)),
            ]
        )
        doubled = v1.summary.tensor_summary(
            "alone",
            x * 3,
            summary_metadata=v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"}),
        )
        writer = v1.summary.FileWriter(run)
        for step in range(40):
            for summary in [often, doubled, rarely][: 3 if step < 2 else 2]:
                writer.add_summary(session.run(summary, {x: step}), step)
        writer.close()


def with_keras(run):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, name="hidden")])
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(16, 3))
    callback = keras.callbacks.TensorBoard(run, histogram_freq=1, write_graph=False)
    model.fit(x, x[:, :2], epochs=3, validation_split=0.25, callbacks=[callback], verbose=0)


if __name__ == "__main__":
    for name, write in {"v1": version_1, "v2": version_2, "keras": with_keras}.items():
        shutil.rmtree(HERE / name, ignore_errors=True)
        write(str(HERE / name))
    for file in list(HERE.rglob("*tfevents*")):  # Their names hold the host's.
        file.rename(file.with_name("events.out.tfevents.0000000000.tensorflow"))
