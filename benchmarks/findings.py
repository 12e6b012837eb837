"""How many planted faults `watch` finds, and how often it is wrong about a healthy run.

python -m benchmarks.findings [--half tuning] [--seeds 5] [--only 'spike/*'] [--json FILE]

With --verify, fastev takes no part: plain torch checks that each fault really occurs, and that each
healthy run really learns.
"""

import argparse
import contextlib
import dataclasses
import fnmatch
import json
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from .trials import RUNS
from .trials.catalogue import HALVES, learns
from .trials.evidence import Probe
from .trials.training import Trial, Watched


class Unwatched(Trial):
    def watch(self, model, optimizer):
        return contextlib.nullcontext()


def verify(run, seed):
    torch.manual_seed(seed)
    trial = Probe() if run.kind else Unwatched()
    curve = run.program(trial)
    holds, figure = run.evidence(trial, run.begins) if run.kind else learns(curve)
    print(f"{'ok' if holds else 'FAILED':6} {run.name}, seed {seed}: {figure}", flush=True)
    return {"run": run.name, "seed": seed, "holds": holds, "figure": figure}


def measure(run, seed):
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(record=True):
        trial = Watched(directory)
        run.program(trial)
    right = next(filter(run.is_found_by, trial.findings), None)
    return {
        "run": run.name,
        "half": run.half,
        "seed": seed,
        "kind": run.kind,
        "places": run.places,
        "begins": run.begins,
        "right": right and dataclasses.asdict(right),
        # A finding that only `close` brought to light counts as told at the end of the run.
        "delay": right and trial.told_at.get(right, trial.step) - run.begins,
        "others": [dataclasses.asdict(one) for one in trial.findings if one is not right],
    }


def print_mistakes(result):
    if not result["kind"]:
        verdict = "False alarm"
    elif result["right"]:
        verdict = "Extra"
    else:
        place = " or ".join(map(repr, result["places"])) or "any place"
        verdict = f"Miss ({place}, from step {result['begins']})"
    if result["others"] or (result["kind"] and not result["right"]):
        print(f"{verdict}: {result['run']}, seed {result['seed']}")
    for one in result["others"]:
        print(f"    {one['kind']} at step {one['step']} in {one['where'][:3]}: {one['message']}")
    sys.stdout.flush()


def print_row(label, faults):
    delays = [result["delay"] for result in faults if result["right"]]
    extra = statistics.fmean(len(result["others"]) for result in faults)
    delay = f"{statistics.median(delays):g} / {max(delays)}" if delays else "-"
    found = f"{len(delays)} of {len(faults)}"
    print(f"{label:14}{found:>12}{len(delays) / len(faults):7.1%}{extra:8.2f}{delay:>22}")


def print_summary(half, results):
    faults = [result for result in results if result["kind"]]
    healthy = [result for result in results if not result["kind"]]
    print(f"\nThe {half} half")
    if faults:
        print(f"{'Kind':14}{'Found':>19}{'Extra':>8}{'Delay, median / most':>22}")
        for kind in dict.fromkeys(result["kind"] for result in faults):
            print_row(kind, [result for result in faults if result["kind"] == kind])
        print_row("all", faults)
    if sudden := [r for r in faults if r["right"] and r["kind"] in ("nonfinite", "spike")]:
        exact = sum(result["right"]["step"] == result["begins"] for result in sudden)
        print(f"Of {len(sudden)} NaNs and spikes found, {exact} have the exact step.")
    if healthy:
        counts = [len(result["others"]) for result in healthy]
        print(
            f"Healthy: {sum(counts)} findings, in {sum(map(bool, counts))} of {len(counts)} runs."
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--half", choices=HALVES, help="one half of the runs, instead of both")
    parser.add_argument("--seeds", type=int, default=5, help="how many seeds, counted from 0")
    parser.add_argument("--only", default="*", metavar="GLOB", help="runs by kind/name")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every result here")
    parser.add_argument("--no-pretrained", action="store_true", help="leave out the fine-tunes")
    parser.add_argument("--summary", action="store_true", help="print nothing of single runs")
    parser.add_argument("--verify", action="store_true", help="check the runs, without fastev")
    options = parser.parse_args()
    trials = [
        (run, seed)
        for run in RUNS
        if options.half in (None, run.half)
        and fnmatch.fnmatchcase(run.name, options.only)
        and not (run.pretrained and options.no_pretrained)
        for seed in range(options.seeds)
    ]
    if not trials:
        parser.error("these options select no run; names look like spike/target_in_the_wrong_unit")

    torch.set_num_threads(1)
    results = []
    for run, seed in trials:
        results.append(verify(run, seed) if options.verify else measure(run, seed))
        if not (options.verify or options.summary):
            print_mistakes(results[-1])
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.verify:
        failed = sum(not result["holds"] for result in results)
        sys.exit(f"{failed} of {len(results)} runs are not what they claim." if failed else 0)
    for half in HALVES:
        if chosen := [result for result in results if result["half"] == half]:
            print_summary(half, chosen)


if __name__ == "__main__":
    main()
