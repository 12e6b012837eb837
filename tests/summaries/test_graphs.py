import copy
import pickle
import random
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from tests.readers import accumulator


def nodes(run):
    """{name: node}, having checked that names are unique and that every edge has its source."""
    graph = accumulator(run).Graph()
    found = {node.name: node for node in graph.node}
    assert len(found) == len(graph.node)
    for edge in (edge for node in graph.node for edge in node.input):
        name, _, index = edge.partition(":")
        assert int(index or 0) < len(shapes(found[name]))
    return found


def shapes(node):
    return [[dim.size for dim in shape.dim] for shape in node.attr["_output_shapes"].list.shape]


def formula(graph, edge):
    """The expression that a node computes, such as "relu(add(x, y))"."""
    name, colon, index = edge.partition(":")
    node = graph[name]
    inner = ", ".join(formula(graph, source) for source in node.input)
    if node.op == "Output":
        return inner
    return f"{node.op}({inner}){colon}{index}" if inner else name.rpartition("/")[2]


def formulas(run):
    graph = nodes(run)
    outputs = [name for name, node in graph.items() if node.op == "Output"]
    return {name.partition("/")[2]: formula(graph, name) for name in outputs}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x).flatten(1))


def module(forward, **attributes):
    made = type("M", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_same_scopes_ops_and_shapes_as_torchs_trace(ours, torchs):
    def calls(writer):
        writer.add_graph(Net(), torch.ones(5, 1, 4, 4))

    traced = [
        (node.name.rpartition("/")[0], node.op[6:].replace("_convolution", "conv2d"), shapes(node))
        for node in accumulator(torchs(calls)).Graph().node
        if node.op.startswith("aten::")
    ]
    graph = nodes(ours(calls))
    observed = [
        (name.rpartition("/")[0], node.op, shapes(node))
        for name, node in graph.items()
        if node.input and node.op != "Output"
    ]
    assert observed == traced and len(traced) == 5
    assert shapes(graph["input/x"]) == [[5, 1, 4, 4]]
    assert shapes(graph["Net/Linear[head]/weight"]) == [[3, 8]]


def branching(self, x, mask=None, *, scale=None):
    y = x.relu() if x.sum() > 0 else x.tanh()
    y = y if mask is None else y * mask
    return {"y": y, "more": [y if scale is None else y / scale, None]}


def overwriting(self, x, y):
    x.relu_()
    x[0] = y[0]
    x[1:].mul_(2)
    return x.contiguous().split(1)[1]


X = torch.ones(2)
SCRIPT = torch.jit.CompilationUnit("def twice(x):\n    return x * 2\n")
CASES = [
    (branching, X, {"y": "relu(x)", "more.0": "relu(x)"}),
    (branching, (-X, None), {"y": "tanh(x)", "more.0": "tanh(x)"}),
    (branching, [X, X], {"y": "mul(relu(x), mask)", "more.0": "mul(relu(x), mask)"}),
    (branching, {"x": X, "scale": X}, {"y": "relu(x)", "more.0": "div(relu(x), scale)"}),
    (lambda self, batch: batch["a"] + batch["b"], {"a": X, "b": X}, "add(batch.a, batch.b)"),
    (lambda self, x: x["x"].exp(), ({"x": X},), "exp(x.x)"),
    (lambda self, **named: named["a"].exp(), {"a": X}, "exp(named.a)"),
    (lambda self, images: torch.cat(images), [X, X], "cat(images.0, images.1)"),
    (lambda self: torch.zeros(1).cos(), None, "cos(zeros)"),
    (lambda self, x: x.T @ X, np.ones((2, 2), "f4"), "matmul(T(x), constant)"),
    (lambda self, x: x + nn.functional.dropout(x, training=False), X, "add(x, dropout(x))"),
    (lambda self, x: SimpleNamespace(y=x.t.exp()), SimpleNamespace(t=X), {"y": "exp(x.t)"}),
    (lambda self, x: SCRIPT.twice(x.exp()).cos(), X, "cos(mul(exp(x)))"),
    (
        lambda self, x: torch.cond(x[0] > 0, torch.sin, torch.cos, (x,)),
        X,
        "cond(gt(getitem(x)), x)",
    ),
    (overwriting, (X, X), "split(mul(getitem(setitem(relu(x), getitem(y))))):1"),
    (lambda self, x: torch.distributions.Poisson(x), X, {"rate": "broadcast_tensors(x)"}),
]


@pytest.mark.parametrize(("forward", "given", "expected"), CASES)
def test_the_graph_is_what_the_forward_pass_did(ours, forward, given, expected):
    found = formulas(ours(lambda w: w.add_graph(module(forward), given)))
    assert found == (expected if isinstance(expected, dict) else {"output": expected})
    assert X.tolist() == [1, 1]


def test_each_call_of_a_module_has_a_scope_and_names_stay_text(ours):
    layers = nn.ModuleDict({"a/b:1": nn.Tanh()})
    model = module(lambda self, x: self.layers["a/b:1"](self.layers["a/b:1"](x)), layers=layers)
    graph = nodes(ours(lambda w: w.add_graph(model, X)))
    assert graph["M/Tanh[layers.a_b_1]_1/tanh"].input == ["M/Tanh[layers.a_b_1]/tanh"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [torch.jit.script, nn.DataParallel, lambda m: torch.compile(m, backend="eager")]
)
def test_wrapped_models(ours, wrap):
    model = wrap(nn.Sequential(nn.BatchNorm1d(2), nn.Tanh()))
    [found] = formulas(ours(lambda w: w.add_graph(model, torch.ones(3, 2)))).values()
    assert found.startswith("tanh(") and "batch_norm(input" in found and "weight" in found
    assert all(part.training for part in model.modules())
    assert [buffer.sum() for buffer in model.buffers()] == [0, 2, 0]


@pytest.mark.parametrize("given", [[], (), None, torch.ones(7)], ids=str)
@pytest.mark.parametrize("how", ["trace", "load", "script"])
def test_a_torchscript_model_needs_no_input(ours, torchs, tmp_path, how, given):
    example = torch.ones(2, 1, 4, 4)
    model = torch.jit.script(Net()) if how == "script" else torch.jit.trace(Net().eval(), example)
    if how == "load":
        model.save(tmp_path / "model.pt")
        model = torch.jit.load(tmp_path / "model.pt")
    run = ours(lambda w: w.add_graph(model, given))
    [found] = formulas(run).values()
    assert found.startswith("linear(flatten(relu(") and found.endswith(", weight, bias)")
    assert "(x, weight, bias)" in found and "running_mean" in found
    assert {"Net/Sequential[body]/BatchNorm2d[1]/batch_norm", "Net/Linear[head]/linear"} < {
        *nodes(run)
    }
    if how == "trace":
        theirs = accumulator(torchs(lambda w: w.add_graph(model, []))).Graph().node
        assert [
            (node.name.rpartition("/")[0], node.op, shapes(node))
            for node in nodes(run).values()
            if node.input and node.op != "Output"
        ] == [
            (node.name.rpartition("/")[0], node.op[6:].strip("_"), shapes(node))
            for node in theirs
            if node.op.startswith("aten::")
        ]


def branching(x: torch.Tensor, y: torch.Tensor):
    if x.dim() > 1:
        x = x.relu()
    for _ in range(x.size(0)):
        y = y + x
    return torch.cat([x, y]).max(0)


def test_a_torchscript_function_with_branches_and_loops(ours):
    run = ours(lambda w: w.add_graph(torch.jit.script(branching)))
    first, second = formulas(run).values()
    assert first.startswith("max(cat(If(x, relu(x)), Loop(") and second == first + ":1"


class OwnError(Exception):
    def __init__(self, one, another):
        super().__init__(f"{one} and {another}")


@pytest.mark.parametrize(
    "error",
    [RuntimeError("x"), KeyError("x"), ValueError("x"), OSError(2, "x"), OwnError(1, 2)],
    ids=repr,
)
def test_the_models_error_keeps_its_class(ours, torchs, error):
    def forward(self, x):
        raise error

    for run in (torchs, ours):
        with pytest.raises(type(error)) as caught:
            run(lambda w: w.add_graph(module(forward), torch.ones(1)))
    for each in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(each, ValueError) and isinstance(each, type(error))
        assert str(each).startswith("cannot log 'graph': M failed") and str(error) in str(each)


def test_a_hugging_face_model(ours):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 4, "vocab_size": 9}
    model = BertModel(BertConfig(num_hidden_layers=2, **sizes))
    batch = {"input_ids": torch.ones(2, 5, dtype=torch.long), "attention_mask": torch.ones(2, 5)}
    graph = nodes(ours(lambda w: w.add_graph(model, batch)))
    assert shapes(graph["output/last_hidden_state"]) == [[2, 5, 8]]
    layer = "BertModel/BertEncoder[encoder]/BertLayer[layer.1]/BertIntermediate[intermediate]"
    assert shapes(graph[f"{layer}/Linear[dense]/linear"]) == [[2, 5, 4]]
    reached = {"output/pooler_output"}
    for name, node in reversed(graph.items()):
        if name in reached:
            reached |= {edge.partition(":")[0] for edge in node.input}
    assert "input/input_ids" in reached
    assert sum(graph[name].op == "Parameter" for name in reached) == len(list(model.parameters()))


class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(1))
        self.cached = 1

    def forward(self, x, fail):
        self.calls += random.random() + np.random.random() + torch.rand(())
        self.cache, self.cached = torch.zeros(9), 9
        self.register_buffer("late", torch.zeros(1))
        return super().forward(x) + (1 / 0 if fail else 0)


@pytest.mark.parametrize("fail", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(ours, fail):
    def draws():
        return random.random(), np.random.random(), torch.rand(()).item()

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    model, x = Stateful(), torch.ones(2, 1, 4, 4)
    model.head.eval()
    loss = Net.forward(model, x).sum()
    before, buffers = copy.deepcopy(model), list(model.buffers())
    seed()
    expected = draws()
    seed()
    if fail:
        with pytest.raises(ValueError, match=r"Stateful failed on .*ZeroDivisionError"):
            ours(lambda w: w.add_graph(model, (x, fail)))
    else:
        ours(lambda w: w.add_graph(model, (x, fail)))
    assert draws() == expected
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model.cached == 1 and list(map(id, model.buffers())) == list(map(id, buffers))
    assert not nn.modules.module._global_forward_hooks
    loss.backward()


def test_lazy_modules_stay_built(ours):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    graph = nodes(ours(lambda w: w.add_graph(model, torch.ones(4, 2))))
    assert shapes(graph["output/output"]) == [[4, 3]]
    assert model[0].in_features == 2 and model[1].running_var.tolist() == [1, 1, 1]
    assert model[1].training and model(torch.ones(4, 2)).shape == (4, 3)


def test_verbose_prints_the_nodes(ours, capsys):
    ours(lambda w: w.add_graph(nn.Tanh(), X, verbose=True))
    assert "Tanh/tanh = tanh(input/input)" in capsys.readouterr().out


def test_an_onnx_graph_has_torchs_ops_and_no_loose_edges(ours, torchs, tmp_path):
    steps = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Split", ["product"], ["left", "right"], axis=1, num_outputs=2),
        helper.make_node("Relu", ["right"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(n, 1, ["batch", size]) for n, size in [("x", 3), ("y", 2)]
    )
    weight = numpy_helper.from_array(np.ones((3, 4), "f4"), "w")
    model = helper.make_model(helper.make_graph(steps, "g", [x], [y], [weight]))
    onnx.save(model, path := tmp_path / "model.onnx")
    theirs = accumulator(torchs(lambda w: w.add_onnx_graph(path))).Graph().node
    for given in (path, model):
        graph = nodes(run := ours(lambda w, given=given: w.add_onnx_graph(given)))
        assert {(n.name, n.op) for n in theirs if n.input} < {(k, n.op) for k, n in graph.items()}
        assert formulas(run) == {"y": "Relu(Split(MatMul(x, w)):1)"}
        assert (shapes(graph["x"]), shapes(graph["w"])) == ([[-1, 3]], [[3, 4]])
        assert graph["left"].attr["axis"].s == b"1"
