"""Weight histograms of a Keras model made of three subclassed sub-models.

It learns to predict the next frame of a moving square. Set KERAS_BACKEND to use another backend.
"""

import os

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras
import numpy as np
from keras import layers

import fastev
from fastev.integrations.keras import TensorBoard


class Encoder(keras.Model):
    def __init__(self):
        super().__init__(name="encoder")
        self.stages = [
            layers.TimeDistributed(
                layers.Conv2D(filters, 3, 2, "same", activation="relu", name="conv"), name=name
            )
            for name, filters in [("first", 4), ("second", 8)]
        ]

    def call(self, frames):
        return self.stages[1](self.stages[0](frames))


class Memory(keras.Model):
    def __init__(self):
        super().__init__(name="memory")
        self.first = layers.ConvLSTM2D(8, 3, padding="same", return_sequences=True, name="first")
        self.second = layers.ConvLSTM2D(8, 3, padding="same", name="second")

    def call(self, features):
        return self.second(self.first(features))


class Decoder(keras.Model):
    def __init__(self):
        super().__init__(name="decoder")
        self.first = layers.Conv2DTranspose(4, 3, 2, "same", activation="relu", name="first")
        self.second = layers.Conv2DTranspose(1, 3, 2, "same", activation="sigmoid", name="second")

    def call(self, state):
        return self.second(self.first(state))


class Forecaster(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.memory, self.decoder = Encoder(), Memory(), Decoder()

    def call(self, frames):
        return self.decoder(self.memory(self.encoder(frames)))


def moving_squares(count):
    """The first three frames of each clip, and the fourth."""
    clips = np.zeros((count, 4, 16, 16, 1), "float32")
    for clip, (y, x) in zip(
        clips, np.random.default_rng(0).integers(8, size=(count, 2)), strict=True
    ):
        for time, frame in enumerate(clip):
            frame[y + time : y + time + 4, x + time : x + time + 4] = 1
    return clips[:, :3], clips[:, 3]


if __name__ == "__main__":
    log_dir = fastev.unique_dir("runs/keras_nested")
    callback = TensorBoard(log_dir, histogram_freq=1, write_images=True)
    model = Forecaster()
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    model.fit(*moving_squares(40), epochs=5, validation_split=0.2, callbacks=[callback])
    print(f"tensorboard --logdir {log_dir}")
