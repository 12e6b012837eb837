"""Every call that torch's writer accepts binds to ours in the same way."""

import inspect

import pytest
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from fastev import SummaryWriter

METHODS = [
    name
    for name, member in vars(TorchWriter).items()
    if inspect.isfunction(member) and (name.endswith("__") or not name.startswith("_"))
]


def assert_extends(ours, theirs):
    mine, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]
        for method in (ours, theirs)
    )
    assert mine[: len(expected)] == expected
    for _, kind, default in mine[len(expected) :]:
        assert kind is inspect.Parameter.KEYWORD_ONLY and default is not inspect.Parameter.empty


@pytest.mark.parametrize("name", [*METHODS, "_get_file_writer"])
def test_torchs_parameters_come_first_and_new_ones_are_optional_keywords(name):
    assert_extends(getattr(SummaryWriter, name), getattr(TorchWriter, name))


def test_the_file_writer_too(tmp_path):
    with SummaryWriter(tmp_path) as ours, TorchWriter(tmp_path) as theirs:
        names = {name for name in vars(type(theirs.file_writer)) if not name.startswith("_")}
        for name in names:
            assert_extends(getattr(ours.file_writer, name), getattr(theirs.file_writer, name))
        assert not {name for name in vars(theirs) if not hasattr(ours, name)}
