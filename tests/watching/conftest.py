import pytest
import torch

import fastev
from fastev import SummaryWriter
from tests.watching.models import said
from tests.watching.planted import adam, fit


@pytest.fixture(autouse=True)
def one_thread():
    """These models are too small to gain from more, and spinning threads slow a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def no_surprises(capsys):
    """A failure in a hook becomes a warning, which is printed where no test expects it."""
    yield
    assert "fastev:" not in capsys.readouterr().err


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def writer(run):
    with SummaryWriter(run) as writer:
        yield writer


@pytest.fixture(params=["host", "device"])
def either_path(request, monkeypatch):
    """The torch kernel sends CPU tensors the way that a device's go."""
    if request.param == "device":
        monkeypatch.setenv("FASTEV_KERNEL", "torch")


@pytest.fixture
def found(writer, recwarn):
    """Trains a model under `watch`, and gives its findings. Each must have been one warning."""

    def run(model, steps, loss_at=None, optimizer=None, clip=None, **options):
        optimizer = optimizer or adam(model)
        with fastev.watch(model, writer, optimizer=optimizer, **options) as watcher:
            fit(model, optimizer, steps, loss_at, clip)
        writer.close()
        assert said(recwarn) == [f"fastev: {finding}" for finding in watcher.findings]
        return watcher.findings

    return run
