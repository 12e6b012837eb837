import io

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.figure import Figure
from PIL import Image, ImageSequence
from torch.utils.tensorboard._utils import _prepare_video, convert_to_HWC

import fastev
from tests.readers import values
from tests.summaries.decoding import only, pixels

rng = np.random.default_rng(1)
LEVELS = rng.integers(0, 128, (3, 5, 7))
HWC = LEVELS.transpose(1, 2, 0)


def frames(value):
    gif = Image.open(io.BytesIO(value.image.encoded_image_string))
    assert (gif.format, gif.info["loop"]) == ("GIF", 0)
    shown = [
        (np.asarray(f.convert("RGBA")), f.info["duration"]) for f in ImageSequence.Iterator(gif)
    ]
    return np.stack([frame for frame, _ in shown]), [duration for _, duration in shown]


@pytest.mark.parametrize(
    "image",
    [
        *(LEVELS.astype(dtype) for dtype in ("i1", "u2", ">i4", "i8", "u8")),
        *(LEVELS.tolist(), torch.tensor(LEVELS), torch.tensor(LEVELS).to_sparse()),
        jnp.asarray(LEVELS),
    ],
    ids=lambda image: f"{type(image).__name__}-{getattr(image, 'dtype', '')}",
)
def test_integers_of_any_width_are_levels(ours, image):
    assert np.array_equal(pixels(only(ours(lambda w: w.add_image("t", image)))), HWC)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_floats_give_their_true_values(ours, torchs, dtype):
    image = torch.tensor(LEVELS / 127, requires_grad=True).to(dtype)
    expected = pixels(only(torchs(lambda w: w.add_image("t", image.float()))))
    assert np.array_equal(pixels(only(ours(lambda w: w.add_image("t", image)))), expected)


@pytest.mark.parametrize(
    ("row", "levels"),
    [
        ([-1e300, -np.inf, np.nan, 0.5, 2, np.inf, 1e300], [0, 0, 0, 127, 255, 255, 255]),
        ([-(2**62), -1, 100, 256, 2**62], [0, 0, 100, 255, 255]),
    ],
)
def test_values_out_of_range_are_clipped(ours, row, levels):
    run = ours(lambda w: w.add_image("t", [row], dataformats="HW"))
    assert pixels(only(run))[0, :, 0].tolist() == levels


@pytest.mark.parametrize("options", [{}, {"dataformats": "HWC"}])
def test_a_pillow_image_knows_its_axes(ours, options):
    image = Image.fromarray(HWC[:3].astype(np.uint8))
    run = ours(lambda w: w.add_image("t", image, **options))
    assert np.array_equal(pixels(only(run)), HWC[:3])


@pytest.mark.parametrize("mode", Image.MODES)
def test_red_in_each_of_pillows_modes(ours, mode):
    red, expected = Image.new("RGB", (5, 4), "red"), (255, 0, 0)
    if Image.getmodebase(mode) == "L":
        level = 255 if mode == "1" else red.convert("L").getpixel((0, 0))
        color, expected = (level, 255) if mode in ("LA", "La") else level, (level,) * 3
        image = Image.new(mode, red.size, color)
    else:
        image = red.convert("RGBA" if mode == "RGBa" else "RGB").convert(mode)
    found = pixels(only(ours(lambda w: w.add_image("t", image))))
    assert found.shape[:2] == (4, 5) and (found[..., 3:] == 255).all()
    assert np.abs(found[..., :3] - np.array(expected)).max() <= 6  # YCbCr and LAB round.


@pytest.mark.parametrize(
    ("row", "dtype"),
    [([0, 13107, 65535], "u2"), ([0, 51, 255], "i4"), ([0, 51, 255], "f4"), ([0, 0.2, 1], "f4")],
)
def test_white_in_a_deep_pillow_image(ours, row, dtype):
    image = Image.fromarray(np.array([row], dtype))
    assert pixels(only(ours(lambda w: w.add_image("t", image))))[0, :, 0].tolist() == [0, 51, 255]


def test_pillow_images_of_several_modes_and_sizes_in_each_method(ours):
    clear = Image.new("RGB", (2, 1), "blue").convert("P")
    clear.info["transparency"] = clear.getpixel((0, 0))
    images = [Image.new("RGB", (2, 2), "red").convert("CMYK"), clear]
    expected = [[[255, 0, 0, 255], [0, 0, 255, 0]], [[255, 0, 0, 255], [255] * 4]]
    assert pixels(only(ours(lambda w: w.add_images("t", images))))[:, ::2].tolist() == expected
    run = ours(lambda w: w.add_embedding(np.eye(2), label_img=images))
    assert np.asarray(Image.open(run / "00000/default/sprite.png"))[:2, ::2].tolist() == expected
    run = ours(lambda w: w.add_image_with_boxes("t", images[0], []))
    assert pixels(only(run)).tolist() == [[[255, 0, 0]] * 2] * 2


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    arrays(
        np.uint8, st.tuples(st.integers(1, 18), st.sampled_from([1, 3]), *[st.integers(1, 5)] * 2)
    ),
    st.permutations("NCHW"),
)
def test_any_order_of_axes_gives_torchs_grid(tmp_path_factory, batch, axes):
    run, formats = tmp_path_factory.mktemp("axes"), "".join(axes)
    shuffled = batch.transpose(["NCHW".index(axis) for axis in axes])
    with fastev.SummaryWriter(run) as writer:
        writer.add_images("t", shuffled, dataformats=formats)
    assert np.array_equal(pixels(only(run)), convert_to_HWC(shuffled, formats))


def test_a_list_of_rgba_pictures_in_columns(ours):
    a, b, c = rng.integers(0, 256, (3, 4, 5, 4), np.uint8)
    run = ours(lambda w: w.add_images("t", [a, b, torch.tensor(c)], dataformats="NHWC", columns=2))
    assert np.array_equal(pixels(only(run)), np.vstack([np.hstack([a, b]), np.hstack([c, 0 * c])]))


@pytest.mark.parametrize(
    ("row", "levels"),
    [
        ([-3, 1, 5], [0, 127, 255]),
        ([-3, np.nan, np.inf, 5], [0, 0, 255, 255]),
        ([-1.7e308, 0, 1.7e308], [0, 127, 255]),
        ([7.0, 7.0], [0, 0]),
        ([np.nan], [0]),
    ],
)
def test_normalize_stretches_the_whole_batch(ours, row, levels):
    run = ours(lambda w: w.add_images("t", np.reshape(row, (-1, 1, 1, 1)), normalize=True))
    assert pixels(only(run))[0, :, 0].tolist() == levels


def test_normalize_leaves_opacity_alone(ours):
    run = ours(
        lambda w: w.add_images("t", np.reshape([2, 4, 6, 0.5], (1, 4, 1, 1)), normalize=True)
    )
    assert pixels(only(run)).tolist() == [[[0, 127, 255, 127]]]


def test_each_caption_is_below_its_whole_picture(ours):
    batch = np.zeros((2, 3, 8, 8), np.uint8)
    batch[0, 0] = batch[1, 2] = 255

    def sheet(captions):
        return pixels(only(ours(lambda w: w.add_images("t", batch, captions=captions))))

    drawn = sheet(["", "a long caption, which has to be wrapped\nand a line"])
    red, blue = ((drawn == colour).all(-1) for colour in ([255, 0, 0], [0, 0, 255]))
    assert red.sum() == blue.sum() == 64 * 64
    rows, columns = (drawn.max(-1) < 200).nonzero()
    assert rows.min() > blue.nonzero()[0].max() and rows.max() < len(drawn) - 1
    assert drawn.shape[1] // 2 <= columns.min() and columns.max() < drawn.shape[1] - 1
    assert np.array_equal(sheet(torch.tensor([3, 5])), sheet(["3", "5"]))
    assert not np.array_equal(sheet([3, 5]), sheet([3, 6]))
    assert not np.array_equal(sheet(["猫", "é"]), sheet(["狗", "é"]))


def test_feature_maps_stretch_each_channel_of_the_first_sample(ours):
    ramp = torch.tensor([[0.0, 1.0], [2.0, 4.0]])
    output = torch.stack([torch.stack([ramp * 1e-9, 7 - ramp, ramp * 0]), torch.randn(3, 2, 2)])
    expected = [
        [0, 63, 255, 255, 191],
        [127, 255, 255, 127, 0],
        [255] * 5,
        [0, 0, 255, 255, 255],
        [0, 0, 255, 255, 255],
    ]
    for maps in (output, output[0], output.tolist()):
        run = ours(lambda w, maps=maps: w.add_feature_maps("t", maps, 4))
        [(step, value)] = values(run)["t"]
        assert (step, pixels(value)[..., 0].tolist()) == (4, expected)


def test_rescaled_boxes_state_their_true_size(ours, torchs):
    def calls(writer):
        writer.add_image_with_boxes("t", LEVELS / 127, np.array([[1, 1, 4, 3]]), rescale=2.5)

    value = only(ours(calls))
    assert np.array_equal(pixels(value), pixels(only(torchs(calls))))
    assert (value.image.height, value.image.width) == pixels(value).shape[:2] == (12, 17)


def test_boxes_far_outside_and_labels_of_any_kind(ours):
    boxes, image = [[-1e30, 9, 1e30, 1e30], [0, 40, 30, 59]], np.zeros((3, 60, 60))
    drawn = [
        pixels(only(ours(lambda w, x=x: w.add_image_with_boxes("t", image, boxes, labels=x))))
        for x in (torch.tensor([1, 2]), ["1", "2"])
    ]
    assert (drawn[0][9] == [255, 0, 0]).all()
    assert np.array_equal(*drawn)


def test_figures_of_different_sizes_are_padded(ours):
    figures = [Figure((1, 0.5), 20, facecolor="red"), Figure((0.5, 1), 20, facecolor="blue")]
    expected = np.full((20, 40, 3), 255)
    expected[:10, :20], expected[:, 20:30] = [255, 0, 0], [0, 0, 255]
    assert np.array_equal(pixels(only(ours(lambda w: w.add_figure("t", figures)))), expected)


@pytest.mark.parametrize("close", [True, False])
def test_a_figure_is_closed_only_if_asked(ours, close):
    figure = plt.figure(figsize=(1, 1))
    canvas = figure.canvas
    ours(lambda w: w.add_figure("t", figure, close=close))
    assert plt.fignum_exists(figure.number) is not close
    assert close or figure.canvas is canvas
    plt.close(figure)


@pytest.mark.parametrize(("clips", "channels"), [(1, 3), (3, 1), (4, 3), (5, 3)])
def test_a_video_is_torchs_grid_as_a_gif(ours, clips, channels):
    video = rng.integers(0, 6, (clips, 3, channels, 4, 5), np.uint8) * 51
    shown, durations = frames(only(ours(lambda w: w.add_video("t", video, fps=5))))
    expected = np.round(_prepare_video(video) * 255)
    assert np.array_equal(shown[..., :3], np.broadcast_to(expected, (*expected.shape[:3], 3)))
    assert durations == [200] * 3


def test_a_transparent_video_leaves_no_trail_and_plays_in_browsers(ours):
    video = torch.eye(3).view(1, 3, 1, 1, 3).expand(1, 3, 4, 1, 3)
    shown, durations = frames(only(ours(lambda w: w.add_video("t", video, fps=240))))
    assert np.array_equal(shown[:, 0, :, 3], 255 * np.eye(3))
    assert durations == [20] * 3
