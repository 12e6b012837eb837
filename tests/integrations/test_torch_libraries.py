"""Quantised weights and optimizers' wrappers, from the libraries that make them."""

import pytest
import torch
from torch import nn

import fastev
from tests.watching.models import (
    assert_holds,
    batch,
    logged,
    mlp,
    names,
    said,
    steps_but_final,
)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 32))


def watched(model, run):
    with (
        fastev.SummaryWriter(run) as writer,
        fastev.watch(model, writer, activations=False) as watcher,
    ):
        watcher.step()
    return logged(run)


@pytest.mark.parametrize("kernel", ["numpy", "torch"])
@pytest.mark.parametrize("name", ["Int8", "Float8", "Intx"])
def test_torchaos_weights_give_the_values_that_they_stand_for(tmp_path, name, kernel, monkeypatch):
    from torchao import quantization

    monkeypatch.setenv("FASTEV_KERNEL", kernel)
    model = layers()
    quantization.quantize_(model, getattr(quantization, f"{name}WeightOnlyConfig")())
    found = watched(model, tmp_path)
    assert_holds(found["weights/0.weight", 0], model[0].weight.dequantize())
    assert_holds(found["weights/0.bias", 0], model[0].bias)
    assert found["weights/0.weight", 0].max == pytest.approx(1 / 8, rel=0.02)


class Codes(nn.Parameter):
    """As bitsandbytes stores a weight: integers whose scales are elsewhere."""


UNREADABLE = {
    "codes": lambda weight: Codes((weight * 999).to(torch.int8), requires_grad=False),
    "masked": lambda weight: nn.Parameter(torch.masked.masked_tensor(weight, weight > 0)),
    "float4": lambda weight: nn.Parameter(weight.byte().view(torch.float4_e2m1fn_x2), False),
    "freed": lambda weight: (one := nn.Parameter(weight), one.untyped_storage().resize_(0))[0],
}


@pytest.mark.parametrize("kernel", ["numpy", "torch"])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_unreadable_weights_get_one_warning_and_cost_no_other(
    tmp_path, kind, kernel, recwarn, monkeypatch
):
    monkeypatch.setenv("FASTEV_KERNEL", kernel)
    model = layers()
    for layer in model:
        layer.weight = UNREADABLE[kind](layer.weight.detach())
    found = watched(model, tmp_path)
    [warning] = said(recwarn)
    assert "weights/0.weight" in warning
    assert names(tmp_path, "weights") == {"0.bias", "1.bias"}
    assert_holds(found["weights/1.bias", 0], model[1].bias)


@pytest.mark.parametrize(
    "model", [lambda: torch.ao.quantization.quantize_dynamic(layers()), nn.ReLU]
)
def test_a_model_without_parameters(tmp_path, recwarn, model):
    assert not watched(model(), tmp_path)
    assert len(said(recwarn)) == 1


@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.parametrize("name", ["SAM", "Lookahead", "OrthoGrad", "TRAC"])
def test_the_wrappers_of_pytorch_optimizer(tmp_path, name, auto):
    import pytorch_optimizer

    model, twin, kind = mlp(), mlp(), getattr(pytorch_optimizer, name)
    if name == "SAM":
        optimizer = kind(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = kind(torch.optim.AdamW(model.parameters()))
    with (
        fastev.SummaryWriter(tmp_path) as writer,
        fastev.watch(model, writer, optimizer="auto" if auto else optimizer, every=2),
    ):
        for step in range(5):
            model(batch(step)).sum().backward()
            if name == "SAM":
                optimizer.first_step(zero_grad=True)
                model(batch(step)).sum().backward()
                optimizer.second_step()
            else:
                optimizer.step()
            optimizer.zero_grad()
    assert list(steps_but_final(tmp_path).values()) == [[0, 2, 4]] * 15
    assert_holds(logged(tmp_path)["weights/0.weight", 0], twin[0].weight)
