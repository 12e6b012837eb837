"""Following optimizers that are found, wrapped, replaced or nested."""

import contextlib
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks

import fastev
from tests.watching.models import (
    assert_holds,
    batch,
    hook_count,
    logged,
    mlp,
    sgd,
    steps,
    steps_but_final,
    train,
)


class TwoPhase(Optimizer):
    """As sharpness-aware minimisation is usually written. Its own `step` is never called."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base = SGD(self.param_groups, lr=0.1)
        self.param_groups = self.base.param_groups

    def second_step(self):
        self.base.step()


class Uninitialised(Optimizer):
    """As Lookahead is usually written."""

    def __init__(self, parameters):
        self.inner = SGD(parameters, lr=0.1)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        return self.inner.step(closure)


class Delegating(Uninitialised):
    def __getattr__(self, name):
        return getattr(self.__dict__["inner"], name)


class Nesting(TwoPhase):
    def step(self):
        self.base.step()


class Twice(TwoPhase):
    def step(self):
        self.base.step()
        self.zero_grad()
        self.base.step()


class Chain:
    """No `Optimizer` at all, around one for matrices and one for the rest."""

    def __init__(self, parameters):
        parameters = list(parameters)
        self.parts = [SGD([p for p in parameters if p.ndim == n], lr=0.1) for n in (1, 2)]

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def step(self):
        for part in self.parts:
            part.step()


class Subclass(SGD):
    def __init__(self, parameters):
        SGD([nn.Parameter(torch.ones(1))])  # So that torch has hooked the parent's `step` too.
        super().__init__(parameters, lr=0.1)

    def step(self):
        super().step()


def reference(count, compiled):
    """What plain SGD sees at each step. In older torches, a compiled step rounds differently."""
    twin, seen = mlp(), []
    twins = sgd(twin)
    advance = torch.compile(lambda: twins.step(), backend="eager") if compiled else twins.step
    for step in range(count):
        twins.zero_grad()
        twin(batch(step)).square().mean().backward()
        seen.append({"activations/1": twin[:2](batch(step)).detach()})
        for name, parameter in twin.named_parameters():
            seen[-1][f"weights/{name}"] = parameter.detach().clone()
            seen[-1][f"grads/{name}"] = parameter.grad.clone()
        advance()
    return seen


def assert_as_plain_sgd(run, wanted, compiled=False):
    found, seen = logged(run), reference(max(wanted) + 1, compiled)
    for tag in seen[0]:
        assert steps_but_final(run)[tag] == list(wanted)
        for step in wanted:
            assert_holds(found[tag, step], seen[step][tag], fine=tag.startswith("weights"))


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("way", ["named", "auto", "auto, made later"])
@pytest.mark.parametrize(
    "kind", [TwoPhase, Uninitialised, Delegating, Nesting, Twice, Chain, Subclass]
)
def test_wrappers(writer, run, kind, way, every):
    model = mlp()
    optimizer = None if "later" in way else kind(model.parameters())
    with fastev.watch(
        model, writer, optimizer=optimizer if way == "named" else "auto", every=every
    ):
        optimizer = optimizer or kind(model.parameters())
        for step in range(5):
            optimizer.zero_grad()
            model(batch(step)).square().mean().backward()
            optimizer.second_step() if kind is TwoPhase else optimizer.step()
    writer.close()
    assert_as_plain_sgd(run, range(0, 5, every))
    assert hook_count(model) == 0 and not _global_optimizer_pre_hooks


@pytest.mark.parametrize("lasts", [1, 2, 3, 4])
@pytest.mark.parametrize("keep", [False, True])
def test_an_optimizer_that_is_replaced(writer, run, lasts, keep):
    model, kept = mlp(), []
    with fastev.watch(model, writer, optimizer="auto", every=3):
        for step in range(10):
            if step % lasts == 0:
                optimizer = sgd(model)
                kept += [optimizer] * keep
            train(model, optimizer, 1, lambda _, step=step: model(batch(step)))
    writer.close()
    assert_as_plain_sgd(run, [0, 3, 6, 9])


def test_unfreezing_with_a_new_optimizer_or_a_new_group(writer, run):
    model = mlp()
    model[:4].requires_grad_(False)
    optimizer = sgd(model[4])
    with fastev.watch(model, writer, optimizer="auto", every=2):
        train(model, optimizer, 3)
        optimizer.add_param_group({"params": model[2].requires_grad_().parameters()})
        train(model, optimizer, 3)
        train(model, sgd(model.requires_grad_()), 3)
    writer.close()
    found = steps_but_final(run)
    assert found["grads/4.bias"] == found["weights/0.bias"] == [0, 2, 4, 6, 8]
    assert (found["grads/2.bias"], found["grads/0.bias"]) == ([4, 6, 8], [6, 8])
    assert {one.num for (tag, _), one in logged(run).items() if tag == "activations/1"} == {40}


def stepped_in_backward(model):
    optimizers = {p: SGD([p], lr=0.1) for p in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    return list(optimizers.values())


@pytest.mark.parametrize("auto", [False, True])
def test_an_optimizer_for_each_parameter(writer, run, auto):
    model = mlp()
    optimizers = stepped_in_backward(model)
    with fastev.watch(model, writer, optimizer="auto" if auto else optimizers, every=2):
        for step in range(5):
            model(batch(step)).square().mean().backward()
    writer.close()
    assert_as_plain_sgd(run, [0, 2, 4])


def calls_in(work):
    """How many functions this thread calls, which unlike its time does not vary."""
    count = 0

    def tally(frame, event, arg):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(tally)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("auto", [False, True])
def test_their_work_grows_as_their_number(writer, auto):
    def work(depth):
        model = nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(6, 6), nn.Tanh())))
        optimizers = stepped_in_backward(model)
        options = {"optimizer": "auto" if auto else optimizers, "prefix": str(depth)}
        with fastev.watch(model, writer, every=2, updates=True, **options):
            return calls_in(lambda: [model(batch()).square().mean().backward() for _ in range(4)])

    work(1)
    assert work(80) < 4.4 * work(20)


def test_other_optimizers_are_not_followed_and_cost_the_same_for_any_model(writer, run):
    other = mlp(1)
    others = sgd(other)

    def cost(model):
        with fastev.watch(model, writer, optimizer="auto", prefix=str(len(model))):
            train(model, sgd(model), 1)
            train(other, others, 70)
            assert hook_count(other, others) == 0
            return calls_in(others.step)

    unwatched = calls_in(lambda: train(other, others, 1)) and calls_in(others.step)
    deep = nn.Sequential(*(nn.Linear(6, 6) for _ in range(100)))
    assert cost(mlp()) == cost(deep) < unwatched + 40
    writer.close()
    assert set(map(tuple, steps_but_final(run).values())) == {(0,)}


@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_step_that_raises_counts_and_spoils_no_other(writer, run, auto, error):
    class Failing(SGD):
        def step(self):
            super().step()
            if fails:
                raise error

    model = mlp()
    optimizer = Failing(model.parameters(), lr=0.1)
    with fastev.watch(model, writer, optimizer="auto" if auto else optimizer, every=2):
        for step in range(9):
            fails = step in (1, 4, 6, 7)
            with contextlib.suppress(error):
                train(model, optimizer, 1, lambda _, step=step: model(batch(step)))
    writer.close()
    assert_as_plain_sgd(run, [0, 2, 4, 6, 8])


@pytest.mark.parametrize("fused", [False, True])
def test_a_first_step_that_the_scaler_skips(writer, run, fused):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    with fastev.watch(model, writer, optimizer="auto", every=1):
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        for factor in (1e38, 1.0):
            optimizer.zero_grad()
            scaler.scale(model(batch()).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    writer.close()
    twin = mlp()
    twin(batch()).sum().backward()
    assert [logged(run)["activations/1", step].num for step in (0, 1)] == [40, 40]
    assert_holds(logged(run)["grads/0.weight", 1], twin[0].weight.grad)


def test_a_first_step_with_a_closure(writer, run):
    model = mlp()
    with fastev.watch(model, writer, optimizer="auto", every=1, updates=True):
        optimizer = sgd(model)
        for step in range(2):
            optimizer.zero_grad()
            optimizer.step(lambda step=step: model(batch(step)).square().mean().backward())
    writer.close()
    assert_as_plain_sgd(run, [0, 1])
    assert steps(run)["updates/0.bias"] == [0, 1]


@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.parametrize("kind", [sgd, lambda model: Subclass(model.parameters())])
def test_a_compiled_step(writer, run, auto, kind):
    torch.compiler.reset()
    model = mlp()
    optimizer = kind(model)
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    with fastev.watch(model, writer, optimizer="auto" if auto else optimizer, every=2):
        for step in range(5):
            optimizer.zero_grad()
            model(batch(step)).square().mean().backward()
            compiled()
    writer.close()
    assert_as_plain_sgd(run, [0, 2, 4], compiled=True)


@pytest.mark.parametrize("auto", [False, True])
def test_a_watcher_lives_as_long_as_its_model_and_keeps_nothing_alive(writer, run, auto):
    model = mlp()
    optimizer = sgd(model)
    fastev.watch(model, writer, optimizer="auto" if auto else optimizer, every=2)
    gc.collect()
    train(model, optimizer, 4)
    alive = [weakref.ref(model), weakref.ref(optimizer), weakref.ref(model[0].weight)]
    gc.collect()  # torch's first optimizer leaves cycles of its own.
    del model, optimizer
    assert [one() for one in alive] == [None] * 3
    writer.close()
    assert_as_plain_sgd(run, [0, 2])


def test_a_watch_that_raises_leaves_nothing_behind(writer):
    class Opaque(Optimizer):
        def __init__(self):
            pass

    model = mlp()
    optimizer = sgd(model)
    with pytest.raises(TypeError, match="Opaque takes no hooks"):
        fastev.watch(model, writer, optimizer=[optimizer, Opaque()])
    assert hook_count(model, optimizer) == 0 and not _global_optimizer_pre_hooks
    assert not hasattr(torch.amp.GradScaler.step, "__wrapped__")
