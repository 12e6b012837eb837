"""Many scenarios in one pair of real processes, over gloo on loopback.

A module of scenarios runs as `python -m MODULE DIRECTORY`. Each scenario takes a rank and a writer
to `DIRECTORY/<name>/<rank>`, and returns what its test needs besides.
"""

import contextlib
import datetime
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

import fastev
from tests.integrations.programs import launch_ranks
from tests.readers import ROOT
from tests.watching.models import logged


def run_scenarios(scenarios):
    """They are by name. Any more arguments of the program pick among them."""
    directory, results = Path(sys.argv[1]), {}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    rank = dist.get_rank()
    for name in sys.argv[2:] or scenarios:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with fastev.SummaryWriter(directory / name / str(rank)) as writer:
                result = scenarios[name](rank, writer)
        ours = [str(one.message) for one in said if str(one.message).startswith("fastev: ")]
        results[name] = result, ours
        if dist.is_initialized():
            dist.barrier()
    torch.save(results, directory / f"{rank}.pt")
    if dist.is_initialized():
        dist.destroy_process_group()


def outcomes(module, directory):
    """Run the pair, and return what gives a scenario's outcome on a rank."""
    launch_ranks("-m", module, directory, cwd=ROOT)
    results = [torch.load(directory / f"{rank}.pt", weights_only=False) for rank in "01"]

    def of(name, rank=0, warns=False):
        run = directory / name / str(rank)
        result, said = results[rank][name]
        assert warns or not said, said
        first = {tag: proto for (tag, _), proto in reversed(logged(run).items())}
        found = {tag: first[tag] for tag, _ in logged(run)}
        return SimpleNamespace(run=run, result=result, warnings=said, found=found)

    of.names = set(results[0])
    return of


@contextlib.contextmanager
def collectives():
    """Gives a list that gains each collective which runs in the block, with its largest shape."""
    found = []
    with torch.profiler.profile(record_shapes=True) as profile:
        yield found
    events = [event for event in profile.events() if event.name.startswith("gloo:")]
    found += [(event.name, max(event.input_shapes, default=[])) for event in events]


def told(findings):
    return [(one.kind, one.step, one.where[0], one.rank) for one in findings]
