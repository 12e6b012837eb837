"""The Keras callback's checks of gradients and activations, on the torch backend."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from keras.optimizers import SGD, Adam

from fastev.integrations.keras import TensorBoard
from tests.integrations.test_keras_findings import X, Y, at, dense, findings_of, spoilt, stack


@pytest.fixture
def callback(tmp_path):
    keras.utils.set_random_seed(0)
    return TensorBoard(tmp_path, 100, write_graph=False, write_grads=True, write_activations=True)


@pytest.fixture(params=["host", "device"])
def either_meter(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setenv("FASTEV_KERNEL", "torch")


def log_of_a_marker(x):
    return x + ops.log(ops.cast(ops.abs(x) < 50, x.dtype) * 2 - 1)


@pytest.mark.usefixtures("either_meter")
@pytest.mark.parametrize(
    ("x", "y", "where", "words"),
    [
        (spoilt(X, 20), Y, "input", "in the model's input"),
        (spoilt(X, 20, 1e4), Y, "log", "whose input was finite"),
        (X, spoilt(Y, 20), "out", "forward pass was finite"),
    ],
)
def test_the_origin_of_a_nan(callback, x, y, where, words):
    model = stack(dense("a", None), layers.Lambda(log_of_a_marker, name="log"), dense("b", "tanh"))
    [found] = findings_of(model, callback, x, y, epochs=2)
    assert (found.kind, found.step, found.where[0]) == ("nonfinite", 3, where)
    assert words in found.message


@pytest.mark.usefixtures("either_meter")
def test_a_spike_is_seen_before_clipping(callback):
    model = stack(dense("a"), optimizer=Adam(global_clipnorm=0.1))
    [found] = findings_of(model, callback, np.tile(X, (2, 1)), spoilt(np.tile(Y, (2, 1)), 100, 1e4))
    assert (found.kind, found.step) == ("spike", 13)


def detached():
    return stack(dense("a"), layers.Lambda(ops.stop_gradient), dense("b"))


FAULTS = {
    "dead_units": lambda: stack(
        layers.RepeatVector(8),
        dense("a", bias_initializer=keras.initializers.Constant(-9)),
        layers.Flatten(),
    ),
    "saturated": lambda: stack(
        dense("a", "tanh", kernel_initializer=keras.initializers.RandomNormal(0, 20))
    ),
    "vanishing": lambda: stack(*(dense(name, "sigmoid") for name in "abcdefghi"), optimizer="sgd"),
    "exploding": lambda: stack(
        *(dense(n, kernel_initializer=keras.initializers.RandomNormal(0, 9)) for n in "abcd")
    ),
    "large_updates": lambda: stack(dense("a", "tanh"), optimizer=Adam(1.0)),
    "lost_updates": lambda: stack(dense("a", dtype="bfloat16"), optimizer=SGD(1e-5)),
    "untrained": detached,
}


@pytest.mark.parametrize("kind", FAULTS)
def test_each_fault_is_one_finding_of_its_kind(callback, kind):
    [found] = findings_of(FAULTS[kind](), callback, epochs=7)
    assert found.kind == kind
    assert kind == "exploding" or {"a", "a/kernel"} & set(found.where)


def transformer():
    tokens = keras.Input((8,), dtype="int32")
    x = layers.Embedding(50, 16, mask_zero=True)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, "relu")(x)))
    model = keras.Model(tokens, layers.Dense(50, "softmax")(x))
    rate = keras.optimizers.schedules.CosineDecay(0.0, 24, warmup_target=3e-3, warmup_steps=16)
    model.compile(keras.optimizers.AdamW(rate), "sparse_categorical_crossentropy")
    data = np.random.default_rng(0).integers(0, 30, (64, 8))
    return model, data, data


def recurrent():
    gated = layers.Bidirectional(layers.LSTM(8, return_sequences=True))
    return stack(layers.Reshape((2, 4)), gated, layers.GRU(8)), X, Y


def frozen_base():
    first = {"data_format": "channels_first"}
    base = keras.Sequential([layers.Conv1D(8, 1, **first), layers.BatchNormalization(1)])
    base.trainable = False
    top = layers.Conv1D(8, 2, **first), layers.BatchNormalization(1), layers.ReLU()
    return stack(layers.Reshape((2, 4)), base, *top, layers.Flatten()), X, Y


def overflowing_scaler():
    scaler = keras.optimizers.LossScaleOptimizer(Adam(gradient_accumulation_steps=2), 2.0**20)
    return stack(dense("a", dtype="mixed_float16"), optimizer=scaler), X, Y


def outputs_in_their_own_units():
    model = keras.Sequential(
        [keras.Input((8,)), dense("a"), layers.Dense(1), layers.Rescaling(1e6)]
    )
    model.compile("adam", "mae")
    return model, X, Y * 1e6


def several_steps_at_once():
    return stack(dense("a"), optimizer=Adam(0.02), steps_per_execution=8), X, Y


@pytest.mark.parametrize(
    "make",
    [
        transformer,
        recurrent,
        frozen_base,
        overflowing_scaler,
        outputs_in_their_own_units,
        several_steps_at_once,
    ],
)
def test_healthy_runs_have_no_finding(callback, make):
    model, x, y = make()
    assert findings_of(model, callback, x, y, epochs=5) == []
    losses = model.history.history["loss"]
    assert losses[-1] < losses[0]


def test_a_gan_with_an_optimizer_for_each_half(callback):
    class GAN(keras.Model):
        def __init__(self):
            super().__init__()
            self.maker = keras.Sequential([keras.Input((4,)), dense("a"), layers.Dense(8)])
            self.critic = keras.Sequential([keras.Input((8,)), dense("b"), layers.Dense(1)])
            self.optimizers = [Adam(2e-3, 0.5), Adam(2e-3, 0.5)]
            self.built = True

        def descend(self, half, optimizer, loss):
            grads = torch.autograd.grad(loss, [one.value for one in half.trainable_weights])
            with torch.no_grad():
                optimizer.apply(grads, half.trainable_weights)
            return loss.detach()

        def train_step(self, real):
            def fakes():
                return self.critic(self.maker(torch.randn(8, 4)))

            wrong = ops.softplus(fakes()) + ops.softplus(-self.critic(real))
            d_loss = self.descend(self.critic, self.optimizers[0], wrong.mean())
            g_loss = self.descend(self.maker, self.optimizers[1], ops.softplus(-fakes()).mean())
            return {"d_loss": d_loss, "g_loss": g_loss}

    model = GAN()
    model.compile()
    assert findings_of(model, callback, y=None, epochs=8) == []
    [found] = findings_of(model, callback, spoilt(X, 20), None)
    assert (found.kind, found.step, found.where[0].endswith("/b")) == ("nonfinite", 3, True)


def test_training_is_the_same_to_the_bit_and_no_patch_stays(callback):
    trained = []
    for callbacks in ([], [callback]):
        keras.utils.set_random_seed(0)
        model = stack(dense("a"), layers.Dropout(0.5), optimizer=Adam(clipnorm=0.1))
        model.fit(X, Y, 8, 2, 0, callbacks, shuffle=False)
        trained.append(model.get_weights())
    assert all(np.array_equal(a, b) for a, b in zip(*trained, strict=True))
    assert not {"_clip_gradients", "_backend_update_step"} & set(vars(model.optimizer))
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in model.modules())


def test_a_failure_of_the_checks_costs_one_warning_and_the_loss_is_still_read(
    callback, monkeypatch
):
    model = stack(dense("a"))
    monkeypatch.setattr("fastev.watching.meter._spaced", lambda *_: torch.empty(-1))
    spoil = at(1, lambda: model.layers[1].bias.assign([np.nan]))
    with pytest.warns(UserWarning, match="fastev") as caught:
        model.fit(X, Y, 8, 2, 0, [callback, spoil])
    said = [str(one.message) for one in caught if str(one.message).startswith("fastev: ")]
    assert [text[8:33] for text in said] == [
        "only the loss is checked ",
        "step 9: epoch 2: loss bec",
    ]
