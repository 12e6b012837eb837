"""Which outputs are logged, under which names, and from which passes."""

import collections
import contextlib
import dataclasses
import functools
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import fastev
from fastev.watching.histograms.activations import MAX_CALLS
from tests.watching.models import (
    assert_holds,
    batch,
    flat,
    logged,
    mlp,
    names,
    said,
    save_everything,
    sgd,
    train,
)


@pytest.fixture
def one_step(writer, run):
    """Watches `work` as step 0, and returns {tag: HistogramProto}."""

    def watched(model, work, **options):
        with fastev.watch(model, writer, **options) as watcher:
            work()
            watcher.step()
        writer.close()
        return {tag: proto for (tag, _), proto in logged(run).items()}

    return watched


def sizes(found):
    prefix = "activations/"
    return {tag.removeprefix(prefix): p.num for tag, p in found.items() if tag.startswith(prefix)}


class Block(nn.Module):
    def __init__(self, calls=2):
        super().__init__()
        self.linear, self.relu, self.calls = nn.Linear(6, 6), nn.ReLU(inplace=True), calls

    def forward(self, x):
        for _ in range(self.calls):
            x = self.relu(self.linear(x))
        return x


class Net(nn.Module):
    """A frozen backbone, then blocks that `wrap` calls."""

    def __init__(self, wrap=lambda block, x: block(x)):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 6), nn.Tanh()).eval()
        self.blocks = nn.ModuleList([Block(), Block(1)])
        self.wrap = wrap

    def forward(self, x):
        with torch.no_grad():
            x = self.backbone(x)
        x.requires_grad_(torch.is_grad_enabled())
        for block in self.blocks:
            x = self.wrap(block, x)
        return x


ONE_PASS = {"backbone.1": 30, "blocks.0.relu": 30, "blocks.0.relu#1": 30, "blocks.1.relu": 30}
ONE_PASS |= {"blocks.0": 30, "blocks.1": 30, "output": 30}


def one_pass(entry):
    """No hook sees the end of a `forward` that is called directly."""
    return {name: n for name, n in ONE_PASS.items() if (name, entry) != ("output", "forward")}


@pytest.mark.parametrize("kernel", ["numpy", "torch"])
def test_an_in_place_operation_does_not_change_what_is_logged(one_step, kernel, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", kernel)
    model = Block(1)
    found = one_step(model, lambda: model(batch()).sum().backward(), activations="linear")
    assert_holds(found["activations/linear"], model.linear(batch()))


@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_calls_in_a_pass_are_apart_and_passes_merge(one_step, entry):
    model = Block()
    first = [model.linear(batch(part)).relu() for part in range(3)]
    found = one_step(model, lambda: [getattr(model, entry)(batch(part)) for part in range(3)])
    assert set(sizes(found)) - {"output"} == {"relu", "relu#1"}
    assert_holds(found["activations/relu"], *first)
    assert_holds(found["activations/relu#1"], *(model.linear(x).relu() for x in first))


def test_a_forward_that_is_called_directly_keeps_its_locals_and_its_debugger(one_step):
    class Introspective(Block):
        def forward(self, x):
            x = self.relu(self.linear(x))
            x = self.relu(self.linear(x))
            assert set(locals()) == {"self", "x"}

    def lines_traced():
        lines, before = [], sys.gettrace()

        def debugger(frame, event, arg):
            if frame.f_code is Introspective.forward.__code__:
                lines.append((event, frame.f_lineno))
                return debugger
            return None

        sys.settrace(debugger)
        try:
            model.forward(batch())
        finally:
            sys.settrace(before)
        return lines

    model, watched = Introspective(), []
    found = one_step(model, lambda: watched.extend(lines_traced()))
    assert sizes(found) == {"relu": 30, "relu#1": 30}
    assert watched == lines_traced() and len(watched) == 5


def test_calls_past_the_cap_merge(one_step):
    model = Block(MAX_CALLS + 4)
    found = sizes(one_step(model, lambda: model(batch()), activations="relu"))
    assert len(found) == MAX_CALLS == 16
    assert (found["relu#14"], found["relu#15"]) == (30, 150)


@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_evaluation_does_not_leak_and_a_frozen_backbone_counts(one_step, entry):
    model = Net()
    call = getattr(model, entry)

    def work():
        for off in (torch.no_grad, torch.inference_mode):
            with off():
                call(batch(rows=7))
        call(batch())
        model.eval()
        call(batch(rows=11))

    assert sizes(one_step(model, work)) == one_pass(entry)


def test_entering_through_a_submodule(one_step):
    model = Net()
    block = model.blocks[0]

    def work():
        block(batch())
        block.forward(batch())
        checkpoint(block, batch().requires_grad_(), use_reentrant=True).sum().backward()
        with torch.no_grad():
            block(batch(rows=7))

    assert sizes(one_step(model, work)) == {
        "blocks.0": 60,
        "blocks.0.relu": 90,
        "blocks.0.relu#1": 90,
    }


@pytest.mark.parametrize("entry", ["__call__", "forward"])
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": save_everything},
    ],
)
def test_recomputation_is_not_counted(one_step, options, entry, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", "torch")
    model = Net(functools.partial(checkpoint, **options))
    for block in model.blocks:
        block.relu.inplace = False
    found = one_step(model, lambda: getattr(model, entry)(batch()).sum().backward())
    assert sizes(found) == one_pass(entry)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_pass_that_fails_does_not_spoil_the_next(one_step, error):
    def fail(block, x):
        raise error

    model = Net(fail)

    def work():
        with torch.no_grad(), pytest.raises(error):
            model(batch())
        model.wrap = nn.Module.__call__
        model(batch())

    assert sizes(one_step(model, work)) == ONE_PASS


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_is_not_a_pass(one_step):
    model = mlp()
    with pytest.warns(UserWarning, match="saw no activations"):
        assert not sizes(
            one_step(model, lambda: torch.jit.trace(model, batch(), check_trace=False))
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_and_an_export_disturb_nothing(one_step):
    model = nn.Sequential(torch.jit.script(nn.Linear(6, 6)), nn.ReLU())
    plain = nn.Sequential(model[1])

    def work():
        torch.export.export(plain, (batch(),), strict=True)
        model(batch())

    found = one_step(model, work)
    assert sizes(found) == {"1": 30, "output": 30}
    assert "weights/0.weight" in found


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    rest: dict


class Structured(nn.Module):
    def forward(self, x):
        pair = collections.namedtuple("Pair", "mean spread")(x + 1, x + 2)
        return Result(x, {"pair": pair, "list": [None, x + 3], "ids": x.long(), "note": "text"})


def test_tuples_dicts_and_dataclasses(one_step):
    model = nn.Sequential(Structured())
    found = one_step(model, lambda: model(batch()), activations="0")
    paths = ["0/logits", "0/rest/pair/mean", "0/rest/pair/spread", "0/rest/list/1"]
    assert list(sizes(found)) == paths
    for offset, path in enumerate(paths):
        assert_holds(found[f"activations/{path}"], batch() + offset)


@pytest.mark.parametrize(
    ("selection", "modules", "parameters"),
    [
        (nn.Linear, ["backbone.0", "blocks.0.linear", "blocks.1.linear"], 6),
        (Block, ["blocks.0", "blocks.1"], 4),
        ("blocks", ["blocks.0", "blocks.1"], 4),
        ("blocks.*.linear", ["blocks.0.linear", "blocks.1.linear"], 4),
        (("backbone", "blocks.1"), ["backbone", "blocks.1"], 4),
        (False, [], 0),
    ],
)
def test_selections(one_step, run, selection, modules, parameters):
    model = Net()
    with pytest.warns(match="logged nothing") if selection is False else contextlib.nullcontext():
        found = one_step(model, lambda: model(batch()), activations=selection, weights=selection)
    assert [name for name in sizes(found) if "#" not in name] == modules
    assert len(names(run, "weights")) == parameters


def test_parameters_by_their_own_names(one_step, run):
    model = mlp()
    one_step(model, lambda: model(batch()).sum().backward(), weights="*.bias", grads="2.weight")
    assert names(run, "weights") == {"0.bias", "2.bias", "4.bias"}
    assert names(run, "grads") == {"2.weight"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"activations": ("backbone", "block.0.relu")}, "nearest are 'blocks.0.relu'"),
        ({"activations": nn.ReLU6}, "'ReLU6' matches nothing.*nearest are 'ReLU'"),
        ({"weights": "backbone.0.wieght"}, "weights.*nearest are 'backbone.0.weight'"),
        ({"grads": nn.Tanh}, "grads: 'Tanh' matches nothing"),
    ],
)
def test_a_selection_that_matches_nothing(writer, options, words):
    with pytest.raises(ValueError, match=words):
        fastev.watch(Net(), writer, **options)


def test_names_drop_wrappers(one_step, run):
    inner = Net()
    inner.blocks[0] = checkpoint_wrapper(inner.blocks[0])
    model = nn.DataParallel(inner)

    def work():
        model(batch()).sum().backward()
        inner.eval()(batch())

    assert sizes(one_step(model, work)) == ONE_PASS
    assert names(run, "weights") == {name for name, _ in Net().named_parameters()}


def transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    return nn.Sequential(nn.Linear(6, 6), nn.TransformerEncoder(layer, 2), nn.Linear(6, 1))


def test_without_activation_modules_blocks_and_layers_are_logged(one_step):
    model = transformer()
    found = one_step(model, lambda: model(batch()[None]))
    layers = [f"1.layers.{n}{part}" for n in range(2) for part in (".relu()", "")]
    assert list(sizes(found)) == ["0", *layers, "2", "output"]


@pytest.mark.parametrize("selection", [None, "*"])
def test_a_frozen_transformer_keeps_its_fused_path(writer, selection):
    def trained(every):
        model = transformer()
        optimizer = sgd(model[2])
        options = {"optimizer": optimizer, "every": every, "activations": selection}
        with (
            fastev.watch(model, writer, **options) if every else contextlib.nullcontext(),
            torch.profiler.profile() as profile,
        ):
            model[:2].eval().requires_grad_(False)
            train(model, optimizer, 2, lambda x: model(x[None]))
        fused = [one for one in profile.events() if "_transformer_encoder_layer_fwd" in one.name]
        return [len(fused), *flat(*model.parameters())]

    assert trained(None)[0] == 4
    np.testing.assert_array_equal(trained(1), trained(None))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("selection", [None, "*"])
def test_a_layer_that_forward_puts_in_eval_mode(writer, selection, norm_first):
    class Tuned(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.frozen = nn.TransformerEncoderLayer(
                6, 2, 8, batch_first=True, norm_first=norm_first
            )
            self.frozen.requires_grad_(False)
            self.head = nn.Sequential(nn.Linear(6, 4), nn.Tanh())

        def forward(self, x):
            padding = torch.arange(5)[None] > 2
            return self.head(self.frozen.eval()(x[None], src_key_padding_mask=padding))

    def trained(watched):
        model = Tuned()
        options = {"optimizer": (optimizer := sgd(model)), "every": 1, "activations": selection}
        with fastev.watch(model, writer, **options) if watched else contextlib.nullcontext():
            train(model, optimizer, 3, lambda x: model.train()(x))
        return flat(*model.parameters())

    np.testing.assert_array_equal(trained(True), trained(False))


@pytest.mark.parametrize("transform", ["functionalize", "vmap", "grad"])
def test_a_transform_of_torch_func_gives_true_values_or_a_warning(one_step, recwarn, transform):
    model = nn.Sequential(nn.Tanh())
    call = getattr(torch.func, transform)(lambda x: model(x).sum())
    found = one_step(model, lambda: call(batch()))
    if found:
        assert_holds(found["activations/0"], batch().tanh())
    assert bool(said(recwarn)) != bool(found)


def test_hugging_face_activations_and_outputs(one_step):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2, n_positions=4))

    def work():
        model(torch.tensor([[1, 2, 3]]), use_cache=False).last_hidden_state.sum().backward()

    found = one_step(model, work, activations=(True, "output"))
    assert sizes(found) == {
        "h.0.mlp.act": 96,
        "h.0": 24,
        "h.1.mlp.act": 96,
        "h.1": 24,
        "output": 24,
    }
