"""The Keras callback's checks that every backend has."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers

import fastev
from fastev.integrations.keras import TensorBoard
from tests.readers import values

X = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
Y = X[:, :1] * X[:, 1:2] + X[:, 2:3]


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def stack(*hidden, optimizer="adam", loss="mse", **options):
    model = keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(1, name="out")])
    model.compile(optimizer, loss, **options)
    return model


def dense(name, activation="relu", **options):
    return layers.Dense(16, activation, name=name, **options)


def spoilt(array, row, value=np.nan):
    array = array.copy()
    array[row] = value
    return array


def findings_of(model, callback, x=X, y=Y, epochs=1, others=(), **options):
    """Those of a fit of eight batches an epoch, each of which was warned of once and stored."""
    earlier = len(callback.findings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(x, y, 8, epochs, 0, [callback, *others], shuffle=False, **options)
    said = [str(one.message) for one in caught if str(one.message).startswith("fastev: ")]
    found = callback.findings[earlier:]
    assert [text for text in said if "/nonfinite" not in text] == [f"fastev: {f}" for f in found]
    assert fastev.read(callback.log_dir)["train"].findings == callback.findings
    return found


def at(epoch, action):
    return keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda now, logs: action() if now == epoch else None
    )


def test_a_nan_loss_has_its_batch_and_is_told_once(tmp_path):
    model, callback = stack(dense("a")), TensorBoard(tmp_path)
    assert findings_of(model, callback, epochs=2) == []
    [found] = findings_of(model, callback, y=spoilt(Y, 20), epochs=4, initial_epoch=2)
    assert (found.kind, found.step, found.where) == ("nonfinite", 2 * 8 + 3, ("loss",))
    assert found.message.startswith("epoch 3: loss became NaN")
    assert findings_of(model, callback) == []
    [(step, text)] = values(tmp_path / "train")["health/findings/text_summary"]
    assert (step, b"loss became NaN" in text.tensor.string_val[0]) == (19, True)


def test_nan_in_validation_alone(tmp_path):
    validation = X, spoilt(Y, 0)
    [found] = findings_of(stack(), TensorBoard(tmp_path), epochs=2, validation_data=validation)
    assert (found.kind, found.step, found.where) == ("nonfinite", 8, ("val_loss",))


def test_nan_in_loaded_weights(tmp_path):
    model = stack(dense("a", "tanh"))
    model.layers[0].bias.assign(spoilt(np.zeros(16), 3))
    [found] = findings_of(model, TensorBoard(tmp_path, 1))
    assert (found.kind, found.step, found.where) == ("nonfinite", 1, ("a/bias",))


def test_a_moving_variance_that_overflows(tmp_path):
    model = stack(layers.BatchNormalization(name="norm"))
    spoil = at(1, lambda: model.layers[0].moving_variance.assign(np.full(8, np.inf)))
    [found] = findings_of(model, TensorBoard(tmp_path, 1), epochs=3, others=[spoil])
    assert (found.kind, found.step, found.where) == ("nonfinite", 16, ("norm/moving_variance",))


def test_steps_that_rewrite_the_weights(tmp_path):
    model = stack(dense("a", "tanh"), optimizer=keras.optimizers.Adam(1.0))
    [found] = findings_of(model, TensorBoard(tmp_path, 1))
    assert (found.kind, found.step) == ("large_updates", 1)
    assert "a/kernel" in found.where


def test_many_steps_in_one_execution_are_no_large_update(tmp_path):
    model = stack(dense("a"), optimizer=keras.optimizers.Adam(0.05), steps_per_execution=8)
    assert findings_of(model, TensorBoard(tmp_path, 1), epochs=4) == []


@pytest.mark.parametrize("checks", [False, ["spike"]])
def test_checks_can_be_turned_off(tmp_path, checks):
    assert findings_of(stack(), TensorBoard(tmp_path, checks=checks), y=spoilt(Y, 20)) == []


def test_an_unknown_kind_is_named():
    with pytest.raises(ValueError, match="'nan' is none of"):
        TensorBoard(checks=["nan"])
