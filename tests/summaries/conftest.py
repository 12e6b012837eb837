import itertools

import pytest
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import fastev


def _runner(tmp_path, kind):
    numbers = itertools.count()

    def run(calls):
        directory = tmp_path / f"{kind.__module__}.{next(numbers)}"
        with kind(directory) as writer:
            calls(writer)
        return directory

    return run


@pytest.fixture
def ours(tmp_path):
    """Makes `calls(writer)` in a fresh directory, and returns the directory."""
    return _runner(tmp_path, fastev.SummaryWriter)


@pytest.fixture
def torchs(tmp_path):
    """As `ours`, with torch's writer."""
    return _runner(tmp_path, TorchWriter)
