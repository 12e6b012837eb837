import collections
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastev
from tests.watching.models import batch, mlp
from tests.watching.test_activations import Structured


def test_detached_copies_from_before_in_place_operations():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True))
    with fastev.capture(model, ("0", nn.ReLU)) as seen:
        model(batch()).sum().backward()
    linear = model[0](batch())
    assert linear.min() < 0
    assert torch.equal(seen["0"].inputs[0], batch())
    assert torch.equal(seen["0"].output, linear)
    assert torch.equal(seen["1"].inputs[0], linear)
    assert torch.equal(seen["1"].output, linear.relu())
    assert not seen["0"].output.requires_grad
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize(("options", "rows"), [({}, [4]), ({"keep": 3}, [2, 3, 4])])
def test_the_last_calls_are_kept(options, rows):
    model = mlp()
    with fastev.capture(model, "2", **options) as seen:
        for count in range(1, 5):
            checkpoint(model, batch(rows=count), use_reentrant=False).sum().backward()
        copy.deepcopy(model)(batch(rows=9))
    model(batch(rows=9))
    assert [len(call.output) for call in seen["2"].calls] == rows
    assert len(seen["2"].inputs[0]) == 4


def test_keywords_and_structured_outputs():
    model = nn.ModuleDict({"head": Structured(), "idle": nn.Tanh()})
    x = batch()
    with fastev.capture(model, ("head", "idle")) as seen:
        model.head(x=x).rest["pair"].mean.zero_()
    x.zero_()
    assert torch.equal(seen["head"].kwargs["x"], batch())
    assert torch.equal(seen["head"].output.logits, batch())
    assert torch.equal(seen["head"].output.rest["pair"].mean, batch() + 1)
    with pytest.raises(LookupError, match="'idle' was not called"):
        _ = seen["idle"].output


def test_containers_that_torch_knows_and_one_that_holds_itself():
    model, x = nn.Identity(), batch()
    circle, top = [x], x.max(0)
    circle.append(circle)
    with fastev.capture(model, "output") as seen:
        model(collections.OrderedDict(queue=collections.deque([x]), top=top, c=circle))
    x.zero_()
    top.values.zero_()
    output = seen["output"].output
    assert type(output) is collections.OrderedDict
    assert torch.equal(output["queue"].pop(), batch())
    assert torch.equal(output["top"].values, batch().amax(0))
    assert torch.equal(output["c"][0], batch())


def test_a_wrong_name_is_refused():
    model = nn.ModuleDict({"conv2": nn.Sequential(nn.Conv2d(1, 1, 1))})
    with (
        pytest.raises(ValueError, match=r"nearest are 'conv2\.0'"),
        fastev.capture(model, "conv.0"),
    ):
        pass
