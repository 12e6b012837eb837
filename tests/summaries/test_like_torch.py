"""Where torch's writer is right, the same calls decode to the same data."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from tests.readers import events
from tests.summaries.decoding import decoded

rng = np.random.default_rng(0)
PHOTO = rng.uniform(-0.2, 1.2, (3, 60, 90)).astype(np.float32)
BYTES = rng.integers(0, 256, (11, 4, 6, 5), np.uint8)
BOXES = np.array([[5, 8, 50, 40], [30.5, 2.25, 120, 55.5]], np.float32)
SOUND = rng.uniform(-1, 1, 500)
LABELS, SCORES, WEIGHTS = rng.integers(0, 2, 300), rng.random(300), rng.random(300)
POINTS, FACES = rng.normal(size=(2, 9, 3)), rng.integers(0, 9, (2, 4, 3))
LAYOUT = {"a": {"x": ["Multiline", ["l/1", "l/.*"]]}, "b": {"y": ["Margin", ["m", "lo", "hi"]]}}


def figure(slope=1):
    made = Figure(figsize=(1.5, 1))
    made.add_subplot().plot([0, slope])
    return made


CALLS = {
    "scalars": lambda w: [
        w.add_scalars("a/b", {"train": step / 3, "v/x 5%": torch.tensor(2), "损失": 1}, step)
        for step in range(3)
    ],
    "image": lambda w: w.add_image("a b/图", PHOTO, 3),
    "image, float64": lambda w: w.add_image("t", PHOTO.astype(np.float64) / 3),
    "image, float16": lambda w: w.add_image("t", torch.tensor(PHOTO).half()),
    "image, every level": lambda w: w.add_image("t", torch.arange(256).view(1, 8, 32) / 255),
    "image, in blocks": lambda w: w.add_image("t", np.tile(PHOTO, (1, 5, 4))[:, ::-1, 1:]),
    "image, mask": lambda w: w.add_image("t", PHOTO[0] > 0.5, dataformats="HW"),
    "image, WH": lambda w: w.add_image("t", PHOTO[0], dataformats="wh"),
    "image, HWC": lambda w: w.add_image("t", PHOTO.transpose(1, 2, 0), dataformats="HWC"),
    "image, grey and alpha": lambda w: w.add_image("t", BYTES[0, :2]),
    "image, RGBA": lambda w: w.add_image("t", BYTES[0]),
    "images": lambda w: w.add_images("t", BYTES[:, :3], 7),
    "images, grey": lambda w: w.add_images("t", torch.tensor(BYTES[:3, :1]) / 255),
    "images, NHWC": lambda w: w.add_images("t", BYTES[..., :3], dataformats="NHWC"),
    "images, of one": lambda w: w.add_images("t", PHOTO, dataformats="CHW"),
    "boxes": lambda w: w.add_image_with_boxes("t", PHOTO, BOXES, 2),
    "boxes, labels": lambda w: w.add_image_with_boxes("t", PHOTO, BOXES, labels=["dog", "Cat 9"]),
    "boxes, grey": lambda w: w.add_image_with_boxes("t", PHOTO[:1], BOXES[:1], labels="dog"),
    "boxes, none": lambda w: w.add_image_with_boxes("t", PHOTO, BOXES[:0]),
    "figure": lambda w: w.add_figure("t", figure(), 1),
    "figures": lambda w: w.add_figure("t", [figure(), figure(-1)]),
    "audio": lambda w: w.add_audio("t", SOUND, 4, 8000),
    "audio, float32": lambda w: w.add_audio("t", torch.tensor(SOUND[None]).float()),
    "pr_curve": lambda w: w.add_pr_curve("t", LABELS, SCORES, 5),
    "pr_curve, weights": lambda w: w.add_pr_curve("t", LABELS > 0, SCORES, 0, 11, WEIGHTS),
    "pr_curve, ties": lambda w: w.add_pr_curve(
        "t", torch.tensor(LABELS[:11]), torch.arange(11) / 10, num_thresholds=11
    ),
    "pr_curve, no positives": lambda w: w.add_pr_curve("t", LABELS * 0, SCORES),
    "pr_curve_raw": lambda w: w.add_pr_curve_raw("t", *SCORES.reshape(6, 50), 1, 50),
    "custom_scalars": lambda w: w.add_custom_scalars(LAYOUT),
    "multilinechart": lambda w: w.add_custom_scalars_multilinechart(["a", "b"], title="T"),
    "marginchart": lambda w: w.add_custom_scalars_marginchart(["a", "b", "c"], "C"),
    "mesh": lambda w: w.add_mesh("t", POINTS, FACES[:, :1].repeat(9, 1), FACES, {"b": 1, "a": {}}),
    "mesh, points": lambda w: w.add_mesh("t", torch.tensor(POINTS), global_step=3),
    "tensor": lambda w: [
        w.add_tensor(dtype, torch.tensor((POINTS * 9).astype(dtype)), 2)
        for dtype in ("f4", "f8", "i1", "i2", "i4", "i8", "bool", "c8", "c16")
    ],
    "tensor, odd shapes": lambda w: [w.add_tensor("t", torch.ones(s)) for s in [(), (0, 2)]],
}


@pytest.mark.parametrize("name", CALLS)
def test_the_same_data(ours, torchs, name):
    expected = decoded(torchs(CALLS[name]))
    assert expected
    np.testing.assert_equal(decoded(ours(CALLS[name])), expected)


def test_the_same_wall_times(ours, torchs):
    def calls(writer):
        writer.add_image("a", PHOTO, walltime=1.5)
        writer.add_images("b", PHOTO[None], walltime=2)
        writer.add_image_with_boxes("c", PHOTO, BOXES, walltime=3)
        writer.add_figure("d", figure(), walltime=4)
        writer.add_video("e", PHOTO[None, None], walltime=5)
        writer.add_audio("f", SOUND, walltime=6)
        writer.add_pr_curve("g", LABELS, SCORES, walltime=7)
        writer.add_pr_curve_raw("h", *SCORES.reshape(6, 50), walltime=8)
        writer.add_mesh("i", POINTS, walltime=9)
        writer.add_tensor("j", torch.ones(1), walltime=10)
        writer.add_scalars("k", {"l": 1}, walltime=11)

    def times(run):
        return [e.wall_time for e in events(run) + events(run / "k_l") if e.HasField("summary")]

    assert times(ours(calls)) == times(torchs(calls)) == [1.5, *range(2, 12)]
