"""The programs of the findings' benchmark get the same findings on the host and on a device."""

import functools

import pytest
import torch

from benchmarks.findings import measure
from benchmarks.trials import RUNS
from tests.sweeps import sampled


@pytest.mark.parametrize(
    "run", sampled([one for one in RUNS if not one.pretrained], 3), ids=lambda run: run.name
)
def test_both_paths_find_the_same(run, monkeypatch, request):
    def found(kernel):
        monkeypatch.setenv("FASTEV_KERNEL", kernel)
        result = measure(run, 0)
        findings = filter(None, [result["right"], *result["others"]])
        return [(one["kind"], one["step"], one["where"][0]) for one in findings]

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    assert found("torch") == found("numpy")
