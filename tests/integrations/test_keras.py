"""The Keras callback on the backend that KERAS_BACKEND names, by default torch."""

import copy
import inspect
import io
import json
import re

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image
from tensorboard.util.tensor_util import make_ndarray

from examples.keras_nested import Forecaster, moving_squares
from fastev.integrations.keras import TensorBoard
from tests.integrations.programs import written_by
from tests.readers import histograms, values

BACKEND = keras.backend.backend()
X = np.random.default_rng(0).normal(size=(24, 4)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def small_model(optimizer="sgd", **options):
    stack = [layers.Dense(3, "tanh", name="hidden"), layers.Dense(1, name="out")]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, *callbacks, epochs=1, **options):
    return model.fit(X, Y, 8, epochs, verbose=0, callbacks=list(callbacks), **options)


def log_weights(model, log_dir, **options):
    """An epoch's end without the training, which is slow to compile."""
    callback = TensorBoard(log_dir, histogram_freq=1, **options)
    callback.set_model(model)
    callback.on_train_begin()
    callback.on_epoch_end(0)
    callback.on_train_end()


def curves(run):
    """Beside TensorFlow, the stock callback stores scalars as tensors."""
    return {
        tag: [
            (step, float(make_ndarray(v.tensor)) if v.HasField("tensor") else v.simple_value)
            for step, v in points
        ]
        for tag, points in values(run).items()
        if tag.startswith(("epoch_", "batch_", "evaluation_"))
    }


def assert_describes(proto, values):
    values = np.asarray(keras.ops.convert_to_numpy(values), np.float64).ravel()
    assert (proto.num, proto.min, proto.max) == (values.size, values.min(), values.max())
    assert list(proto.bucket[1:]) == np.histogram(values, proto.bucket_limit)[0].tolist()


def assert_weights(run, expected):
    found = histograms(run)
    assert set(found) == {f"{name}/histogram" for name in expected}
    for name, weight in expected.items():
        ((_, proto),) = found[f"{name}/histogram"]
        assert_describes(proto, weight)


def pixels(run, tag):
    ((_, value),) = values(run)[tag]
    return np.asarray(Image.open(io.BytesIO(value.image.encoded_image_string)).convert("L"))


def test_it_has_the_stock_arguments():
    def positional(callback):
        parameters = inspect.signature(callback.__init__).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert positional(TensorBoard) == positional(keras.callbacks.TensorBoard)


@pytest.mark.parametrize(("update_freq", "loss_scale"), [("epoch", 0), ("batch", 0), (2, 1)])
def test_runs_and_scalars_are_the_stock_callbacks(tmp_path, update_freq, loss_scale):
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 3, 0.5))
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if loss_scale else optimizer
    model = small_model(optimizer, metrics=["mae"])
    options = {"update_freq": update_freq, "write_steps_per_second": True}
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    both = [keras.callbacks.TensorBoard(stock, **options), TensorBoard(ours, **options)]
    fit(model, *both, epochs=3, initial_epoch=1, validation_data=(X[:8], Y[:8]))
    model.evaluate(X[8:16], Y[8:16], verbose=0, callbacks=both)
    assert sorted(path.name for path in ours.iterdir()) == ["train", "validation"]
    for run in ("train", "validation"):
        expected, found = curves(stock / run), curves(ours / run)
        assert {"epoch_loss", "epoch_mae"} <= set(found) == set(expected)
        for tag, points in found.items():
            if tag.endswith("steps_per_second"):
                assert all(speed > 0 for _, speed in points)
                points, expected[tag] = ([step for step, _ in p] for p in (points, expected[tag]))
            if BACKEND == "tensorflow" and update_freq == 2:
                # There the stock callback drops whatever it logs after an odd batch.
                assert set(points) >= set(expected[tag]), tag
            else:
                assert points == expected[tag], tag
        assert [step for step, _ in found["epoch_loss"]] == [1, 2]
        assert written_by(ours / run) == {"fastev"}
    graphs = [values(root / "train")["keras"][0][1] for root in (stock, ours)]
    assert graphs[0].metadata.plugin_data == graphs[1].metadata.plugin_data
    assert make_ndarray(graphs[0].tensor) == make_ndarray(graphs[1].tensor)


@pytest.mark.parametrize("update_freq", [1, 2])
@pytest.mark.parametrize("between", ["nothing", "compile", "new model", "moved directory"])
def test_batch_steps_go_on_from_initial_epoch(tmp_path, between, update_freq):
    model, run = small_model(), tmp_path / "first"
    fit(model, callback := TensorBoard(run, update_freq=update_freq), epochs=2)
    if between == "moved directory":  # All that another process would have.
        run = run.rename(tmp_path / "second")
    if between == "compile":
        model.compile("adam", "mse")
    elif between != "nothing":
        model, callback = small_model(), TensorBoard(run, update_freq=update_freq)
    fit(model, callback, epochs=4, initial_epoch=2)
    found = [step for step, _ in curves(run / "train")["batch_loss"]]
    assert found == list(range(update_freq, 13, update_freq))


@pytest.mark.parametrize("moved", [False, True])
def test_batch_steps_go_on_with_another_batch_size(tmp_path, moved):
    model, run = small_model(), tmp_path / "first"
    fit(model, TensorBoard(run, update_freq=1), epochs=2)
    run = run.rename(tmp_path / "second") if moved else run
    model.fit(X, Y, 24, 4, verbose=0, callbacks=[TensorBoard(run, update_freq=1)], initial_epoch=2)
    assert [step for step, _ in curves(run / "train")["batch_loss"]] == list(range(1, 9))


@pytest.mark.parametrize(("mark", "name"), [(",", "commas"), (";", "semicolons")])
def test_metadata_with_another_separator_is_said_to_need_tabs(tmp_path, mark, name):
    (tmp_path / "words.csv").write_text("word|share\ncat|0,5\ndog|0,5\n".replace("|", mark))
    model = keras.Sequential([keras.Input((1,)), layers.Embedding(2, 2)])
    with pytest.warns(UserWarning, match=f"separated by {name}.*must be a tab"):
        log_weights(model, tmp_path, embeddings_freq=1, embeddings_metadata="words.csv")


def test_every_weight_of_three_subclassed_sub_models(tmp_path):
    model = Forecaster()
    model.compile("sgd", "mse")
    callback = TensorBoard(tmp_path, histogram_freq=1, write_images=True)
    model.fit(*moving_squares(2), verbose=0, callbacks=[callback])
    expected = {}
    for index, name in enumerate(["first", "second"]):
        conv, cell = model.encoder.stages[index].layer, getattr(model.memory, name).cell
        for kind in ("kernel", "bias"):
            expected[f"encoder/{name}/conv/{kind}"] = getattr(conv, kind)
            expected[f"decoder/{name}/{kind}"] = getattr(getattr(model.decoder, name), kind)
        for kind in ("kernel", "recurrent_kernel", "bias"):
            expected[f"memory/{name}/{cell.name}/{kind}"] = getattr(cell, kind)
    assert len(expected) == len(model.weights)
    assert_weights(tmp_path / "train", expected)
    drawn = {tag for tag, ((_, v), *_) in values(tmp_path / "train").items() if v.HasField("image")}
    assert drawn == {f"{name}/image" for name in expected}


class Holder(keras.Model):
    """Applies its parts in turn."""

    def __init__(self, *parts, name=None):
        super().__init__(name=name)
        self.parts = list(parts)

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def dense(name):
    return layers.Dense(4, use_bias=False, name=name)


def test_same_named_layers_never_collide(tmp_path):
    a, b, c, d, e = (dense(name) for name in ["d", "d", "d", "d#1", "d"])
    model = Holder(Holder(a, name="left"), Holder(b, c, d, name="right"), Holder(e, name="left"))
    model(X)
    log_weights(model, tmp_path)
    places = {"left/d": a, "right/d": b, "right/d#1": c, "right/d#1#1": d, "left#1/d": e}
    assert_weights(tmp_path / "train", {f"{k}/kernel": v.kernel for k, v in places.items()})


def test_shared_layers_and_tied_weights_are_logged_once(tmp_path):
    shared, tied = dense("shared"), dense("tied")
    model = Holder(Holder(shared, name="a"), Holder(shared, tied, name="b"), tied)
    model.scales = [model.add_weight((2,), "uniform", name="scale") for _ in range(2)]
    model(X)
    borrower = Holder(name="borrower")
    borrower.kernel = shared.kernel
    outer = Holder(model, borrower)
    log_weights(outer, tmp_path)
    names = ["a/shared/kernel", "tied/kernel", "scale", "scale#1"]
    weights = [shared.kernel, tied.kernel, *model.scales]
    assert len(outer.weights) == len(weights)
    expected = {f"{model.name}/{name}": w for name, w in zip(names, weights, strict=True)}
    assert_weights(tmp_path / "train", expected)


def test_wrappers_cells_and_nested_functional_models(tmp_path):
    both = layers.Bidirectional(layers.GRU(2, return_sequences=True, name="gru"), name="both")
    cells = [layers.LSTMCell(2, name="cell"), layers.LSTMCell(2, name="cell")]
    stacked = layers.RNN(layers.StackedRNNCells(cells, name="stack"), name="rnn")
    norm, inputs = layers.BatchNormalization(name="norm"), keras.Input((3, 4))
    inner = keras.Model(inputs, norm(layers.Dropout(0.5)(stacked(both(inputs)))), name="inner")
    model = keras.Sequential([keras.Input((3, 4)), inner])
    model.compile("adam", "mse", metrics=["mae"])
    log_weights(model, tmp_path)
    owners = {
        "both/forward_gru/gru_cell": both.forward_layer.cell,
        "both/backward_gru/gru_cell": both.backward_layer.cell,
        "rnn/stack/cell": cells[0],
        "rnn/stack/cell#1": cells[1],
        "norm": norm,
    }
    expected = {f"inner/{k}/{w.name}": w for k, owner in owners.items() for w in owner.weights}
    assert len(expected) == len(model.weights)
    assert_weights(tmp_path / "train", expected)


def test_narrow_and_half_precision_weights_keep_their_shape(tmp_path):
    model = Holder()
    narrow = np.random.default_rng(0).normal(0.97, 0.002, 1000)
    model.add_weight((1000,), "zeros", name="narrow").assign(narrow)
    model.add_weight((2,), "zeros", "bfloat16", name="half").assign(np.array([2.0**-30, 2.0**17]))
    log_weights(model, tmp_path)
    found = {tag: points[0][1] for tag, points in histograms(tmp_path / "train").items()}
    assert_describes(found["narrow/histogram"], narrow.astype("float32"))
    assert np.count_nonzero(found["narrow/histogram"].bucket) > 10
    assert (found["half/histogram"].min, found["half/histogram"].max) == (2.0**-30, 2.0**17)


def test_kernels_and_biases_are_drawn(tmp_path):
    model = Holder()
    kernel = np.zeros((2, 2, 2, 3))
    kernel[0, 1, 1, 2], kernel[1, 0, 0, 1] = 4, -2
    given = {"kernel": kernel, "bias": np.array([-1, 0, 0.5, np.nan]), "tall": np.ones((5000, 2))}
    for name, array in given.items():
        model.add_weight(array.shape, "zeros", name=name).assign(array)
    log_weights(model, tmp_path, write_images=True)
    o = 128
    assert pixels(tmp_path / "train", "bias/image").tolist() == [[0, o, 191, o]]
    assert pixels(tmp_path / "train", "kernel/image").tolist() == [
        [o, o, 0, o, o, 0, o, o],
        [o, o, 0, 64, o, 0, o, o],
        [0, 0, 0, 0, 0, 0, 0, 0],
        [o, o, 0, o, o, 0, o, 255],
        [o, o, 0, o, o, 0, o, o],
    ]
    assert pixels(tmp_path / "train", "tall/image").shape == (2, 4096)


def test_histogram_freq_and_write_graph(tmp_path):
    fit(small_model(), TensorBoard(tmp_path, histogram_freq=2, write_graph=False), epochs=4)
    assert [step for step, _ in histograms(tmp_path / "train")["out/bias/histogram"]] == [0, 2]
    assert "keras" not in values(tmp_path / "train")
    assert not (tmp_path / "validation").exists()


def test_a_copy_serves_a_loop_of_the_users_own(tmp_path):
    callback = copy.deepcopy(TensorBoard("unused"))
    callback.log_dir = str(tmp_path)
    callback.set_model(keras.Sequential([keras.Input((4,)), layers.ReLU()]))
    callback.on_epoch_end(3, {"loss": 1.0, "val_loss": 2.0})
    callback.on_train_end()
    assert set(values(tmp_path / "train")) == {"keras", "epoch_loss"}
    assert curves(tmp_path / "validation") == {"epoch_loss": [(3, 2.0)]}


def test_embeddings_at_any_depth_with_their_labels(tmp_path):
    words, tags = layers.Embedding(3, 2, name="words"), layers.Embedding(2, 2, name="tags")
    words.build(), tags.build()
    (tmp_path / "words.tsv").write_text('word\tcount\n猫\t1\ndog\t2\n"owl\t3\n', encoding="utf-8")
    (tmp_path / "tags.tsv").write_text("noun\nverb\n")
    metadata = {"words": "words.tsv", "tags": tmp_path / "tags.tsv"}
    model = Holder(Holder(words, name="text"), tags)
    model.built = True
    log_weights(model, tmp_path, embeddings_freq=1, embeddings_metadata=metadata)
    config = (tmp_path / "train/projector_config.pbtxt").read_text()
    tensors = re.findall(r'tensor_path: "(.*)"', config)
    labels = re.findall(r'metadata_path: "(.*)"', config)
    for layer, tensor, file in zip([words, tags], tensors, labels, strict=True):
        saved = np.loadtxt(tmp_path / "train" / tensor, "float32")
        assert np.array_equal(saved, layer.get_weights()[0])
        given = tmp_path / f"{layer.name}.tsv"
        assert (tmp_path / "train" / file).read_bytes() == given.read_bytes()
    with pytest.raises(ValueError, match=r"names \['word'\], but .* \['text/words', 'tags'\]"):
        log_weights(model, tmp_path, embeddings_freq=1, embeddings_metadata={"word": "words.tsv"})
    with pytest.warns(UserWarning, match="tags.tsv has 2 labels for 3 vectors"):
        log_weights(model, tmp_path, embeddings_freq=1, embeddings_metadata="tags.tsv")


@pytest.mark.parametrize(("batches", "steps"), [(2, [2]), ("2,3", [2, 3]), ((3, 99), [3])])
def test_profile_batch_uses_the_backends_profiler(tmp_path, batches, steps):
    fit(small_model(), TensorBoard(tmp_path, profile_batch=batches))
    pattern = "*.pt.trace.json" if BACKEND == "torch" else "plugins/profile/*/*.xplane.pb"
    (trace,) = (tmp_path / "train").glob(pattern)
    assert trace.stat().st_size > 0
    if BACKEND == "torch":
        assert "aten::mm" in {
            event["name"] for event in json.loads(trace.read_text())["traceEvents"]
        }
        assert [step for step, _ in values(tmp_path / "train")["profile/step_time_ms"]] == steps


def test_a_metric_that_is_no_number_costs_one_warning(tmp_path):
    extra = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(f1=np.ones(3)))
    with pytest.warns(UserWarning, match="the metric 'f1' is not logged") as caught:
        history = fit(small_model(), extra, TensorBoard(tmp_path), epochs=2)
    assert sum("fastev" in str(warning.message) for warning in caught) == 1
    assert curves(tmp_path / "train")["epoch_loss"] == list(enumerate(history.history["loss"]))


@pytest.mark.parametrize(
    "options",
    [
        {"update_freq": "step"},
        {"update_freq": 0},
        {"histogram_freq": -1},
        {"profile_batch": (3, 2)},
        {"profile_batch": "first"},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        TensorBoard(**options)


@pytest.mark.parametrize("name", ["write_grads", "write_activations"])
def test_an_argument_that_cannot_be_honoured_says_so(name):
    if BACKEND == "torch":
        with pytest.warns(UserWarning, match=f"{name} has no effect while histogram_freq is 0"):
            TensorBoard(**{name: True})
    else:
        with pytest.raises(
            ValueError, match=f"{name} needs the torch backend, and this is {BACKEND}"
        ):
            TensorBoard(histogram_freq=1, **{name: True})
