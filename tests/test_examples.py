"""The examples run as a user runs them, and log what they promise."""

import json
import re

from tests.integrations.programs import launch, launch_without_tensorboard
from tests.readers import ROOT, events, histograms, scalars, values


def run_example(name, folder, how=launch):
    """The directory that the example tells its user to open."""
    done = how(ROOT / "examples" / name, cwd=folder)
    assert "fastev:" not in done.stderr
    return folder / done.stdout.splitlines()[-1].removeprefix("tensorboard --logdir ")


def images(run):
    last = {tag: points[-1][1] for tag, points in values(run).items()}
    return {tag: value.image for tag, value in last.items() if value.HasField("image")}


def test_classifier(tmp_path):
    (tmp_path / "runs/classifier").mkdir(parents=True)
    run = run_example("classifier.py", tmp_path)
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


def test_profiled_losses(tmp_path):
    run = run_example("profiled_losses.py", tmp_path)
    assert re.fullmatch(r"\d{8}-\d{6}", run.name)
    curves = scalars(run)
    for tag in ("loss/reconstruction", "loss/sparsity"):
        assert [step for step, _ in curves[tag]] == list(range(5))
    assert curves["loss/reconstruction"][-1][1] < curves["loss/reconstruction"][0][1]
    assert [step for step, _ in curves["profile/step_time_ms"]] == [7, 8, 9, 17, 18, 19]
    traces = [json.loads(file.read_text()) for file in run.glob("*.pt.trace.json")]
    assert [any(e["name"] == "aten::addmm" for e in t["traceEvents"]) for t in traces] == [True] * 2


def test_feature_maps(tmp_path):
    found = images(run_example("feature_maps.py", tmp_path))
    assert set(found) == {"input", "conv2.0"}
    assert found["conv2.0"].height * found["conv2.0"].width >= 16 * 50 * 77


def test_keras_nested_needs_neither_tensorflow_nor_tensorboardx(tmp_path):
    root = run_example("keras_nested.py", tmp_path, launch_without_tensorboard)
    assert len(histograms(root / "train")) == len(images(root / "train")) == 14
    (_, first), *_, (_, last) = scalars(root / "validation")["epoch_loss"]
    assert last < first
