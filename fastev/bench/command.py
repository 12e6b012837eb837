"""`python -m fastev bench`."""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Callable
from typing import Any

from fastev.runtime.diagnostics import require

_PARTS = ["writers", "training", "steps", "launches", "fresh", "import"]


def bench(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fastev bench", description="Measure fastev beside torch's SummaryWriter."
    )
    parser.add_argument("--quick", action="store_true", help="smaller work and no compiled kernel")
    parser.add_argument("--json", metavar="FILE", help="also write the figures to FILE")
    parser.add_argument("--device", default="cpu", help="where the tensors are: cpu or cuda")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="parts to run")
    options = parser.parse_args(argv)
    try:
        for module in ("rich", "torch", "tensorboard", "PIL", "sklearn"):
            require(module, "bench", "the benchmark")
    except ImportError as error:
        parser.error(str(error))
    import torch
    from rich.console import Console

    from fastev.bench.tables import print_report

    try:
        torch.zeros(1, device=options.device).item()
    except (RuntimeError, AssertionError) as error:
        parser.error(f"cannot use the device {options.device!r}: {error}")
    if options.json:
        try:  # Before the minutes of work, not after.
            open(options.json, "a").close()
        except OSError as error:
            parser.error(str(error))
    report = _measure(options.only, options.quick, options.device)
    print_report(Console(highlight=False, markup=False), report)
    if options.json:
        with open(options.json, "w", encoding="utf-8") as file:
            json.dump(report, file, indent=2)


def _measure(parts: list[str], quick: bool, device: str) -> dict[str, Any]:
    from rich.console import Console

    from fastev.bench import fresh, measuring, models, training
    from fastev.bench.steps import STUBBED, step_costs
    from fastev.bench.workloads import fresh_workloads, workloads

    progress = Console(stderr=True, highlight=False, markup=False)
    rounds, loops, pairs, processes, imports = (1, 1, 17, 1, 1) if quick else (7, 3, 200, 3, 21)
    steps, every = (1 if quick else 100, 1) if device == "cpu" else (100 if quick else 1000, 100)
    report: dict[str, Any] = {"hardware": measuring.hardware(device)}
    with progress.status("measuring"):
        field = measuring.contenders(jit=not quick, device=device)
        if "writers" in parts:
            report["workloads"] = []
            for workload in workloads(quick, device):
                progress.print(workload.name)
                report["workloads"].append(measuring.compare(workload, field, rounds))
        if "training" in parts:
            progress.print("a training loop")
            observers = training.observers(field)
            report["training"] = training.compare_training(observers, steps, every, loops, device)
        cases: list[tuple[str, Callable[[], models.Setup], str | None]] = []
        if "steps" in parts:
            cases += [("MLP", models.mlp, None)]
            if not quick:
                cases += [("CNN", models.cnn, None), ("4-layer GPT-2", models.small_gpt2, None)]
        if "launches" in parts:
            cases += [("narrow GPT-2", models.narrow_gpt2, None)]
            if device == "cpu" and not quick:
                cases += [("narrow GPT-2, device's path", models.narrow_gpt2, STUBBED)]
        for name, setup, kernel in cases:
            progress.print(f"each kind of step: {name}")
            make = functools.partial(models.Training, setup, device)
            report.setdefault("steps", {})[name] = step_costs(make, pairs, kernel)
        if "fresh" in parts:
            progress.print("new processes")
            jit = field[-1].name == "fastev jit"
            report["fresh_workloads"] = [
                fresh.compare(make, jit and kernels, processes)
                for make, kernels in fresh_workloads(quick, device)
            ]
            report["fresh_training"] = fresh.compare_training(steps, every, processes, device)
        if "import" in parts:
            progress.print("importing")
            report["import"] = measuring.import_times(imports)
    return report
