"""Many scenarios in one pair of real processes, over gloo on loopback.

A module of scenarios runs as `python -m MODULE DIRECTORY`. Each scenario takes a rank and a writer
to `DIRECTORY/<name>/<rank>`, and returns what its test needs besides.
"""

import contextlib
import dataclasses
import datetime
import functools
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import fastev
from tests.integrations.programs import launch_ranks
from tests.readers import ROOT, histograms


def run_scenarios(scenarios):
    """They are by name. Any more arguments of the program pick among them."""
    directory, results = Path(sys.argv[1]), {}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    rank = dist.get_rank()
    for name in sys.argv[2:] or scenarios:
        dist.barrier()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with fastev.SummaryWriter(directory / name / str(rank)) as writer:
                result = scenarios[name](rank, writer)
        ours = [str(one.message) for one in said if str(one.message).startswith("fastev: ")]
        results[name] = result, ours
        torch.save(results, directory / f"{rank}.pt")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


@dataclasses.dataclass
class Outcome:
    run: Path
    result: object
    warnings: list[str]

    @functools.cached_property
    def found(self):
        """Each tag's first histogram."""
        return {tag: points[0][1] for tag, points in histograms(self.run).items()}


def outcomes(module, directory):
    """Run the pair, and return what gives a scenario's outcome on a rank."""
    launch_ranks("-m", module, directory, cwd=ROOT)
    results = [torch.load(directory / f"{rank}.pt", weights_only=False) for rank in "01"]

    def of(name, rank=0, warns=False):
        run = directory / name / str(rank)
        result, said = results[rank][name]
        assert warns or not said, said
        return Outcome(run, result, said)

    of.names = set(results[1])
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
