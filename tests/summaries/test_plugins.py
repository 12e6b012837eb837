"""Audio, PR curves, meshes, tensors and layouts, where torch's writer is no guide."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData
from tensorboard.plugins.pr_curve.plugin_data_pb2 import PrCurvePluginData
from tensorboard.util.tensor_util import make_ndarray

import fastev
from tests.readers import values
from tests.summaries.decoding import decoded, only, samples

rng = np.random.default_rng(2)


def test_stereo_in_either_order_is_torchs_two_channels(ours, torchs):
    sound = rng.uniform(-1, 1, (2, 40))
    mono = [samples(only(torchs(lambda w, c=c: w.add_audio("t", c))))[0] for c in sound]
    for stereo in (sound, sound.T, torch.tensor(sound)[None]):
        value = only(ours(lambda w, stereo=stereo: w.add_audio("t", stereo, sample_rate=8e3)))
        assert np.array_equal(samples(value)[0], np.hstack(mono))
        assert (samples(value)[1], value.audio.num_channels, value.audio.length_frames) == (
            8e3,
            2,
            40,
        )


@pytest.mark.parametrize(
    ("sound", "expected"),
    [
        (np.array([-32768, 5, 32767], ">i2"), [-32768, 5, 32767]),
        (np.array([-(2**31), 5 << 16, 2**31 - 1], "i4"), [-32768, 5, 32767]),
        (np.array([0, 128, 255], "u1"), [-32768, 0, 32512]),
        ([-1, 0, 1], [-32767, 0, 32767]),
        (np.array([1, np.nan], "f2"), [32767, 0]),
        (torch.tensor([0.5], dtype=torch.bfloat16), [16383]),
    ],
)
def test_audio_of_any_dtype(ours, sound, expected):
    assert samples(only(ours(lambda w: w.add_audio("t", sound))))[0][:, 0].tolist() == expected


def test_loud_audio_is_clipped_with_one_warning(ours):
    with pytest.warns(UserWarning, match="'t' go past") as caught:
        run = ours(lambda w: [w.add_audio("t", [3.0, -np.inf], step) for step in range(2)])
    assert len(caught) == 1
    assert samples(values(run)["t"][1][1])[0].tolist() == [[32767], [-32767]]


@pytest.mark.parametrize("thresholds", [2, 17, 257])
def test_pr_counts_are_scikit_learns(ours, thresholds):
    labels, weights = rng.integers(0, 2, 200), rng.integers(0, 4, 200)
    scores = torch.tensor(rng.integers(0, 257, (200, 1)) / 256).bfloat16()
    value = only(ours(lambda w: w.add_pr_curve("t", list(labels), scores, 0, thresholds, weights)))
    rows = make_ndarray(value.tensor)
    about = PrCurvePluginData.FromString(value.metadata.plugin_data.content)
    assert rows.shape == (6, thresholds) and about.num_thresholds == thresholds
    for column in range(0, thresholds, max(thresholds // 16, 1)):
        guesses = scores.float().numpy() >= column / (thresholds - 1)
        (tn, fp), (fn, tp) = confusion_matrix(labels, guesses, sample_weight=weights)
        expected = [tp, fp, tn, fn, tp / max(tp + fp, 1), tp / (tp + fn)]
        assert rows[:, column] == pytest.approx(expected)


def test_a_raw_pr_curve_states_its_own_length(ours):
    rows = torch.rand(6, 300, requires_grad=True)
    value = only(ours(lambda w: w.add_pr_curve_raw("t", *rows)))
    assert np.array_equal(make_ndarray(value.tensor), rows.detach())
    assert PrCurvePluginData.FromString(value.metadata.plugin_data.content).num_thresholds == 300


def test_a_mesh_needs_no_batch_axis_and_takes_arrays_in_its_config(ours, torchs):
    points = torch.tensor([[1e5, 1e-9, 1.0]]).bfloat16()
    config = {"camera": {"fov": np.float32(75), "position": torch.ones(2)}}
    plain = {"camera": {"fov": 75.0, "position": [1.0, 1.0]}}
    run = ours(lambda w: w.add_mesh("t", points, config_dict=config))
    expected = torchs(lambda w: w.add_mesh("t", points.float()[None], config_dict=plain))
    np.testing.assert_equal(decoded(run), decoded(expected))
    about = MeshPluginData.FromString(only(run).metadata.plugin_data.content)
    assert json.loads(about.json_config) == plain


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        *((np.arange(6).astype(d).reshape(2, 3).T,) * 2 for d in ("u1", "u2", "u4", "u8", "f2")),
        (np.array([1.5, -2], ">f8"), np.array([1.5, -2])),
        (torch.tensor([2.0**17, 2.0**-30]).bfloat16(), np.float32([2.0**17, 2.0**-30])),
        (jnp.array([2.0**17], jnp.bfloat16), np.float32([2.0**17])),
        (torch.tensor([1 + 2j]).conj(), np.complex64([1 - 2j])),
        (torch.tensor([1.0, 2.0]).half().view(torch.complex32), np.complex64([1 + 2j])),
        (torch.eye(2).to_sparse(), np.eye(2, dtype="f4")),
        ([[1, 2]], np.array([[1, 2]])),
    ],
)
def test_tensors_that_torch_cannot_log(ours, tensor, expected):
    found = make_ndarray(only(ours(lambda w: w.add_tensor("t", tensor))).tensor)
    np.testing.assert_array_equal(found, expected, strict=True)


def last_layout(run):
    _, value = values(run)["custom_scalars__config__"][-1]
    return Layout.FromString(value.tensor.string_val[0])


def test_charts_add_up_and_a_title_is_replaced(ours):
    def calls(writer):
        for _ in range(2):
            writer.add_custom_scalars_multilinechart(["a"])
        writer.add_custom_scalars_multilinechart(["b"])
        writer.add_custom_scalars_multilinechart(["old"], "other", "T")
        writer.add_custom_scalars({"other": {"T": ("Multiline", "new")}})

    layout = last_layout(ours(calls))
    found = {each.title: [c.multiline.tag for c in each.chart] for each in layout.category}
    assert found == {"default": [["a"], ["b"]], "other": [["new"]]}


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.text(r"ab (+*?)[]|\^$.{1}"))
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_chart_finds_its_tag_whatever_it_holds(tmp_path_factory, tag):
    with fastev.SummaryWriter(run := tmp_path_factory.mktemp("chart")) as writer:
        writer.add_custom_scalars_multilinechart([tag, "loss/(a|b)"])
    literal, pattern = last_layout(run).category[0].chart[0].multiline.tag
    assert re.match(literal, tag) and re.match(pattern, "loss/b")
