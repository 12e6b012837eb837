"""Reading runs back with TensorBoard's own code."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import crc32c
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

from tests.sweeps import FULL_SWEEP

ROOT = Path(__file__).parent.parent


def _checksum(data, in_python=pywrap_tensorflow.crc32c):
    """TensorBoard's own loop takes a second for a few megabytes, so long records get a C one."""
    return in_python(data) if FULL_SWEEP or len(data) < 4096 else crc32c.crc32c(data)


pywrap_tensorflow.crc32c = _checksum


def event_files(run):
    return sorted(Path(run).glob("*tfevents*"))


def events(run):
    """Every event of a run, in the order in which TensorBoard reads them."""
    return [event for file in event_files(run) for event in LegacyEventFileLoader(str(file)).Load()]


def values(run):
    """{tag: [(step, Summary.Value), ...]}"""
    found = {}
    for event in events(run):
        for value in event.summary.value:
            found.setdefault(value.tag, []).append((event.step, value))
    return found


def scalars(run):
    """{tag: [(step, number), ...]}"""
    return _of_kind(run, "simple_value")


def histograms(run):
    """{tag: [(step, HistogramProto), ...]}"""
    return _of_kind(run, "histo")


def _of_kind(run, kind):
    found = {
        tag: [(step, getattr(value, kind)) for step, value in points if value.HasField(kind)]
        for tag, points in values(run).items()
    }
    return {tag: points for tag, points in found.items() if points}


def occupied(proto):
    """{right limit: count} of a HistogramProto's buckets that hold something."""
    return {limit: n for limit, n in zip(proto.bucket_limit, proto.bucket, strict=True) if n}


def accumulator(run):
    keep_all = dict.fromkeys(
        ["scalars", "histograms", "distributions", "images", "audio", "tensors"], 0
    )
    return EventAccumulator(str(run), size_guidance=keep_all).Reload()


def python(code, *args, env=None, check=True, timeout=300, **options):
    """Run a script in a fresh interpreter."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def eventually(condition, seconds=30):
    """Wait for something that the background does."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)
