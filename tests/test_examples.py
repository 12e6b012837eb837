"""The examples log what they promise, without tensorboard, tensorboardX or TensorFlow."""

import json
import re

import pytest

from tests.integrations.programs import launch_without_tensorboard
from tests.readers import ROOT, events, histograms, scalars, values

NAMES = ["classifier", "profiled_losses", "feature_maps", "keras_nested", "jax_trees"]
IN_TURN = "import runpy, sys\nfor path in sys.argv[1:]: runpy.run_path(path, run_name='__main__')"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The directory that each example tells its user to open. One process saves on imports."""
    folder = tmp_path_factory.mktemp("examples")
    (folder / "runs/classifier").mkdir(parents=True)
    scripts = [ROOT / "examples" / f"{name}.py" for name in NAMES]
    done = launch_without_tensorboard("-c", IN_TURN, *scripts, cwd=folder, warm=True)
    assert "fastev:" not in done.stderr
    printed = re.findall(r"^tensorboard --logdir (.*)$", done.stdout, re.M)
    return {name: folder / path for name, path in zip(NAMES, printed, strict=True)}


def images(run):
    last = {tag: points[-1][1] for tag, points in values(run).items()}
    return {tag: value.image for tag, value in last.items() if value.HasField("image")}


def test_classifier(runs):
    run = runs["classifier"]
    assert run.name == "classifier_1"
    curves = scalars(run)
    for name in ("loss", "accuracy"):
        assert [step for step, _ in curves[f"batch/{name}"]] == list(range(150))
        assert [step for step, _ in curves[f"epoch/{name}"]] == list(range(5))
    assert 0.8 < curves["epoch/accuracy"][-1][1] < 1
    assert any(event.graph_def for event in events(run))
    assert set(images(run)) == {"inputs", "misclassified"}
    parameters = ["0.weight", "0.bias", "4.weight", "4.bias"]
    assert set(histograms(run)) == {f"{k}/{p}" for k in ("weights", "grads") for p in parameters}


def test_profiled_losses(runs):
    run = runs["profiled_losses"]
    assert re.fullmatch(r"\d{8}-\d{6}", run.name)
    curves = scalars(run)
    for tag in ("loss/reconstruction", "loss/sparsity"):
        assert [step for step, _ in curves[tag]] == list(range(5))
    assert curves["loss/reconstruction"][-1][1] < curves["loss/reconstruction"][0][1]
    assert [step for step, _ in curves["profile/step_time_ms"]] == [7, 8, 9, 17, 18, 19]
    traces = [json.loads(file.read_text()) for file in run.glob("*.pt.trace.json")]
    assert [any(e["name"] == "aten::addmm" for e in t["traceEvents"]) for t in traces] == [True] * 2


def test_feature_maps(runs):
    found = images(runs["feature_maps"])
    assert set(found) == {"input", "conv2.0"}
    assert found["conv2.0"].height * found["conv2.0"].width >= 16 * 50 * 77


def test_keras_nested(runs):
    root = runs["keras_nested"]
    assert len(histograms(root / "train")) == len(images(root / "train")) == 14
    (_, first), *_, (_, last) = scalars(root / "validation")["epoch_loss"]
    assert last < first


def test_jax_trees(runs):
    run = runs["jax_trees"]
    assert scalars(run)["train/accuracy"][-1][1] > 0.9
    trees = ["weights", "grads", "adam/0/mu", "adam/0/nu"]
    leaves = ["hidden/w", "hidden/b", "output/w", "output/b"]
    assert set(histograms(run)) == {f"{t}/{leaf}" for t in trees for leaf in leaves} | {
        "adam/0/count"
    }
