"""Gradients and activations, which only the torch backend offers."""

import fnmatch

import keras
import numpy as np
import pytest
import torch
from keras import layers

from examples.keras_nested import Forecaster, moving_squares
from fastev.integrations.keras import TensorBoard
from tests.integrations.test_keras import X, Y, assert_describes, fit, small_model
from tests.readers import histograms

NAMES = ["hidden/kernel", "hidden/bias", "out/kernel", "out/bias"]


def probing(log_dir, histogram_freq=1):
    return TensorBoard(log_dir, histogram_freq, write_grads=True, write_activations=True)


def gradients(model, rows):
    loss = (model(X[rows]) - torch.tensor(Y[rows])).square().mean()
    return torch.autograd.grad(loss, [weight.value for weight in model.weights])


def test_those_of_the_first_batch_of_each_logged_epoch(tmp_path):
    model, expected = small_model(), {}

    def note(epoch, logs):
        hidden = model.layers[0](X[:8])
        found = {"activations/hidden": hidden, "activations/out": model.layers[1](hidden)}
        grads = zip(NAMES, gradients(model, slice(8)), strict=True)
        expected[epoch] = found | {f"grads/{name}": grad for name, grad in grads}

    oracle = keras.callbacks.LambdaCallback(on_epoch_begin=note)
    fit(model, oracle, probing(tmp_path, 2), epochs=3, shuffle=False, validation_data=(X, Y))
    found = histograms(tmp_path / "train")
    assert {tag for tag in found if not tag.endswith("/histogram")} == set(expected[0])
    for tag in expected[0]:
        assert [step for step, _ in found[tag]] == [0, 2]
        for step, proto in found[tag]:
            assert_describes(proto, expected[step][tag].detach())


def test_gradients_are_accumulated_unscaled_and_clipped(tmp_path):
    inner = keras.optimizers.SGD(gradient_accumulation_steps=2, clipvalue=1.0)
    model = small_model(keras.optimizers.LossScaleOptimizer(inner))
    expected = [grad.clamp(-1, 1) for grad in gradients(model, slice(16))]
    fit(model, probing(tmp_path), shuffle=False)
    for name, grad in zip(NAMES, expected, strict=True):
        ((_, proto),) = histograms(tmp_path / "train")[f"grads/{name}"]
        statistics = [grad.numel(), *map(float, (grad.min(), grad.max(), grad.sum()))]
        assert [proto.num, proto.min, proto.max, proto.sum] == pytest.approx(statistics, abs=1e-5)


def test_a_custom_step_with_two_optimizers(tmp_path):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [layers.Dense(1, use_bias=False, name=name) for name in "ab"]
            self.first, self.second = keras.optimizers.SGD(), keras.optimizers.Adam()

        def call(self, x):
            return self.parts[0](x) + self.parts[1](x)

        def train_step(self, data):
            with torch.no_grad():
                self.first.apply([torch.full((4, 1), 1.0)], self.parts[0].weights)
                self.second.apply([torch.full((4, 1), 2.0)], self.parts[1].weights)
            return {"loss": 0.0}

    model = Pair()
    model(X)
    model.compile()
    fit(model, TensorBoard(tmp_path, 1, write_grads=True))
    found = histograms(tmp_path / "train")
    assert [found[f"grads/{name}/kernel"][0][1].sum for name in "ab"] == [4, 8]


def test_the_nested_model_trains_the_same_and_shows_every_layer(tmp_path):
    trained = []
    for callbacks in ([], [probing(tmp_path)]):
        keras.utils.set_random_seed(0)
        model = Forecaster()
        model.compile("adam", "mse")
        model.fit(*moving_squares(4), batch_size=2, verbose=0, callbacks=callbacks)
        trained.append(model.get_weights())
    assert all(np.array_equal(a, b) for a, b in zip(*trained, strict=True))
    sizes = {tag: points[0][1].num for tag, points in histograms(tmp_path / "train").items()}
    assert sum(n for tag, n in sizes.items() if tag.startswith("grads/")) == model.count_params()
    assert {tag: n for tag, n in sizes.items() if tag.startswith("activations/")} == {
        "activations/encoder/first": 2 * 3 * 8 * 8 * 4,
        "activations/encoder/second": 2 * 3 * 4 * 4 * 8,
        "activations/memory/first": 2 * 3 * 4 * 4 * 8,
        "activations/memory/second": 2 * 4 * 4 * 8,
        "activations/decoder/first": 2 * 8 * 8 * 4,
        "activations/decoder/second": 2 * 16 * 16,
    }


def test_torch_modules_inside_the_model(tmp_path):
    inner = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1))
    model = keras.Sequential([keras.Input((4,)), layers.TorchModuleWrapper(inner, "wrapped")])
    model.compile("sgd", "mse")
    fit(model, probing(tmp_path))
    sizes = {tag: points[0][1].num for tag, points in histograms(tmp_path / "train").items()}
    for pattern in ("wrapped/*/histogram", "grads/wrapped/*"):
        assert [sizes[tag] for tag in fnmatch.filter(sizes, pattern)] == [12, 3, 3, 1]


def test_an_interrupted_step_leaves_no_hook(tmp_path):
    model = small_model()
    model.build((None, 4))

    def interrupt(layer, args, output):
        if layer._forward_hooks.keys() - {handle.id}:
            raise KeyboardInterrupt

    handle = model.layers[1].register_forward_hook(interrupt)
    model.make_train_function()
    train_function = model.train_function
    with pytest.raises(KeyboardInterrupt):
        fit(model, probing(tmp_path))
    handle.remove()
    assert not any(layer._forward_hooks for layer in model.layers)
    assert model.train_function is train_function
    assert "_backend_update_step" not in vars(model.optimizer)


def test_a_compiled_step_is_refused_by_name(tmp_path):
    callback = probing(tmp_path)
    callback.set_model(small_model(jit_compile=True))
    with pytest.raises(ValueError, match="jit_compile=False"):
        callback.on_train_begin()
