"""Ways in which watching could change training: its bits, its compilations, and what it keeps."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import fastev
from tests.readers import python
from tests.watching.models import TORCH, batch, flat, mlp, said, sgd, train
from tests.watching.test_compile import Backend


@pytest.fixture
def no_collector():
    """So that only counting references frees anything."""
    sgd(mlp())  # torch's first optimizer imports much, and leaves cycles.
    gc.disable()
    yield
    gc.enable()


def test_no_mode_is_active_while_the_model_runs(writer):
    def note(module, args):
        modes.extend([*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()])
        calls.append(module)

    model, modes, calls = mlp(), [], []
    model[2].register_forward_pre_hook(note)
    with fastev.watch(model, writer, every=1):
        train(model, sgd(model), 3)
    assert (modes, len(calls)) == ([], 3)


def test_a_fused_encoder_that_is_no_submodule(writer):
    class Student(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
            self.teacher = [nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)]
            self.head = nn.Linear(6, 2)

        def forward(self, x):
            padding = torch.arange(5)[None] > 2
            return self.head(self.teacher[0](x[None], src_key_padding_mask=padding)).tanh()

    def trained(watched):
        model = Student()
        with fastev.watch(model, writer, every=2) if watched else contextlib.nullcontext():
            train(model, sgd(model), 6)
        return flat(*model.parameters())

    np.testing.assert_array_equal(trained(True), trained(False))


def test_a_compiled_function_compiles_once_for_each_shape(writer):
    class Calls(nn.Linear):
        def forward(self, x):
            return compiled(super().forward(x))

    torch.compiler.reset()
    backend, model = Backend(), Calls(6, 2)
    compiled = torch.compile(lambda y: y.sin(), backend=backend, dynamic=False, fullgraph=True)
    optimizer = sgd(model)
    with fastev.watch(model, writer, every=7):
        for step in range(30):
            train(model, optimizer, 1, lambda _, step=step: model(batch(rows=2 + step % 5)))
    assert (len(backend.graphs), backend.runs) == (5, 30)


@pytest.mark.skipif(TORCH < (2, 5), reason="the compiler does not yet call optimizers' hooks alike")
def test_another_models_compiled_optimizer_keeps_its_graph(writer):
    def graphs(watched):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        backend, model, other = Backend(), mlp(), mlp(1)
        others = sgd(other)
        step = torch.compile(lambda: others.step(), backend=backend)
        with fastev.watch(model, writer, optimizer="auto") if watched else contextlib.nullcontext():
            for _ in range(3):
                train(model, sgd(model), 1)
                other(batch()).sum().backward()
                step()
        return len(backend.graphs), sum(torch._dynamo.utils.counters["graph_break"].values())

    assert graphs(True) == graphs(False)


def test_a_whole_compiled_step_compiles_no_more_graphs(writer):
    def graphs(watched):
        torch.compiler.reset()
        backend, model = Backend(), mlp()
        optimizer = sgd(model)

        @torch.compile(backend=backend)
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

        options = {"activations": False, "every": 2}
        with fastev.watch(model, writer, **options) if watched else contextlib.nullcontext():
            for number in range(5):
                step(batch(number))
                optimizer.step()
        return len(backend.graphs), backend.runs, *flat(*model.parameters())

    assert graphs(True) == graphs(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_storage_can_still_be_resized(writer, dtype):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(9, 6))
            self.register_buffer("seen", torch.ones(3))

        def forward(self, x):
            return self.table[: len(x)]

    model = nn.Sequential(Table(), nn.Linear(6, 2)).to(dtype)
    with fastev.watch(model, writer, every=1, updates=True):
        train(model, sgd(model), 2)
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)


def test_parameters_can_still_be_swapped(writer):
    class Returns(nn.Linear):
        def forward(self, x):
            return self.weight

    model = nn.Sequential(Returns(6, 5), nn.Linear(6, 2))
    optimizer = sgd(model)
    with fastev.watch(model, writer, every=1):
        for _ in range(2):
            optimizer.zero_grad()
            model(batch()).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            for tensor in [*model.parameters(), model[1].weight.grad]:
                assert not weakref.getweakrefs(tensor)
            optimizer.step()


@pytest.mark.parametrize("steps", [0, 5])
def test_a_pass_that_raises_is_freed(writer, no_collector, steps):
    class Fails(nn.Module):
        fails = False

        def forward(self, x):
            if self.fails:
                alive.append(weakref.ref(x))
                raise torch.cuda.OutOfMemoryError
            return x.relu()

    model, alive = nn.Sequential(nn.Linear(6, 6), Fails(), nn.Linear(6, 2)), []
    optimizer = sgd(model)
    with fastev.watch(model, writer):
        train(model, optimizer, steps)
        model[1].fails, x = True, batch()
        alive.append(weakref.ref(x))
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            model(x)
        del x
        assert [one() for one in alive] == [None, None]
        model[1].fails = False
        train(model, optimizer, 1)


@pytest.mark.parametrize("closed", [False, True])
def test_a_model_is_freed_at_once(writer, no_collector, closed):
    model = mlp()
    watcher = fastev.watch(model, writer, every=2, updates=True)
    train(model, sgd(model), 3)
    alive = [weakref.ref(one) for one in (*model.modules(), *model.parameters())]
    if closed:
        watcher.close()
    del model
    assert [one for one in alive if one() is not None] == []


def test_a_layer_that_is_replaced_is_freed_at_once(writer, no_collector):
    model = mlp()
    with fastev.watch(model, writer):
        train(model, sgd(model), 6)
        alive = weakref.ref(model[4].weight)
        model[4] = nn.Linear(8, 2)
        assert alive() is None
        train(model, sgd(model), 2)


def test_under_run_a_deleted_local_is_freed_and_a_model_can_be_moved(tmp_path):
    (script := tmp_path / "train.py").write_text(
        """
import weakref, torch
from torch import nn

def main():
    first, second, big = nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(3)
    optimizers = [torch.optim.SGD(one.parameters(), 0.1) for one in (first, second)]
    torch.__future__.set_swap_module_params_on_conversion(True)
    first.double().float()
    for model, optimizer in zip((first, second), optimizers):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    first.double()
    alive = weakref.ref(big)
    del big
    print(alive())

main()
"""
    )
    code = "import os, sys, fastev.__main__ as m; os.chdir(sys.argv[1]); m.main(sys.argv[2:])"
    done = python(code, tmp_path, "run", "--watch", script)
    assert done.stdout == "None\n" and "could not" not in done.stderr


@pytest.mark.parametrize("kind", ["expanded", "bfloat16"])
def test_scratch_memory_is_bounded(writer, kind):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            shape = (1, 256, 256) if kind == "expanded" else (1 << 13, 1 << 10)
            dtype = torch.float32 if kind == "expanded" else torch.bfloat16
            self.table = nn.Parameter(torch.ones(shape, dtype=dtype))

        def forward(self, x):
            return self.table.expand(128, -1, -1) if kind == "expanded" else self.table[:2]

    model = nn.Sequential(Wide())
    model[0].table.grad = torch.ones_like(model[0].table)
    with (
        fastev.watch(model, writer) as watcher,
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        model(batch())
        watcher.step()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 << 20


@pytest.mark.parametrize("transform", ["vmap", "grad"])
def test_a_layer_under_torch_func_and_a_lazy_one_go_unmentioned(writer, recwarn, transform):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.lazy, self.norm = nn.LazyLinear(8), nn.LazyBatchNorm1d()
            self.inner, self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 2)

        def forward(self, x):
            inner = self.inner if transform == "vmap" else lambda y: self.inner(y).square().sum()
            return self.head(getattr(torch.func, transform)(inner)(self.norm(self.lazy(x))))

    model = Mixed()
    with fastev.watch(model, writer, every=2, updates=True):
        train(model, sgd(model), 5)
    assert said(recwarn) == []
