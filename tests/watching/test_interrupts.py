"""An error or Ctrl-C at any call inside a watched step leaves torch and the watcher sound.

The calls are sampled by seed. With FULL_SWEEP=1, every one is tried.
"""

import contextlib
import functools
import itertools
import random
import sys

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode

import fastev
from tests.readers import ROOT, scalars
from tests.sweeps import FULL_SWEEP
from tests.watching.models import (
    TORCH,
    assert_holds,
    batch,
    hook_count,
    logged,
    mlp,
    names,
    norm,
    sgd,
    train,
)

PACKAGE = str(ROOT / "fastev")

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Injected(Exception):
    pass


class Fault:
    """Raises at the nth call or return of a call in fastev's code, as a signal's handler can."""

    def __init__(self, error, at):
        self.error, self.left = error, at

    def __call__(self, frame, event, arg):
        ours = frame.f_code.co_filename.startswith(PACKAGE)
        caller = frame.f_back and frame.f_back.f_code.co_filename.startswith(PACKAGE)
        if (ours and event in ("call", "c_return")) or (caller and event == "call"):
            self.left -= 1
            if self.left < 0:
                raise self.error

    def during(self, work):
        """Returns what is raised, whose traceback a notebook would keep."""
        sys.setprofile(self)
        try:
            work()
        except self.error as error:
            return error
        finally:
            sys.setprofile(None)


def points(work, most, seed):
    """Places for a `Fault` in this work, which is done once to count them."""
    (counter := Fault(Injected, 10**9)).during(work)
    every = range(10**9 - counter.left)
    assert len(every) > 40
    return every if FULL_SWEEP else random.Random(seed).sample(every, most)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.relu = nn.Linear(6, 3, bias=False), nn.ReLU()

    def forward(self, x):
        return self.relu(self.linear(x))


def torchs_state():
    frames = sys.modules.get("torch._dynamo.eval_frame")
    stance = getattr(getattr(frames, "_stance", None), "stance", "default")
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        _get_current_dispatch_mode_stack(),
        repr(torch._C._dispatch_tls_local_exclude_set()),  # Older ones have no `==`.
        _get_current_function_mode_stack(),
        stance,  # A forward pass that Ctrl-C ends fires no hook, so it lasts until the next one.
    )


class Training:
    """The weights stand still, so each step's values are known whatever became of the last."""

    def __init__(self, style):
        self.style, self.number, self.model = style, 0, Net()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        self.scaler = torch.amp.GradScaler("cpu", enabled=style == "scaled")
        self.call = self.model.forward if style == "forward" else self.model
        if style == "compiled":
            torch.compiler.reset()
            self.call = torch.compile(self.model, backend="eager")

    def watch(self, writer, checks):
        optimizer = {"by hand": None, "auto": "auto"}.get(self.style, self.optimizer)
        self.watcher = fastev.watch(
            self.call if self.style == "compiled" else self.model,
            writer,
            optimizer=optimizer,
            every=3,
            step=lambda: self.number,
            activations=True,
            updates=self.style == "plain",
            checks=checks,
        )
        return self.watcher

    def backward(self):
        self.optimizer.zero_grad()
        with FlopCounterMode(display=False) if self.style == "mode" else contextlib.nullcontext():
            self.scaler.scale(self.call(batch(self.number)).sum()).backward()
        if self.style == "scaled":
            nn.utils.clip_grad_norm_(self.model.parameters(), 1e30)

    def step(self):
        if self.style == "closure":
            self.optimizer.step(self.backward)
            return
        self.backward()
        if self.style == "by hand":
            self.watcher.step()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def go_on(self):
        """With an evaluation, which must not be logged."""
        self.number += 1
        with torch.no_grad():
            self.model.forward(batch(rows=2))
        self.step()


STYLES = ["plain", "forward", "auto", "by hand", "closure", "scaled", "mode", "compiled"]
ERRORS = [(style, KeyboardInterrupt) for style in STYLES] + [
    ("plain", Injected),
    ("auto", Injected),
]
LOGGED, BEFORE_ONE = 0, 2
CASES = [(*one, struck, True) for one in ERRORS for struck in (LOGGED, BEFORE_ONE)]
CASES += [("scaled", KeyboardInterrupt, LOGGED, False), ("plain", Injected, BEFORE_ONE, False)]


@pytest.mark.filterwarnings("ignore:fastev")
@pytest.mark.parametrize(("style", "error", "struck", "checks"), CASES)
def test_at_any_call(run, style, struck, error, checks, monkeypatch):
    # The step that is struck is sampled too, so each has the same calls.
    monkeypatch.setattr("fastev.watching.measurements.is_sampled", lambda age: sampling)
    sampling = False
    if style == "compiled" and TORCH < (2, 6):
        style = "plain"
    training, wanted, kept = Training(style), [], []
    before = torchs_state()
    with fastev.SummaryWriter(run) as writer, training.watch(writer, checks):
        training.step()
        for _ in range(3):
            training.go_on()
        hooks = hook_count(training.model)
        assert checks or not hooks

        def go_to_the_struck_step():
            nonlocal sampling
            sampling = True
            training.go_on()
            while (training.number + 1) % 3 != struck:
                training.go_on()
            training.number += 1

        go_to_the_struck_step()
        for at in points(training.step, 16, f"{style} {struck} {error}"):
            go_to_the_struck_step()
            kept.append(Fault(error, at).during(training.step))
            assert torchs_state()[:-1] == before[:-1], at
            training.scaler = torch.amp.GradScaler("cpu", enabled=style == "scaled")
            sampling = False
            training.step()
            training.go_on()
            while training.number % 3:
                training.go_on()
            wanted.append((at, training.number))
            assert (torchs_state(), hook_count(training.model)) == (before, hooks), at
    assert (torchs_state(), hook_count(training.model, training.optimizer)) == (before, 0)

    found, twin = logged(run), Net()
    assert names(run, "activations") - {"output"} == {"relu"}
    unclipped = dict(scalars(run).get("health/grad_norm_unclipped", ()))
    for at, number in wanted:
        twin.zero_grad()
        (output := twin(batch(number))).sum().backward()
        assert found["activations/relu", number].num == output.numel(), at
        assert_holds(found["activations/relu", number], output)
        assert_holds(found["grads/linear.weight", number], twin.linear.weight.grad)
        assert_holds(found["weights/linear.weight", number], twin.linear.weight)
        assert not checks or unclipped[number] == pytest.approx(norm([twin.linear.weight.grad]))


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_a_pass_that_is_cut_short_adds_no_tags_and_no_values(writer, run, entry, error):
    def fail(module, args):
        handle.remove()
        raise error

    model, twin = mlp(), mlp()
    optimizer, call = sgd(model), getattr(model, entry)
    with fastev.watch(model, writer, optimizer=optimizer, every=1):
        handle = model[2].register_forward_pre_hook(fail)
        model[2]._forward_pre_hooks.move_to_end(handle.id)
        with pytest.raises(error) as kept:
            call(batch(rows=3))
        for _ in range(20):
            with torch.no_grad():
                call(batch(rows=2))
        train(model, optimizer, 2, call)
    writer.close()
    assert kept.tb
    assert names(run, "activations") - {"output"} == {"1", "3"}
    assert_holds(logged(run)["activations/1", 0], twin[:2](batch()))


@pytest.mark.filterwarnings("ignore:fastev")
def test_at_any_call_of_watch_and_of_close(writer):
    model = Net()
    optimizer, before = sgd(model), torchs_state()
    watch = functools.partial(fastev.watch, model, writer, optimizer=optimizer, activations=True)
    opened = []
    places = points(lambda: opened.append(watch()), 40, 0), points(opened[0].close, 40, 0)
    for at, at_close in zip(places[0], itertools.cycle(places[1])):
        faults = Fault(KeyboardInterrupt, at), Fault(KeyboardInterrupt, at_close)
        made = []
        faults[0].during(lambda made=made: made.append(watch()))
        assert made or (torchs_state(), hook_count(model, optimizer)) == (before, 0), at
        watcher = made[0] if made else watch()
        faults[1].during(watcher.close)
        watcher.close()
        assert (torchs_state(), hook_count(model, optimizer)) == (before, 0), at
