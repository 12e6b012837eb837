import pytest

from fastev import SummaryWriter


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def writer(run):
    with SummaryWriter(run) as writer:
        yield writer
