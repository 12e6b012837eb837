"""Trackers wrap the writers' methods, and programs override them. Both see what they did before."""

import functools
import inspect

import numpy as np
import pytest
import tensorboardX
import torch
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import fastev
from fastev.integrations._tensorboardx import SummaryWriter as StandIn
from tests.readers import scalars

STOCK, OURS = (TorchWriter, tensorboardX.SummaryWriter), (fastev.SummaryWriter, StandIn)
IMAGE, ROW = np.zeros((3, 4, 5), np.uint8), np.array([0.0, 1.0])


def use(writer):
    writer.add_scalar("scalar", 1.0, 1)
    writer.add_scalars("scalars", {"a": 1.0}, 2)
    writer.add_histogram("histogram", ROW, 3)
    writer.add_histogram_raw("raw", 0, 1, 2, 1, 1, [1], [2], 3)
    writer.add_text("text", "x", 4)
    writer.add_image("image", IMAGE, 5)
    writer.add_images("images", IMAGE[None], 6)
    writer.add_image_with_boxes("boxes", IMAGE, np.array([[0, 0, 1, 1]]), 7)
    writer.add_figure("a figure", Figure((1, 2)), 8)
    writer.add_figure("figures", [Figure((1, 2)), Figure((1, 2))], 9)
    writer.add_pr_curve("curve", ROW, ROW, 10)
    writer.add_mesh("mesh", np.ones((1, 2, 3)))
    writer.add_embedding(np.eye(2))
    writer.add_graph(torch.nn.ReLU(), torch.ones(1))
    writer.add_custom_scalars_multilinechart(["a"])
    writer.add_custom_scalars_marginchart(["a", "b", "c"])
    writer.add_hparams({"lr": 0.1}, {"best loss": 0.5}, global_step=11)


def noting(method, seen, owner):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        given = inspect.signature(method).bind(*args, **kwargs).arguments
        about = [given.get(name) for name in ("tag", "scalar_value", "global_step", "dataformats")]
        seen.append((owner, method.__name__, *about, np.shape(given.get("img_tensor"))))
        return method(*args, **kwargs)

    return wrapper


def adders(kind):
    return {name: getattr(kind, name) for name in dir(kind) if name.startswith("add_")}


@pytest.mark.parametrize("used", [0, 1], ids=["torch", "tensorboardX"])
def test_wrappers_on_both_classes(tmp_path, monkeypatch, used):
    def calls_seen(kinds, run):
        seen = []
        for owner, kind in enumerate(kinds):
            for name, method in adders(kind).items():
                monkeypatch.setattr(kind, name, noting(method, seen, owner))
        with kinds[used](str(run)) as writer:
            use(writer)
        return seen, [scalars(folder) for folder in run.glob("[1-9]*.*")]

    assert calls_seen(OURS, tmp_path / "ours") == calls_seen(STOCK, tmp_path / "stock")


@pytest.mark.parametrize("used", [0, 1], ids=["torch", "tensorboardX"])
def test_overrides_in_a_subclass(tmp_path, used):
    def calls_seen(kind, run):
        seen = []
        overrides = {name: noting(method, seen, 0) for name, method in adders(kind).items()}
        with type("Mine", (kind,), overrides)(str(run)) as writer:
            use(writer)
        return seen

    assert calls_seen(OURS[used], tmp_path / "ours") == calls_seen(STOCK[used], tmp_path / "stock")


def test_a_wrapper_of_torchs_class_sees_nothing_of_the_other(tmp_path, monkeypatch):
    for name in ("__init__", "flush", "close"):
        monkeypatch.setattr(fastev.SummaryWriter, name, None)
    with StandIn(tmp_path) as writer:
        writer.add_scalar("a", 1, 2)
        writer.flush()
    assert scalars(tmp_path) == {"a": [(2, 1)]}


@pytest.mark.parametrize("kind", OURS)
def test_a_subclass_may_keep_its_trackers_run(tmp_path, kind):
    with type("Mine", (kind,), {"_run": object(), "run": object()})(tmp_path) as writer:
        writer.add_scalar("a", 1, 2)
    assert scalars(tmp_path) == {"a": [(2, 1)]}
