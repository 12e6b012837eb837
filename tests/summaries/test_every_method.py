"""What holds for all the methods."""

import inspect

import numpy as np
import pytest
import torch
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import summary

import fastev
from tests.readers import python, scalars, values
from tests.summaries.decoding import decoded

IMAGE = np.zeros((3, 8, 8))
HUGE = torch.zeros((), dtype=torch.bfloat16).expand(1, 3, 2**20, 2**20)
LOOP = {}
LOOP["self"] = LOOP

BAD = [
    (lambda w: w.add_image("T", np.zeros((8, 8, 3))), r'\(8, 8, 3\).*dataformats="HWC"'),
    (lambda w: w.add_image("T", np.zeros((8, 8))), 'dataformats="HW"'),
    (lambda w: w.add_image("T", IMAGE[None]), 'dataformats="NCHW"'),
    (lambda w: w.add_image("T", IMAGE, dataformats="CHH"), "'CHH'"),
    (lambda w: w.add_image("T", np.zeros((3, 0, 8))), "at least one pixel"),
    (lambda w: w.add_image("T", "cat.png"), "real numbers.*cat.png"),
    (lambda w: w.add_image("T", torch.zeros(3, 8, 8, device="meta")), "meta tensor"),
    (lambda w: w.add_image("T", IMAGE, "first"), "step must be an integer"),
    (lambda w: w.add_images("T", np.zeros((2, 16, 8, 8))), "add_feature_maps"),
    (lambda w: w.add_images("T", IMAGE[None], columns=0), "columns must be a positive"),
    (lambda w: w.add_images("T", IMAGE[None], captions=["a", "b"]), "expected 1 captions, got 2"),
    (lambda w: w.add_images("T", IMAGE[None], captions=["a" * 501]), "500 characters"),
    (lambda w: w.add_images("T", [IMAGE, IMAGE[:, :4]]), "shape"),
    (lambda w: w.add_images("T", HUGE), "2 GiB"),
    (lambda w: w.add_images("T", np.zeros((50_000, 1, 1, 1)), captions=["a"] * 50_000), "2 GiB"),
    (lambda w: w.add_image_with_boxes("T", IMAGE, [[0, 0, 1]]), "xmin, ymin, xmax, ymax"),
    (lambda w: w.add_image_with_boxes("T", IMAGE, [[0, 0, 1, np.nan]]), "finite"),
    (lambda w: w.add_image_with_boxes("T", IMAGE, [0, 0, 1, 1], labels=[]), "expected 1 labels"),
    (lambda w: w.add_image_with_boxes("T", IMAGE, [], rescale=0), "rescale must be a positive"),
    (lambda w: w.add_image_with_boxes("T", IMAGE, [], rescale=1e300), "2 GiB"),
    (lambda w: w.add_feature_maps("T", torch.zeros(2, 10)), r"\(C, H, W\).*\(2, 10\)"),
    (lambda w: w.add_figure("T", IMAGE), "matplotlib Figure"),
    (lambda w: w.add_video("T", IMAGE[None]), r"\(N, T, C, H, W\)"),
    (lambda w: w.add_video("T", IMAGE[None, None], fps=0), "fps must be a positive"),
    (lambda w: w.add_video("T", np.zeros((1, 1, 1, 1, 70000))), "65,535 pixels"),
    (lambda w: w.add_video("T", HUGE[None]), "2 GiB"),
    (lambda w: w.add_audio("T", np.zeros((3, 50))), r"stereo.*\(3, 50\)"),
    (lambda w: w.add_audio("T", [0, 20000]), "int16"),
    (lambda w: w.add_audio("T", [0.0], sample_rate=0.1), "sample_rate"),
    (lambda w: w.add_audio("T", HUGE), "2 GiB"),
    (lambda w: w.add_pr_curve("T", [0, 1], [-2.0, 3.0]), "-2 to 3; apply a sigmoid"),
    (lambda w: w.add_pr_curve("T", [0, 1], [np.nan, 1]), "nan"),
    (lambda w: w.add_pr_curve("T", [0, 7], [0.1, 0.2]), "labels must be 0 or 1"),
    (lambda w: w.add_pr_curve("T", [0, 1], np.eye(2)), "a label for each prediction"),
    (lambda w: w.add_pr_curve("T", [0, 1], [0, 1], weights=[1, 1, 1]), "weights must"),
    (lambda w: w.add_pr_curve("T", [0], [0], num_thresholds=10**9), "2 to 100,000"),
    (lambda w: w.add_pr_curve_raw("T", *[[1, 2]] * 5, [1]), "equally long"),
    (lambda w: w.add_mesh("T", np.zeros((1, 4, 2))), r"\(B, N, 3\)"),
    (lambda w: w.add_mesh("T", np.eye(3), faces=[[1, 2, 3]]), "goes up to 3"),
    (lambda w: w.add_mesh("T", np.eye(3), colors=[[1, 2, 3]]), "colors must match"),
    (lambda w: w.add_mesh("T", np.eye(3), config_dict={"a": object()}), "JSON"),
    (lambda w: w.add_mesh("T", HUGE), "2 GiB"),
    (lambda w: w.add_tensor("T", ["a"]), "expected numbers"),
    (lambda w: w.add_tensor("T", HUGE), "2 GiB"),
    (lambda w: w.add_tensor("T", np.broadcast_to(0.0, 2**28)), "2 GiB"),
    (lambda w: w.add_embedding(np.zeros(3), tag="T"), "a row of features"),
    (lambda w: w.add_embedding(np.eye(2), ["a"], tag="T"), "each of 2 points, got 1"),
    (lambda w: w.add_embedding(np.eye(1), [[1]], None, 0, "T", ["a", "b"]), "metadata_header"),
    (lambda w: w.add_embedding(np.eye(2), None, IMAGE[None], tag="T"), r"\(2, C, H, W\)"),
    (lambda w: w.add_scalars("T", [1, 2]), "mapping"),
    (lambda w: w.add_scalars("T", {"good": 1, "bad": [1, 2]}), "one number"),
    (lambda w: w.add_scalars("T", {"a/" * 500: 1}), "800 bytes"),
    (lambda w: w.add_hparams({"a": 1}, {"good": 1, "T": "best"}), "expected a number"),
    (lambda w: w.add_hparams([1], {}), "'hparams'.*mapping"),
    (lambda w: w.add_hparams({"a/b": 1, "a": {"b": 2}}, {}), "'hparams'.*two entries named 'a/b'"),
    (lambda w: w.add_hparams(LOOP, {}), "'hparams'.*contains itself"),
    (lambda w: w.add_hparams({}, {}, {"a": [1]}), "'hparams'.*not in hparam_dict"),
    (lambda w: w.add_custom_scalars({"c": {"T": ["a", "b"]}}), "Multiline"),
    (lambda w: w.add_custom_scalars_marginchart(["a"], title="T"), "value, lower, upper"),
    (lambda w: w.add_graph(len), "'graph'.*torch.nn.Module"),
    (lambda w: w.add_graph(torch.nn.Linear(2, 2)), "'graph'.*input_to_model takes"),
    (lambda w: w.add_onnx_graph(__file__), "'graph'.*not hold an ONNX model"),
    (lambda w: w.add_onnx_graph(torch.nn.ReLU()), "'graph'.*expected an ONNX model"),
    (lambda w: w.file_writer.add_summary(Event()), "'summary'.*expected a Summary"),
    (lambda w: w.file_writer.add_event(b"\xff"), "'event'.*serialised Event"),
]


@pytest.mark.parametrize(("call", "message"), BAD)
def test_bad_input_raises_at_the_call_and_costs_nothing_else(tmp_path, call, message):
    with fastev.SummaryWriter(tmp_path) as writer:
        writer.add_scalar("s", 1.0, 1)
        with pytest.raises((TypeError, ValueError), match=message) as caught:
            call(writer)
        writer.add_scalar("s", 2.0, 2)
        writer.add_histogram("T", [1.0])  # The failed call has not claimed the tag.
    assert message.startswith("'") or "'T'" in str(caught.value)
    assert scalars(tmp_path) == {"s": [(1, 1.0), (2, 2.0)]}
    assert set(values(tmp_path)) == {"s", "T"} and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda w: w.add_image("t", IMAGE), "image"),
        (lambda w: w.add_audio("t", [0.0]), "audio"),
        (lambda w: w.add_pr_curve("t", [1], [1]), "PR curve"),
        (lambda w: w.add_tensor("t", [1]), "tensor"),
        (lambda w: w.file_writer.add_summary(summary.histogram("t", IMAGE, 2)), "histogram"),
    ],
)
def test_one_tag_for_two_kinds_warns(tmp_path, call, kind):
    with fastev.SummaryWriter(tmp_path) as writer:
        writer.add_scalar("t", 1.0)
        writer.file_writer.add_summary(summary.scalar("t", 1.0, new_style=True))
        with pytest.warns(UserWarning, match=f"'t' is used for both scalar and {kind}"):
            call(writer)


def log_arrays(writer, data):
    """Log views of a (2, 3, n, n) array of values from 0 to 1, with every method that takes any."""
    writer.add_image("image", data[0])
    writer.add_images("images", data, normalize=True, captions=data[:, 0, 0, 0])
    writer.add_image_with_boxes("boxes", data[0], data[0, 0, :2, :4])
    writer.add_feature_maps("maps", data)
    writer.add_video("video", data[None])
    writer.add_audio("audio", data.reshape(2, -1))
    writer.add_pr_curve("curve", data[0], data[1], weights=data[0])
    writer.add_pr_curve_raw("raw", *data.reshape(6, -1))
    writer.add_mesh("mesh", data.reshape(2, -1, 3), data.reshape(2, -1, 3))
    writer.add_tensor("tensor", data)
    writer.add_scalars("scalars", {"key": data[0, 0, 0, 0]})
    writer.add_embedding(data.reshape(2, -1), data[:, 0, 0, 0], data)


def contents(run):
    return decoded(run), {path.name: path.read_bytes() for path in run.glob("00000/*/*")}


@pytest.mark.parametrize(
    ("side", "backlog", "convert"),
    [
        (4, 2**28, np.array),
        (60, 2**28, np.array),
        (60, 20_000, np.array),
        (60, 2**28, lambda data: torch.tensor(data).bfloat16()),
        pytest.param(60, 2**28, lambda data: torch.tensor(data).cuda(), marks=pytest.mark.gpu),
    ],
    ids=["small", "large", "past the backlog", "bfloat16", "cuda"],
)
def test_values_are_logged_as_they_were_at_the_call(
    request, tmp_path, ours, side, backlog, convert
):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    clean = (np.random.default_rng(4).integers(0, 5, (2, 3, side, side)) / 4).astype(np.float32)
    with fastev.SummaryWriter(tmp_path / "run", max_pending_bytes=backlog) as writer:
        log_arrays(writer, data := convert(clean))
        data[...] = 0
    np.testing.assert_equal(
        contents(tmp_path / "run"), contents(ours(lambda w: log_arrays(w, clean)))
    )


def test_numpy_input_needs_no_framework_and_the_background_imports_nothing(tmp_path):
    script = """
import sys, threading
sys.modules.update(dict.fromkeys(["torch", "tensorboard", "matplotlib"]))
import numpy as np
import fastev
assert not {"PIL", "fastev._proto.plugins_pb2", "fastev._proto.graph_pb2"} & set(sys.modules)

def audit(event, args):
    if event == "import" and threading.current_thread() is not threading.main_thread():
        print(args[0])

sys.addaudithook(audit)
with fastev.SummaryWriter(sys.argv[1]) as writer:
    log_arrays(writer, np.linspace(0, 1, 600).reshape(2, 3, 10, 10))
    writer.add_hparams({"a": 1}, {"b": 2}, run_name=".")
    writer.add_custom_scalars_multilinechart(["b"])
"""
    done = python(inspect.getsource(log_arrays) + script, tmp_path)
    assert (done.stdout, done.stderr) == ("", "")
    assert len(values(tmp_path)) == 15


def test_without_pillow_only_pictures_fail_and_name_the_extra(tmp_path):
    script = """
        import sys
        sys.modules["PIL"] = None
        import fastev
        with fastev.SummaryWriter(sys.argv[1]) as writer:
            writer.add_audio("audio", [0.0])
            writer.add_embedding([[1.0]])
            for call in (writer.add_image, lambda _, x: writer.add_embedding([[1]], None, [x])):
                try:
                    call("t", [[[0]]])
                except ImportError as error:
                    print(error)
    """
    assert python(script, tmp_path).stdout.count("`media` extra") == 2
    assert list(values(tmp_path)) == ["audio"]
