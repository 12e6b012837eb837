"""Reading runs back with TensorBoard's own code."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

ROOT = Path(__file__).parent.parent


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
