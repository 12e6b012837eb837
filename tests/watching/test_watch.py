"""What `watch` logs for a training step, against values worked out beside it."""

import contextlib
import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fastev
from tests.readers import accumulator, python, scalars
from tests.watching.models import (
    assert_holds,
    batch,
    flat,
    hook_count,
    logged,
    mlp,
    names,
    norm,
    sgd,
    steps,
    steps_but_final,
    train,
)


@pytest.mark.parametrize("kernel", ["numpy", "torch"])
def test_a_step_holds_the_values_that_the_optimizer_saw(writer, run, kernel, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", kernel)
    model, twin = mlp(), mlp()
    optimizer, twins = sgd(model), sgd(twin)
    with fastev.watch(model, writer, optimizer=optimizer, every=3, updates=True):
        train(model, optimizer, 7)
    writer.close()
    assert len(steps(run)) == 3 + 3 * 6
    assert set(map(tuple, steps_but_final(run).values())) == {(0, 3, 6)}

    train(twin, twins, 3)
    twins.zero_grad()
    twin(batch(3)).square().mean().backward()
    found, health = logged(run), {tag: dict(points)[3] for tag, points in scalars(run).items()}
    relu, tanh = twin[:2](batch(3)), twin[:4](batch(3))
    assert_holds(found["activations/1", 3], relu)
    assert_holds(found["activations/3", 3], tanh)
    before = copy.deepcopy(twin.state_dict())
    twins.step()
    for name, after in twin.named_parameters():
        update = after - before[name]
        assert_holds(found[f"weights/{name}", 3], before[name], fine=name == "4.bias")
        assert_holds(found[f"grads/{name}", 3], after.grad)
        assert_holds(found[f"updates/{name}", 3], update)
        ratio = (update.norm() / before[name].norm()).item()
        assert health[f"health/update_ratio/{name}"] == pytest.approx(ratio, 1e-5)
        rms = before[name].square().mean().sqrt().item()
        assert health[f"health/rms/weights/{name}"] == pytest.approx(rms, 1e-5)
    total = norm(p.grad for p in twin.parameters())
    assert health["health/grad_norm"] == pytest.approx(total, 1e-5)
    assert health["health/zeros/1"] == pytest.approx((flat(relu) == 0).mean())
    assert len(accumulator(run).CompressedHistograms("activations/1")) == 3


def test_saturation(writer, run):
    model = nn.ModuleDict({"tanh": nn.Tanh(), "sigmoid": nn.Sigmoid()})
    x = torch.linspace(-4, 5, 1001)
    with fastev.watch(model, writer, every=None) as watcher, watcher.record(0):
        tanh, sigmoid = flat(model.tanh(x)), flat(model.sigmoid(x))
    writer.close()
    found = {tag: points[0][1] for tag, points in scalars(run).items()}
    assert found["health/saturated/tanh"] == pytest.approx((abs(tanh) > 0.917).mean(), abs=0.002)
    outside = (sigmoid < 0.085) | (sigmoid > 0.917)
    assert found["health/saturated/sigmoid"] == pytest.approx(outside.mean(), abs=0.002)


@pytest.mark.filterwarnings("ignore:fastev")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_explosion_does_not_look_like_a_dead_layer(writer, run, bad):
    model = nn.ModuleDict({"relu": nn.ReLU(), "tanh": nn.Tanh(), "lost": nn.ReLU()})
    with fastev.watch(model, writer, every=None) as watcher, watcher.record(0):
        model.relu(torch.tensor([bad] * 28 + [0] * 4))
        model.tanh(torch.tensor([torch.nan] * 2 + [9, 0]))
        model.lost(torch.tensor([bad]))
    writer.close()
    found = {tag: points[0][1] for tag, points in scalars(run).items()}
    assert (found["health/zeros/relu"], found["health/zeros/lost"]) == (4 / 32, 0)
    assert found["health/saturated/tanh"] == 1 / 4
    for name in ("relu", "lost"):
        np.testing.assert_equal(found[f"health/rms/activations/{name}"], bad)


def test_resuming_from_a_number(writer, run):
    model = mlp()
    optimizer = sgd(model)
    with fastev.watch(model, writer, optimizer=optimizer, every=4, step=6):
        train(model, optimizer, 8)
    writer.close()
    assert set(map(tuple, steps(run).values())) == {(8, 12), (8, 12, 14)}


@pytest.mark.parametrize(
    ("numbers", "wanted"),
    [
        (range(1, 22), [10, 20]),
        (range(0, 40, 4), [0, 12, 20, 32]),
        ([9, 9, 10, 10, 10, 11], [10]),
    ],
)
def test_the_users_own_step(writer, run, numbers, wanted):
    model = mlp()
    optimizer = sgd(model)
    with fastev.watch(model, writer, optimizer=optimizer, every=10, step=lambda: number):
        for number in numbers:  # noqa: B007
            train(model, optimizer, 1)
    writer.close()
    assert steps(run)["grads/0.bias"] == wanted
    assert steps(run)["activations/1"] == wanted
    assert logged(run)["activations/1", wanted[-1]].num == 40


def test_a_step_callable_that_fails_does_not_end_training(writer):
    model = mlp()
    optimizer = sgd(model)
    with (
        pytest.warns(UserWarning, match="ZeroDivisionError") as said,
        fastev.watch(model, writer, optimizer=optimizer, step=lambda: 1 // 0),
    ):
        train(model, optimizer, 3)
    assert len(said) == 1


def test_stepping_by_hand(writer, run):
    model = mlp()
    with fastev.watch(model, writer, every=2, prefix="critic") as watcher:
        for step in range(3):
            model.zero_grad()
            model(batch(step)).sum().backward()
            watcher.step()
    writer.close()
    assert all(tag.startswith("critic/") for tag in [*steps(run), *scalars(run)])
    assert steps(run)["critic/activations/1"] == [0, 2]
    assert_holds(logged(run)["critic/grads/0.weight", 2], model[0].weight.grad)


def test_hooks_exist_only_on_logged_steps_and_close_removes_them(writer, run):
    model = mlp()
    optimizer = sgd(model)
    watcher = fastev.watch(model, writer, optimizer=optimizer, every=3, checks=False)
    counts = []
    for _ in range(6):
        counts.append(hook_count(model))
        train(model, optimizer, 1)
    assert [count > 0 for count in counts] == [True, False, False] * 2
    watcher.close()
    watcher.close()
    assert hook_count(model, optimizer) == 0
    assert pickle.dumps(model[1]) == pickle.dumps(nn.ReLU())
    train(model, optimizer, 1)
    writer.close()
    assert steps(run)["weights/0.bias"] == [0, 3, 6]


@pytest.mark.parametrize("kernel", ["numpy", "torch"])
def test_training_is_bit_identical(writer, kernel, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", kernel)

    def trained(watched):
        torch.manual_seed(0)
        layers = [nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 2)]
        model = nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters())
        options = {"optimizer": optimizer, "every": 2, "activations": "*", "updates": True}
        watcher = fastev.watch(model, writer, **options) if watched else contextlib.nullcontext()
        with watcher, torch.autocast("cpu"):
            train(model, optimizer, 5)
        return flat(*model.state_dict().values(), torch.get_rng_state())

    np.testing.assert_array_equal(trained(True), trained(False))


def test_copies_log_nothing_and_load_without_fastev(writer, run, tmp_path):
    model = mlp()
    optimizer = sgd(model)
    model[1].register_forward_pre_hook(print)
    with fastev.watch(model, writer, optimizer=optimizer, every=1) as model.watcher:
        saved = io.BytesIO()
        torch.save((model, optimizer), saved)
        assert b"fastev" not in saved.getvalue()
        saved.seek(0)
        for twin, twins in (
            copy.deepcopy((model, optimizer)),
            torch.load(saved, weights_only=False),
        ):
            assert hook_count(twin, twins) == 1
            twin[1]._forward_pre_hooks.clear()
            train(twin, twins, 2)
        model[1]._forward_pre_hooks.pop(next(iter(model[1]._forward_pre_hooks)))
        train(model, optimizer, 1)
        (tmp_path / "model").write_bytes(pickle.dumps(model))
    writer.close()
    assert steps(run)["activations/1"] == [0]
    assert logged(run)["activations/1", 0].num == 40
    code = """
        import pickle, sys, torch
        sys.modules["fastev"] = None
        print(tuple(pickle.load(open(sys.argv[1], "rb"))(torch.ones(3, 6)).shape))
    """
    assert python(code, tmp_path / "model").stdout == "(3, 2)\n"


def test_no_graph_is_kept_alive(writer):
    model = mlp()
    with fastev.watch(model, writer) as watcher:
        for call in (model, model.forward):
            x = batch().requires_grad_()
            alive = weakref.ref(x)
            call(x)
            del x
            gc.collect()
            assert alive() is None
        watcher.step()


@pytest.mark.parametrize("kernel", ["numpy", "torch"])
@pytest.mark.parametrize("sign", [1, -1])
def test_narrow_weights_show_their_shape(writer, run, kernel, sign, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", kernel)
    torch.manual_seed(0)
    model = nn.LayerNorm(4000)
    nn.init.normal_(model.weight, sign * 0.97, 0.002)
    model.weight.grad = model.weight.detach().clone()
    with fastev.watch(model, writer, activations=False) as watcher:
        watcher.step()
    writer.close()
    found = logged(run)
    assert_holds(found["weights/weight", 0], model.weight, fine=True)
    assert max(found["weights/weight", 0].bucket) < 4000 / 10
    assert_holds(found["grads/weight", 0], model.weight)
    assert_holds(found["weights/bias", 0], model.bias)


def test_frozen_tied_sparse_lazy_complex_and_later_parameters(writer, run):
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(9, 6, sparse=True),
            "frozen": nn.Linear(6, 6, bias=False).requires_grad_(False),
            "lazy": nn.LazyLinear(6, bias=False),
            "unused": nn.LazyLinear(6),
            "tied": nn.Linear(6, 6, bias=False),
            "again": nn.Linear(6, 6, bias=False),
            "complex": nn.Linear(6, 6, bias=False, dtype=torch.cfloat),
        }
    )
    model.again.weight = model.tied.weight
    optimizer = sgd(model)

    def call(_):
        x = model.again(model.tied(model.lazy(model.frozen(model.table(torch.tensor([1, 1, 4]))))))
        x = model.complex(x.cfloat()).abs()
        return model.head(x) if "head" in model else x

    with fastev.watch(model, writer, optimizer=optimizer, every=1):
        train(model, optimizer, 1, call)
        model.head = nn.Linear(6, 6, bias=False)
        optimizer.add_param_group({"params": model.head.parameters()})
        train(model, optimizer, 2, call)
    writer.close()
    trained = {f"{name}.weight" for name in ("table", "lazy", "tied", "complex", "head")}
    assert names(run, "grads") == trained
    assert names(run, "weights") == trained | {"frozen.weight"}
    assert steps(run)["grads/head.weight"] == [1, 2]
    assert steps(run)["activations/head"][-1] == 2
    assert_holds(logged(run)["grads/table.weight", 2], model.table.weight.grad)
    assert logged(run)["weights/complex.weight", 2].num == 72


def test_the_first_nonfinite_values_are_named_once(writer, run):
    model = mlp()
    optimizer = sgd(model)
    with pytest.warns(UserWarning, match="NaN was in 2.weight") as said:
        with fastev.watch(model, writer, optimizer=optimizer, every=1, checks={"nonfinite"}):
            train(model, optimizer, 1)
            model[2].weight.data[0, 0] = torch.nan
            train(model, optimizer, 3)
        writer.close()
    [message] = [str(one.message) for one in said]
    [event] = accumulator(run).Tensors("health/findings/text_summary")
    assert event.step == 1 and message.startswith("fastev: step 1: ")
    assert "2.weight" in event.tensor_proto.string_val[0].decode()
    assert np.isnan(dict(scalars(run)["health/grad_norm"])[1])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"every": 0}, ValueError, "every must be a positive integer"),
        ({"step": "soon"}, TypeError, "step must be an integer"),
        ({"optimizer": "adam"}, TypeError, "torch optimizers"),
        ({"updates": True, "optimizer": None}, ValueError, "needs optimizer="),
        ({"activations": 3}, TypeError, "a bool, a module class"),
        ({"prefix": None}, TypeError, "prefix must be a string"),
        ({"distributed": "yes"}, TypeError, "process group"),
        ({"writer": None}, TypeError, "ranks other than 0"),
        ({"writer": "runs/x"}, TypeError, "fastev.SummaryWriter"),
        ({"model": print}, TypeError, "torch.nn.Module"),
    ],
)
def test_bad_arguments_are_refused_and_leave_no_hooks(writer, options, error, words):
    model = mlp()
    with pytest.raises(error, match=words):
        fastev.watch(**{"model": model, "writer": writer, **options})
    assert hook_count(model) == 0


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_passes_and_steps(writer, run, seed, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", ["numpy", "torch"][seed % 2])
    rng = np.random.default_rng(seed)
    model = mlp()
    optimizer = sgd(model)
    every, first = rng.integers(1, 4), rng.integers(5)
    wanted = {}
    with fastev.watch(model, writer, optimizer=optimizer, every=every, step=first):
        for step in range(first, first + 7):
            optimizer.zero_grad()
            for kind in rng.permutation([0, *rng.integers(4, size=3)]):
                x = batch(int(rng.integers(99)), rows=int(rng.integers(1, 9)))
                model.train(bool(kind != 2))
                with torch.set_grad_enabled(bool(kind != 3)):
                    y = model.forward(x) if rng.random() < 0.5 else model(x)
                if kind < 2:
                    y.mean().backward()
                    linear = nn.functional.linear(x, model[0].weight, model[0].bias)
                    wanted.setdefault(step, []).append(linear.relu())
            optimizer.step()
    writer.close()
    assert steps(run)["activations/1"] == [step for step in wanted if step % every == 0]
    for step in steps(run)["activations/1"]:
        assert_holds(logged(run)["activations/1", step], *wanted[step])


def test_the_last_watcher_to_close_takes_the_patches_off_torch(run):
    """In a new process, since another test's watcher may still be open in this one."""
    code = """
        import sys, torch, fastev
        from tests.watching.models import steps_but_final, mlp, sgd, train

        def functions():
            return {**vars(torch.amp.GradScaler), **vars(torch.nn.utils.clip_grad)}

        before, watchers = functions(), []
        with fastev.SummaryWriter(sys.argv[1]) as writer:
            for prefix in "ab":
                optimizer = sgd(model := mlp())
                watchers.append(fastev.watch(model, writer, optimizer=optimizer, prefix=prefix))
                train(model, optimizer, 1)
            for watcher in watchers:
                assert functions() != before
                watcher.close()
        assert functions() == before
    """
    python(code, run)
