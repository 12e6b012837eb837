"""Runs as plain data, decoded by TensorBoard, pillow and the standard library."""

import io
import wave

import numpy as np
from PIL import Image
from tensorboard.util.tensor_util import make_ndarray

from tests.readers import events, values


def only(run):
    """The one value that a run holds."""
    [[(_, value)]] = values(run).values()
    return value


def pixels(value):
    return np.asarray(Image.open(io.BytesIO(value.image.encoded_image_string)))


def samples(value):
    """A row for each frame, and the sample rate."""
    with wave.open(io.BytesIO(value.audio.encoded_audio_string)) as file:
        data = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return data.reshape(-1, file.getnchannels()), file.getframerate()


def decoded(run):
    """{sub-run: [(step, tag, metadata, content), ...]}, ready for `np.testing.assert_equal`."""
    return {
        str(folder.relative_to(run)): [
            (event.step, value.tag, value.metadata.SerializeToString(), _content(value))
            for event in events(folder)
            for value in event.summary.value
        ]
        for folder in {file.parent for file in run.rglob("*tfevents*")}
        if values(folder)
    }


def _content(value):
    kind = value.WhichOneof("value")
    if kind == "image":
        return value.image.height, value.image.width, value.image.colorspace, pixels(value)
    if kind == "audio":
        sound = value.audio
        about = sound.sample_rate, sound.num_channels, sound.length_frames, sound.content_type
        return *about, *samples(value)
    if kind == "tensor":
        data = make_ndarray(value.tensor)
        return value.tensor.dtype, data.shape, data
    return getattr(value, kind)
