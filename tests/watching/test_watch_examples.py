"""The examples of `watch` log what they promise."""

import runpy

import pytest

from tests.readers import ROOT, scalars
from tests.watching.models import logged, names, steps_but_final


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    """Runs an example, and returns the directory that it tells its user to open."""

    def run(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        printed = capsys.readouterr()
        assert "fastev:" not in printed.err
        last = printed.out.splitlines()[-1]
        return tmp_path / last.removeprefix("tensorboard --logdir ")

    return run


def test_digits(example):
    run = example("digits.py")
    assert names(run, "activations") == {"relu1", "relu2", "tanh", "output"}
    assert set(map(tuple, steps_but_final(run).values())) == {tuple(range(0, 240, 10))}
    assert logged(run)["activations/tanh", 30].num == 50 * 32  # Just after an evaluation.
    assert len(scalars(run)["train/loss"]) == 240
    assert scalars(run)["held_out/accuracy"][-1][1] > 0.95


def test_unet_plus_plus(example):
    run = example("unet_plus_plus.py")
    blocks = [f"nodes.{level}.{column}" for level in range(3) for column in range(3 - level)]
    relus = {f"{block}.relu{call}" for block in blocks for call in ("", "#1")}
    assert names(run, "activations") == relus | {*blocks, "head.1", "output"}
    (_, first), *_, (_, last) = scalars(run)["loss"]
    assert last < first / 3
    (_, first), *_, (_, last) = scalars(run)["health/saturated/head.1"]
    assert last > first
