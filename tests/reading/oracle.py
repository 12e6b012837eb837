"""Event files made and read by TensorBoard's own code, to hold `fastev.read` against."""

import io
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray

from tests.readers import event_files

TENSORFLOW = Path(__file__).parent / "tensorflow"


def framed(payload):
    buffer = io.BytesIO()
    RecordWriter(buffer).write(
        payload if isinstance(payload, bytes) else payload.SerializeToString()
    )
    return buffer.getvalue()


def scalar(tag, value, step):
    return Event(
        wall_time=1e9 + step % 1000,
        step=step,
        summary={"value": [{"tag": tag, "simple_value": value}]},
    )


def save(run, data, name="events.out.tfevents.1"):
    """`data` is bytes, or events to frame."""
    run.mkdir(parents=True, exist_ok=True)
    (run / name).write_bytes(data if isinstance(data, bytes) else b"".join(map(framed, data)))
    return run / name


def shown(run):
    """{plugin: {tag: [(step, wall time, array), ...]}}, as TensorBoard's loader migrates them."""
    found, plugins = {name: {} for name in ("scalars", "histograms", "text", "images")}, {}
    for file in event_files(run):
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
                if plugin in found:
                    point = event.step, event.wall_time, make_ndarray(value.tensor)
                    found[plugin].setdefault(value.tag, []).append(point)
    return found


def assert_same(run, directory):
    """Every tag in its order, with every point. Returns how many points were compared."""
    expected = shown(directory)
    expected["text"] = {t.removesuffix("/text_summary"): p for t, p in expected["text"].items()}
    expected["images"] = {
        tag: [(step, time, image) for step, time, array in points for image in array[2:]]
        for tag, points in expected["images"].items()
    }
    for kind, tags in expected.items():
        assert list(getattr(run, kind)) == list(tags)
        for tag, points in tags.items():
            series = getattr(run, kind)[tag]
            steps, times, arrays = zip(*points, strict=True)
            assert (series.steps.tolist(), series.wall_times.tolist()) == (list(steps), list(times))
            for value, array in zip(series.values, arrays, strict=True):
                _SAME[kind](value, array)
    return sum(len(points) for tags in expected.values() for points in tags.values())


def _same_scalar(value, array):
    assert value == array.item() or (np.isnan(value) and np.isnan(array))


def _same_histogram(histogram, rows):
    """The loader cuts the outer buckets at the extreme values, and rounds to float32."""
    rows, occupied = rows[rows[:, 2] > 0], histogram.counts.nonzero()[0]
    assert histogram.counts[occupied].tolist() == rows[:, 2].tolist()
    for column in (0, 1):
        edges = histogram.edges[occupied + column].clip(histogram.min, histogram.max)
        np.testing.assert_allclose(edges, rows[:, column], rtol=1e-6)


def _same_text(text, array):
    assert text.replace("\t", "\n") == b"\n".join(array.ravel()).decode()


def _same_image(image, encoded):
    assert image == encoded


_SAME = {
    "scalars": _same_scalar,
    "histograms": _same_histogram,
    "text": _same_text,
    "images": _same_image,
}
