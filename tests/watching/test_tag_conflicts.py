"""One tag holds one history, or a warning says how to keep two apart."""

import pytest
from torch import nn

import fastev
from tests.watching.models import batch, hook_count, mlp, names, said, sgd, steps, train


@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.parametrize("writers", ["one", "one for each", "closed, elsewhere"])
def test_a_cell_that_is_run_again_replaces_its_watcher(tmp_path, writers, auto):
    model = mlp()
    optimizer, opened = sgd(model), []
    for cell in range(3):
        if writers != "one" or not opened:
            opened.append(fastev.SummaryWriter(tmp_path / str(cell * ("elsewhere" in writers))))
        watcher = fastev.watch(model, opened[-1], optimizer="auto" if auto else optimizer, every=5)
        train(model, optimizer, 7)
        opened[-1].close() if "closed" in writers else opened[-1].flush()
    watcher.close()
    for writer in opened:
        writer.close()
    assert hook_count(model, optimizer) == 0
    runs = sorted(tmp_path.iterdir())
    assert [step for run in runs for step in steps(run)["activations/1"]] == (
        [0, 5] * 3 if "elsewhere" in writers else [0, 5, 7, 10, 14, 15, 20]
    )


def test_watchers_that_differ_work_side_by_side(writer, run, tmp_path):
    model = mlp()
    optimizer = sgd(model)
    with (
        fastev.SummaryWriter(tmp_path / "other") as other,
        fastev.watch(model, writer, optimizer=optimizer, every=2, grads=False, activations=False),
        fastev.watch(model, writer, optimizer=optimizer, every=3, weights=False),
        fastev.watch(model, writer, optimizer="auto", every=4, prefix="p"),
        fastev.watch(model, other, optimizer="auto", every=5, prefix="p"),
    ):
        train(model, optimizer, 6)
    writer.close()
    found = steps(run)
    assert (found["weights/0.bias"], found["grads/0.bias"]) == ([0, 2, 4, 6], [0, 3])
    assert found["p/activations/1"] == [0, 4]
    assert steps(tmp_path / "other")["p/activations/1"] == [0, 5]


def test_a_replaced_watcher_that_is_still_used_says_so(writer, recwarn):
    model = mlp()
    old = fastev.watch(model, writer)
    with fastev.watch(model, writer) as new:
        model(batch()).sum().backward()
        for watcher in (old, old, new):
            watcher.step()
    [warning] = said(recwarn)
    assert "replaced" in warning


@pytest.mark.parametrize("second", ["model", "selection", "writer"])
def test_two_watchers_under_one_tag(writer, run, recwarn, second):
    first = mlp()
    other = first if second == "selection" else mlp(1)
    with (
        fastev.SummaryWriter(run) as beside,
        fastev.watch(first, writer, optimizer="auto", every=1),
        fastev.watch(other, beside if second == "writer" else writer, optimizer="auto", grads="0"),
    ):
        optimizers = {model: sgd(model) for model in (first, other)}
        for model in [*optimizers] * 3:
            train(model, optimizers[model], 1)
    [warning] = said(recwarn)
    assert "prefix=" in warning


def test_a_tag_that_the_program_uses_too(writer, recwarn):
    model = mlp()
    optimizer = sgd(model)
    with fastev.watch(model, writer, optimizer=optimizer, every=1):
        for step in range(3):
            writer.add_histogram("weights/0.bias", batch(), step)
            train(model, optimizer, 1)
    writer.close()
    [warning] = said(recwarn)
    assert "'weights/0.bias'" in warning and "prefix=" in warning


def test_a_child_that_is_called_output(writer, run):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.output = nn.Linear(6, 2)

        def forward(self, x):
            return self.output(x).sum(1)

    model = Net()
    with fastev.watch(model, writer, activations=(Net, nn.Linear)) as watcher:
        model(batch())
        watcher.step()
    writer.close()
    assert names(run, "activations") == {"output", "(output)"}


def test_steps_that_go_back(writer, recwarn):
    model = mlp()
    optimizer = sgd(model)
    with fastev.watch(model, writer, optimizer=optimizer, every=10, step=lambda: number):
        for number in [0, 1, 2] * 3:  # noqa: B007
            train(model, optimizer, 1)
    [warning] = said(recwarn)
    assert "at step 0 after step 0" in warning and "step=" in warning
