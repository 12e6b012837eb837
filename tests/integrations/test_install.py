"""`fastev.install()`, which lasts for the process, and the stand-in for tensorboardX's writer."""

import inspect
import io
import json
import pickle

import numpy as np
import pytest
import tensorboardX
from matplotlib.figure import Figure
from PIL import Image, ImageSequence
from tensorboard.compat.proto.graph_pb2 import GraphDef

from fastev.integrations._tensorboardx import SummaryWriter as StandIn
from tests.integrations.programs import launch, launch_without_tensorboard, written_by
from tests.readers import event_files, events, histograms, occupied, scalars, values

USE_ALL_NAMES = """
import torch.utils.tensorboard, torch.utils.tensorboard.writer, tensorboardX, tensorboardX.writer
from torch.utils import tensorboard
assert tensorboard.SummaryWriter is tensorboard.writer.SummaryWriter is fastev.SummaryWriter
assert tensorboardX.SummaryWriter is tensorboardX.writer.SummaryWriter
tensorboard.SummaryWriter(log_dir="torch").add_scalar("a b", 1, 2)
tensorboardX.SummaryWriter(logdir="x").add_scalar("a b", 1, 2)
"""
BEFORE = """
import sys, fastev
fastev.install()
fastev.install()
assert not {"torch", "tensorboard", "tensorboardX"} & set(sys.modules)
"""


def assert_logged_through_fastev(root):
    assert written_by(root / "torch") == written_by(root / "x") == {"fastev"}
    assert scalars(root / "torch") == {"a b": [(2, 1.0)]}
    assert scalars(root / "x") == {"a_b": [(2, 1.0)]}


def test_before_the_imports(tmp_path):
    the_rest_stays = """
import inspect
from torch.utils.tensorboard.summary import hparams
assert "class FileWriter" in inspect.getsource(tensorboard.FileWriter)
tensorboardX.GlobalSummaryWriter("global").add_scalar("n", 5)
"""
    launch("-c", BEFORE + USE_ALL_NAMES + the_rest_stays, cwd=tmp_path)
    assert_logged_through_fastev(tmp_path)
    assert written_by(tmp_path / "global") == {"fastev"}


def test_after_the_imports(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch.utils.tensorboard import SummaryWriter\n"
        "class Mine(SummaryWriter):\n"
        "    def __init__(self): SummaryWriter.__init__(self, 'mine')\n"
    )
    after = """
import fastev, mine, tensorboardX
from torch.utils.tensorboard import SummaryWriter
fastev.install()
assert SummaryWriter is fastev.SummaryWriter
with mine.Mine() as writer:
    writer.add_scalar("old", 3, 4)
"""
    launch("-c", after + USE_ALL_NAMES, cwd=tmp_path, warm=True)
    assert_logged_through_fastev(tmp_path)
    assert scalars(tmp_path / "mine") == {"old": [(4, 3.0)]}


def test_where_neither_package_is_installed(tmp_path):
    absent = "import importlib.util as u\nassert not u.find_spec('tensorboard')\n"
    launch_without_tensorboard("-c", absent + BEFORE + USE_ALL_NAMES, cwd=tmp_path)
    assert_logged_through_fastev(tmp_path)


def test_every_method_has_tensorboardxs_parameters():
    def positional(method):
        parameters = inspect.signature(method).parameters.values()
        return [
            (p.name, None if p.name == "comet_config" else p.default)
            for p in parameters
            if p.kind is p.POSITIONAL_OR_KEYWORD
        ]

    for name, method in inspect.getmembers(tensorboardX.SummaryWriter, inspect.isfunction):
        if name in ("__init__", "_get_file_writer") or not name.startswith("_"):
            assert positional(getattr(StandIn, name)) == positional(method), name


@pytest.fixture
def both(tmp_path):
    """Gives the runs that some calls make with tensorboardX's writer and with the stand-in."""

    def make(calls):
        runs = [tmp_path / "stock", tmp_path / "ours"]
        for kind, run in zip([tensorboardX.SummaryWriter, StandIn], runs, strict=True):
            with kind(logdir=str(run)) as writer:
                calls(writer)
        return runs

    return make


def frames(value):
    image = Image.open(io.BytesIO(value.image.encoded_image_string))
    return np.array([frame.convert("RGB") for frame in ImageSequence.Iterator(image)])


def test_scalars_histograms_and_their_tags(both):
    def calls(writer):
        writer.add_scalar("/top 1 (%)/损失", 0.5, 1)
        writer.add_scalar("named", 2, 3, 100.0, "A name", "A description")
        writer.add_histogram("a weight", np.arange(10.0), 2)
        writer.add_text("some text", "hello", 1)

    stock, ours = both(calls)
    assert set(values(ours)) == set(values(stock))
    assert scalars(ours) == scalars(stock) != {}
    assert values(ours)["named"] == values(stock)["named"]
    assert occupied(histograms(ours)["a_weight"][0][1]) == occupied(
        histograms(stock)["a_weight"][0][1]
    )


def test_use_metadata(both):
    def calls(writer):
        with writer.use_metadata(global_step=7, walltime=100.0):
            writer.add_scalar("a", 1.0)
            writer.add_scalar("b", 1.0, 8)
            writer.add_text("c", "text", walltime=200.0)
            writer.add_histogram("d", np.arange(3.0), None)
        writer.add_scalar("e", 1.0, walltime=300.0)

    stock, ours = (
        [(e.summary.value[0].tag, e.step, e.wall_time) for e in events(run) if e.summary.value]
        for run in both(calls)
    )
    assert ours == stock
    assert [step for _, step, _ in ours] == [7, 8, 7, 7, 0]


def test_sub_runs_and_their_export(both):
    def calls(writer):
        writer.add_scalars("loss/all", {"train": 1.0, "test set": np.float32(2)}, 3, 100.0)
        writer.add_scalars("loss/all", {"train": 0.5}, 4, 101.0)
        writer.add_hparams({"lr": 0.1}, {"best loss": 0.5}, "trial", 9)
        writer.export_scalars_to_json(f"{writer.logdir}/all.json")

    def content(root):
        runs = {file.parent for file in root.glob("*/**/*tfevents*")}
        exported = json.loads((root / "all.json").read_text().replace(str(root), ""))
        return {str(run.relative_to(root)): scalars(run) for run in runs}, exported

    stock, ours = map(content, both(calls))
    assert ours == stock
    assert set(ours[0]) == {"loss/all/train", "loss/all/test set", "trial"}


def test_images(both):
    images = np.random.default_rng(0).integers(256, size=(2, 20, 30, 3), dtype=np.uint8)

    def calls(writer):
        writer.add_image("one image", images[0], 1, None, "HWC")
        writer.add_images("a list", list(images), 1, dataformats="HWC")
        writer.add_image_with_boxes("a box", images[0], np.array([[2, 3, 9, 9]]), 1, None, "HWC")
        writer.add_figure("a figure", Figure((1, 1)), 1)

    stock, ours = map(values, both(calls))
    assert set(ours) == set(stock) == {"one_image", "a_list", "a box", "a_figure"}
    for tag, ((_, value),) in stock.items():
        assert np.array_equal(frames(ours[tag][0][1]), frames(value)), tag


def test_a_meshs_tags(both):
    points = np.ones((1, 4, 3))
    stock, ours = map(values, both(lambda w: w.add_mesh("a m", points, points, points.astype(int))))
    assert set(ours) == set(stock) == {"a m_1", "a m_2", "a m_3"}


def test_its_file_writers(both):
    found = []

    def calls(writer):
        writer.add_scalars("loss", {"train": 1.0})
        writer.flush()
        for folder, each in writer.all_writers.items():
            name = each.event_writer._ev_writer._file_name
            assert [str(file) for file in event_files(folder)] == [name]
        found.append([folder.removeprefix(writer.logdir) for folder in writer.all_writers])

    both(calls)
    assert found == [["", "/loss/train"]] * 2


def test_a_videos_axes(tmp_path):
    video = np.random.default_rng(0).integers(2, size=(1, 3, 4, 5, 3), dtype=np.uint8) * 255
    with StandIn(tmp_path) as writer:
        writer.add_video("a clip", video, 1, dataformats="NTHWC")
        with pytest.raises(ValueError, match=r"'a clip'.*five axes"):
            writer.add_video("a clip", video[0], 1, dataformats="THWC")
    assert np.array_equal(frames(values(tmp_path)["a_clip"][0][1]), video[0])


def test_an_openvino_graph(both, tmp_path):
    (tmp_path / "net.xml").write_text(
        '<net><layers><layer id="0" name="in" type="Parameter"/><layer id="1" name="act" '
        'type="ReLU"/></layers><edges><edge from-layer="0" to-layer="1"/></edges></net>'
    )
    stock, ours = (
        {(node.name, *node.input) for node in GraphDef.FromString(events(run)[-1].graph_def).node}
        for run in both(lambda writer: writer.add_openvino_graph(str(tmp_path / "net.xml")))
    )
    assert ours == stock | {("in",)}


def test_write_to_disk_false_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with StandIn("run", write_to_disk=False) as writer:
        for each in (writer, pickle.loads(pickle.dumps(writer))):
            each.add_scalars("a", {"b": 1.0}, 1)
            each.add_embedding(np.ones((2, 2)))
            each.close()
    assert (writer.logdir, list(writer.scalar_dict)) == ("run", ["run/a/b"])
    assert not list(tmp_path.iterdir())


def test_comet_is_said_to_be_left_out(tmp_path):
    with pytest.warns(UserWarning, match="comet_config has no effect"):
        StandIn(log_dir=tmp_path, comet_config={"disabled": False})
