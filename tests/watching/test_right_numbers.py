"""Numbers and findings that are easy to get wrong, on the host's path and on a device's."""

import math

import pytest
import torch
from pytorch_optimizer import SAM
from torch import nn

import fastev
from tests.readers import scalars
from tests.watching.models import assert_holds, batch, logged, mlp, norm, said, sgd, train
from tests.watching.planted import Residual, adam, brief, faulty, loss_of

pytestmark = pytest.mark.usefixtures("either_path")

FUNCTIONS = {
    **{name: {} for name in ("relu", "relu6", "selu", "silu", "mish", "hardswish")},
    "tanh": {},
    "sigmoid": {},
    "leaky_relu": {"negative_slope": 0.3},
    "elu": {"alpha": 0.5},
    "gelu": {"approximate": "tanh"},
    "softplus": {"beta": 2},
}


def test_every_activation_function_has_its_tag(writer, run):
    class Calls(nn.Linear):
        def forward(self, x):
            x = 9 * super().forward(x)
            for name, options in FUNCTIONS.items():
                wanted[name] = getattr(nn.functional, name)(x, **options)
                if name in ("relu", "leaky_relu", "elu", "silu"):
                    wanted[f"{name}()#1"] = getattr(nn.functional, name)(x - 1, inplace=True)
            return sum(wanted.values()) + nn.functional.hardtanh(x)

    model, wanted = nn.Sequential(Calls(6, 4)), {}
    with fastev.watch(model, writer):
        train(model, sgd(model), 1)
    writer.close()
    found = {tag[14:]: one for (tag, _), one in logged(run).items() if "()" in tag}
    assert len(found) == len(wanted) == 16
    for name, values in wanted.items():
        assert_holds(found[name if "#" in name else f"{name}()"], values)


@pytest.mark.parametrize("parts", [1, 3])
def test_the_norm_before_a_loops_own_clipping(writer, run, parts):
    model, wanted = Residual(), []
    optimizer = adam(model)
    with fastev.watch(model, writer):
        for step in range(6):
            optimizer.zero_grad()
            for part in range(parts):
                (100 * loss_of(model, step + part)).backward()
            wanted.append((step, pytest.approx(size := norm(p.grad for p in model.parameters()))))
            for parameter in model.parameters():
                parameter.grad.data /= size
            optimizer.step()
    writer.close()
    assert scalars(run)["health/grad_norm_unclipped"] == wanted


def test_the_weights_and_update_of_an_optimizer_that_perturbs_them(writer, run):
    def closure():
        (loss := model(batch()).square().mean()).backward()
        return loss

    model = mlp()
    optimizer, before = SAM(model.parameters(), torch.optim.SGD, lr=0.01), model[0].weight.clone()
    with fastev.watch(model, writer, updates=True):
        closure()
        optimizer.step(closure)
    writer.close()
    assert_holds(logged(run)["weights/0.weight", 0], before)
    assert_holds(logged(run)["updates/0.weight", 0], model[0].weight - before)


def test_a_dead_head_after_a_frozen_encoder(found):
    torch.manual_seed(0)
    frozen = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval().requires_grad_(False)
    model = nn.Sequential(frozen, nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
    nn.init.constant_(model[1].bias, -50)
    findings = found(model, 20, lambda step: model(batch(step, 32)[None]).square().mean())
    assert brief(findings) == [("dead_units", 0, "2")]


def test_one_block_of_many_that_grows(found):
    class Block(nn.Linear):
        gain = 1

        def forward(self, x):
            return x + self.gain * super().forward(x) / 10

    def loss_at(step):
        model[1][57].gain = 1.3**step
        return loss_of(model, step)

    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block(16, 16) for _ in range(110)))
    model = nn.Sequential(nn.Linear(6, 16), blocks, nn.Linear(16, 2))
    finding, *_ = found(model, 50, loss_at, adam(model, 1e-4))
    assert (finding.kind, finding.where[0]) == ("exploding", "1.57")
    assert "learning rate" not in finding.message


@pytest.mark.parametrize("cause", ["rate", "state"])
def test_nan_that_the_optimizer_writes_has_its_own_step(found, cause):
    def loss_at(step):
        if step == 22 and cause == "rate":
            optimizer.param_groups[0]["lr"] = math.nan
        elif step == 22:
            optimizer.state[model.stem.weight]["exp_avg_sq"][3, 1] = -1e9
        return loss_of(model, step)

    model = Residual()
    optimizer = adam(model)
    [finding] = found(model, 30, loss_at, optimizer)
    assert brief([finding]) == [("nonfinite", 22, "stem.weight")]
    assert "after this step's update" in finding.message


def test_a_norm_past_the_range_of_float32_squares(found):
    def loss_at(step):
        for layer in model if step == 5 else ():
            layer.weight.data *= 1e8
        return model(torch.cat([batch(step), batch(step)[:, :2]], 1)).mean()

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
    assert brief(found(model, 7, loss_at, checks={"nonfinite"})) == [("nonfinite", 5, "4")]


def test_nan_in_evaluation(writer, recwarn):
    model = Residual()
    with fastev.watch(model, writer) as watcher:
        train(model, adam(model), 2)
        with watcher.record(7), torch.no_grad():
            for step in range(3):
                faulty(model.eval(), 1, 1, torch.log)(step)
    assert brief(watcher.findings) == [("nonfinite", 7, "blocks.1")]
    assert f"fastev: {watcher.findings[0]}" in said(recwarn)


def test_a_warning_has_the_users_line_and_no_escape_code(writer, run, recwarn):
    model = nn.Sequential()
    model.add_module(name := "red\x1b[31m\nlayer", nn.Linear(6, 2))
    with fastev.watch(model, writer, prefix="a\tb") as watcher:
        model(batch().log()).sum().backward()
        watcher.step()
    writer.close()
    [warning], [finding] = recwarn, fastev.read(run)["."].findings
    assert warning.filename == __file__ and str(warning.message).isprintable()
    assert (finding.where[1], finding.prefix, finding.rank) == (name, "a\tb", None)
    assert r"red\x1b[31m\nlayer" in finding.message


@pytest.mark.parametrize("seed", range(6))
def test_norms_of_any_mix_of_tensors(writer, run, seed):
    torch.manual_seed(seed)
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.float16][: 1 + seed % 4]
    shapes = [(), (0,), (7,), (9000,), (3, 5), (600, 500), (2, 3, 4, 5)]
    model = nn.ParameterList(torch.zeros(s, dtype=d) for s in shapes[seed % 3 :] for d in dtypes)
    size = [1, 1e25, 1e-28][seed // 2]
    for one in model:
        one.grad = torch.randn_like(one) * (1 if one.dtype is torch.float16 else size)
    model[-1].grad = model[-1].grad.contiguous(memory_format=torch.channels_last)
    with fastev.watch(model, writer, activations=False, checks={"spike"}) as watcher:
        watcher.step()
    writer.close()
    wanted = pytest.approx(norm(one.grad for one in model), rel=1e-5, abs=0)
    assert scalars(run)["health/grad_norm_unclipped"] == [(0, wanted)]


def test_a_device_takes_the_gradients_norms_in_a_few_operations(writer, monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", "torch")
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(100)))
    with fastev.watch(model, writer, checks={"spike"}) as watcher:
        for _ in range(6):
            loss = model(batch()).sum()
            with torch.profiler.profile() as profile:
                loss.backward()
            watcher.step()
    top = [e for e in profile.events() if not e.cpu_parent]
    ends = max(e.time_range.end for e in top if e.name.startswith("autograd::"))
    after = [e.name for e in top if e.time_range.start >= ends]
    assert "aten::_foreach_norm" in after and len(after) <= 10, after
