"""`watcher.record`."""

import pytest
import torch
from torch import nn

import fastev
from tests.watching.models import assert_holds, batch, hook_count, logged, mlp, sgd, steps, train


def test_record_logs_an_epoch_once(writer, run):
    model, twin = mlp(), mlp()
    optimizer, twins = sgd(model), sgd(twin)
    with fastev.watch(model, writer, optimizer=optimizer, every=None, checks=False) as watcher:
        with watcher.record(7):
            train(model, optimizer, 3)
            optimizer.zero_grad()
        assert hook_count(model) == 0
        train(model, optimizer, 2)
    writer.close()
    outputs, weights = [], []
    twin[1].register_forward_hook(lambda module, args, output: outputs.append(output))
    twins.register_step_pre_hook(lambda *_: weights.append(twin[0].weight.detach().clone()))
    train(twin, twins, 3)
    assert set(map(tuple, steps(run).values())) == {(7,)}
    assert_holds(logged(run)["activations/1", 7], *outputs)
    assert_holds(logged(run)["weights/0.weight", 7], weights[-1])
    assert_holds(logged(run)["grads/0.weight", 7], twin[0].weight.grad)


def test_record_beside_every_goes_under_eval(writer, run):
    model = mlp()
    optimizer = sgd(model)
    with fastev.watch(model, writer, optimizer=optimizer, every=1) as watcher:
        train(model, optimizer, 1)
        with watcher.record(0), torch.inference_mode():
            model.eval()(batch(1, rows=9))
            with pytest.raises(RuntimeError, match="already recording"), watcher.record(1):
                pass
        weight, relu = model[0].weight.detach().clone(), model[:2].eval()(batch(1, rows=9))
        train(model.train(), optimizer, 1)
    writer.close()
    found = logged(run)
    assert_holds(found["eval/activations/1", 0], relu)
    assert_holds(found["eval/weights/0.weight", 0], weight)
    assert [found["activations/1", step].num for step in (0, 1)] == [40, 40]


def test_a_long_record_takes_bounded_memory(tmp_path):
    model = nn.ReLU()
    x = torch.randn(100_000)
    with (
        fastev.SummaryWriter(tmp_path, max_pending_bytes=1 << 20) as writer,
        fastev.watch(model, writer, every=None) as watcher,
        watcher.record(0),
    ):
        for _ in range(100):
            model(x)
            assert writer._pipeline.pending_bytes <= 1 << 20
    assert logged(tmp_path)["activations/output", 0].num == 10_000_000
