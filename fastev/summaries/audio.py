"""The Audio dashboard: 16-bit WAV."""

from __future__ import annotations

import io
import wave

import numpy as np

from fastev._proto.wire_pb2 import Summary
from fastev.inputs.arrays import Array, describe

_PCM_TYPES = ("uint8", "int8", "int16", "int32")


def as_frames(sound: Array) -> Array:
    """A view with a row for each frame and a column for each channel."""
    frames = np.atleast_1d(sound.squeeze())
    if not frames.size or frames.ndim > 2 or (frames.ndim == 2 and 2 not in frames.shape):
        raise ValueError(
            f"expected mono (L,) or stereo (2, L) or (L, 2) samples, got {describe(sound)}"
        )
    is_other_integer = frames.dtype.kind in "iu" and frames.dtype.name not in _PCM_TYPES
    if is_other_integer and is_too_loud(frames):
        raise ValueError(
            f"the full scale of {describe(sound)} is unknown; give floats from -1 to 1, or PCM as "
            f"one of {', '.join(_PCM_TYPES)}"
        )
    return frames[:, None] if frames.ndim == 1 else frames.T if len(frames) == 2 else frames


def is_too_loud(frames: Array) -> bool:
    return frames.dtype.name not in _PCM_TYPES and bool((frames > 1).any() or (frames < -1).any())


def audio_summary(tag: str, frames: Array, sample_rate: int) -> Summary:
    length, channels = frames.shape
    stream = io.BytesIO()
    with wave.open(stream, "wb") as file:
        file.setparams((channels, 2, sample_rate, length, "NONE", ""))
        file.writeframes(_samples(frames).astype(np.int16).tobytes())
    audio = Summary.Audio(
        sample_rate=sample_rate,
        num_channels=channels,
        length_frames=length,
        encoded_audio_string=stream.getvalue(),
        content_type="audio/wav",
    )
    return Summary(value=[Summary.Value(tag=tag, audio=audio)])


def _samples(frames: Array) -> Array:
    if frames.dtype.name in _PCM_TYPES:
        silence = 128 if frames.dtype.kind == "u" else 0
        return ((frames.astype(np.int32) - silence) << (32 - 8 * frames.itemsize)) >> 16
    amplitudes = frames.astype(np.result_type(frames.dtype, np.float32))
    return np.nan_to_num(amplitudes.clip(-1, 1) * 32767)  # type: ignore[no-any-return]
