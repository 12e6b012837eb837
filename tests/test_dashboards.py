"""What a real TensorBoard serves to each dashboard, with each of its loaders."""

import io
import json
import runpy
import urllib.parse
import wave

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image
from tensorboard.compat.proto.graph_pb2 import GraphDef

import fastev
from tests.readers import ROOT
from tests.tensorboard_server import serve

RUN = "everything"
AWKWARD = '../a&b #1 + "c"\t%41 损失 (tfevents'
PLUGINS = ["scalars", "custom_scalars", "histograms", "distributions", "images", "audio", "text"]
PLUGINS += ["graphs", "pr_curves", "hparams", "mesh", "projector", "timeseries"]


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    runpy.run_path(str(ROOT / "examples/everything.py"))["main"](root / RUN)
    with fastev.SummaryWriter(root / "awkward") as writer:
        writer.add_scalar(AWKWARD, 1.0)
        writer.add_custom_scalars_multilinechart([AWKWARD], AWKWARD)
        writer.add_scalars("group", {AWKWARD: 2.0})
        writer.add_hparams({AWKWARD: [1], "residual": False}, {"f1": 0.5}, run_name=AWKWARD)
    for tag in ("first", AWKWARD):
        with fastev.SummaryWriter(root / "points") as writer:
            writer.add_embedding([[1, 2], [3, 4]], [AWKWARD, ""], tag=tag)
    for purge_step, steps, value in [(None, range(10), 0.0), (5, range(5, 8), 1.0)]:
        with fastev.SummaryWriter(root / "resumed", purge_step=purge_step) as writer:
            for step in steps:
                writer.add_scalar("plain", value, step)
                writer.add_scalars("in", {"group": value}, step)
    return root


@pytest.fixture(scope="module", params=[True, False], ids=["rust", "python"])
def server(request, logdir):
    with serve(logdir, request.param) as running:
        running.wait("/data/plugins_listing", lambda got: all(got[p]["enabled"] for p in PLUGINS))
        for run, tag, last in [
            ("resumed", "plain", [7, 1.0]),
            ("resumed/in_group", "in", [7, 1.0]),
        ]:
            path = "/data/plugin/scalars/scalars"
            running.wait(path, lambda got, last=last: got[-1][1:] == last, run=run, tag=tag)
        running.wait("/data/runs", lambda got: len(got) == 10)
        running.wait("/data/plugin/scalars/tags", lambda got: sum(map(bool, got.values())) == 8)
        running.wait("/data/plugin/mesh/tags", lambda got: got.get(RUN))  # The last to be logged.
        yield running


@pytest.fixture
def get(server):
    return lambda route, run=RUN, **params: server.get(f"/data/plugin/{route}", run=run, **params)


def curve(get, tag, run=RUN):
    return [(step, value) for _, step, value in get("scalars/scalars", run, tag=tag)]


def test_scalars(get):
    steps, losses = zip(*curve(get, "loss/mean"), strict=True)
    assert steps == tuple(range(60)) and losses[0] == pytest.approx(np.log(10), rel=0.1)
    assert [step for step, _ in curve(get, "norm", f"{RUN}/norm_stem")] == list(range(0, 60, 5))
    assert curve(get, AWKWARD, "awkward") == [(0, 1.0)]
    [run] = [run for run in get("scalars/tags") if run.startswith("awkward/group")]
    assert curve(get, "group", run) == [(0, 2.0)]


def test_a_resumed_run_is_one_curve(get):
    expected = [(step, float(step >= 5)) for step in range(8)]
    assert curve(get, "plain", "resumed") == curve(get, "in", "resumed/in_group") == expected


def test_custom_scalars(get):
    layout = {each["title"]: each["chart"] for each in get("custom_scalars/layout")["category"]}
    lines, band = layout["Loss"]
    assert lines["multiline"]["tag"] == ["loss/mean", "loss/median"]
    assert list(band["margin"]["series"][0].values()) == ["loss/median", "loss/low", "loss/high"]
    [pattern] = layout[AWKWARD][0]["multiline"]["tag"]
    assert list(get("custom_scalars/scalars", "awkward", tag=pattern)["tag_to_events"]) == [AWKWARD]


def test_histograms_and_distributions(get):
    histograms = get("histograms/histograms", tag="head/weight")
    assert [sum(row[2] for row in rows) for _, _, rows in histograms] == [2560] * 12
    quantiles = [value for _, value in get("distributions/distributions", tag="head/weight")[0][2]]
    assert quantiles == sorted(quantiles) and quantiles[-1] == pytest.approx(1 / 16, abs=0.011)


def test_images_and_video(server, get):
    def image(tag):
        [about] = get("images/images", tag=tag)
        served = server.get(f"/data/plugin/images/individualImage?{about['query']}")
        return Image.open(io.BytesIO(served))

    photo = load_sample_image("flower.jpg")[::2, ::2]
    assert np.array_equal(image("media/photo"), photo)
    assert image("media/boxes").getpixel((150, 40)) == (255, 0, 0)
    assert (image("media/pan").n_frames, image("media/pan").size) == (10, (128, 128))
    assert image("digits/stem").size == (35, 35)
    assert image("digits/confusion").size == (400, 300)
    assert image("digits/misread").width == 5 * 72


def test_audio(server, get):
    [about] = get("audio/audio", tag="fifth")
    served = server.get(f"/data/plugin/audio/individualAudio?{about['query']}")
    with wave.open(io.BytesIO(served)) as file:
        assert (file.getnchannels(), file.getframerate(), file.getnframes()) == (2, 8000, 16000)
        channels = np.frombuffer(file.readframes(8000), np.int16).reshape(-1, 2).T
    assert np.abs(np.fft.rfft(channels)).argmax(1).tolist() == [440, 660]


def test_text(get):
    [(_, accuracy)] = curve(get, "accuracy")
    [entry] = get("text/text", tag="report/text_summary")
    assert f"<strong>{accuracy:.1%}</strong> of 597" in entry["text"]


def test_graph(get):
    nodes = {node.name: node for node in text_format.Parse(get("graphs/graph"), GraphDef()).node}
    sources = [f"Classifier/Sequential[{part}]/ReLU[1]/relu" for part in ("stem", "block")]
    assert nodes["Classifier/add"].input == sources
    [shape] = nodes["Classifier/add"].attr["_output_shapes"].list.shape
    assert [dim.size for dim in shape.dim] == [4, 16, 8, 8]


def test_onnx_graph(get):
    graph = text_format.Parse(get("graphs/graph", f"{RUN}/onnx"), GraphDef())
    edges = {node.op: node.input for node in graph.node if node.input}
    assert edges == {"MatMul": ["x", "weight"], "Softmax": ["logits"], "Output": ["scores"]}


def test_time_series(get):
    tags = get("timeseries/tags")
    assert "loss/mean" in tags["scalars"]["runTagInfo"][RUN]
    assert tags["histograms"]["runTagInfo"][RUN] == ["head/weight"]
    assert len(tags["images"]["tagRunSampledInfo"]) == 6


def test_pr_curve(get):
    [entry] = get("pr_curves/pr_curves", tag="eights")[RUN]
    eights = (load_digits().target[1200:] == 8).sum()
    assert (entry["true_positives"][0], entry["false_positives"][0]) == (eights, 597 - eights)
    assert entry["recall"][0] == 1 and entry["precision"][0] == pytest.approx(eights / 597)


def test_hparams_show_the_union_of_their_columns(get):
    experiment = get("hparams/experiment", request="{}")
    columns = {info["name"]: info["type"] for info in experiment["hparamInfos"]}
    assert columns == {
        "optimizer/name": "DATA_TYPE_STRING",
        "optimizer/lr": "DATA_TYPE_FLOAT64",
        "residual": "DATA_TYPE_BOOL",
        AWKWARD: "DATA_TYPE_STRING",
    }
    query = json.dumps({"allowedStatuses": ["STATUS_SUCCESS"], "sliceSize": 10})
    other, main = get("hparams/session_groups", request=query)["sessionGroups"]
    assert main["name"] == RUN
    assert main["hparams"] == {"optimizer/name": "Adam", "optimizer/lr": 0.01, "residual": True}
    assert other["hparams"] == {AWKWARD: "[1]", "residual": False}
    metrics = [{m["name"]["tag"]: m["value"] for m in row["metricValues"]} for row in (other, main)]
    assert metrics[0] == {"f1": 0.5} and metrics[1]["accuracy"] == curve(get, "accuracy")[0][1]


def test_mesh(get):
    parts = {part["content_type"]: part for part in get("mesh/meshes", tag="tetrahedron")}
    assert [parts[kind]["data_shape"] for kind in (1, 2, 3)] == [[1, 4, 3]] * 3

    def data(kind, dtype):
        served = get("mesh/data", tag="tetrahedron", content_type=kind, step=0, sample=0)
        return np.frombuffer(served, dtype).tolist()[:6]

    assert data("VERTEX", np.float32) == [0, 0, 1, 0, 1, -1]
    assert data("FACE", np.int32) == [0, 1, 2, 0, 3, 1]
    assert data("COLOR", np.uint8) == [255, 255, 255, 255, 0, 0]


def test_projector(get):
    digits = load_digits()
    [entry] = get("projector/info")["embeddings"]
    name = entry["tensorName"]
    logits = np.frombuffer(get("projector/tensor", name=name), np.float32).reshape(597, 10)
    labels = np.array(get("projector/metadata", name=name).split(), int)
    assert np.array_equal(labels, digits.target[1200:])
    assert np.mean(logits.argmax(1) == labels) == pytest.approx(curve(get, "accuracy")[0][1])
    sprite = np.asarray(Image.open(io.BytesIO(get("projector/sprite_image", name=name))))
    assert np.array_equal(sprite[8:16, :8, 0], (digits.images[1225] / 16 * 255).astype(np.uint8))


def test_a_run_of_only_embeddings_from_two_writers(server, get):
    entries = get("projector/info", "points")["embeddings"]
    assert len(entries) == 2
    for entry in entries:
        # The front end leaves the name to the browser, which quotes only what cannot be in a URL.
        name = urllib.parse.quote(entry["tensorName"], safe="&#+%/:")
        served = server.get(f"/data/plugin/projector/tensor?run=points&name={name}")
        assert np.frombuffer(served, np.float32).tolist() == [1, 2, 3, 4]
        labels = get("projector/metadata", "points", name=entry["tensorName"]).decode()
        assert labels.splitlines() == [AWKWARD.replace("\t", "\\t"), '""']
