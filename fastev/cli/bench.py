"""`python -m fastev bench`."""

from __future__ import annotations

import argparse
import json
from typing import Any

from fastev.diagnostics import require


def bench(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fastev bench", description="Measure fastev beside torch's SummaryWriter."
    )
    parser.add_argument("--quick", action="store_true", help="smaller work and no compiled kernel")
    parser.add_argument("--json", metavar="FILE", help="also write the figures to FILE")
    parser.add_argument("--device", default="cpu", help="where the tensors are: cpu or cuda")
    options = parser.parse_args(argv)
    try:
        for module in ("rich", "torch", "tensorboard", "PIL", "sklearn"):
            require(module, "bench", "the benchmark")
    except ImportError as error:
        parser.error(str(error))
    import torch
    from rich.console import Console

    from fastev.cli.report import print_report

    try:
        torch.zeros(1, device=options.device).item()
    except (RuntimeError, AssertionError) as error:
        parser.error(f"cannot use the device {options.device!r}: {error}")
    if options.json:
        try:  # Before the minutes of work, not after.
            open(options.json, "a").close()
        except OSError as error:
            parser.error(str(error))
    report = _measure(options.quick, options.device)
    print_report(Console(highlight=False, markup=False), report)
    if options.json:
        with open(options.json, "w", encoding="utf-8") as file:
            json.dump(report, file, indent=2)


def _measure(quick: bool, device: str) -> dict[str, Any]:
    from rich.console import Console

    from fastev.cli import measuring, training
    from fastev.cli.workloads import workloads

    progress = Console(stderr=True, highlight=False, markup=False)
    rounds, loops, idles, imports = (2, 1, 1, 1) if quick else (7, 7, 60, 21)
    report: dict[str, Any] = {"hardware": measuring.hardware(device), "workloads": []}
    with progress.status("measuring"):
        field = measuring.contenders(jit=not quick, device=device)
        for workload in workloads(quick, device):
            progress.print(workload.name)
            report["workloads"].append(measuring.compare(workload, field, rounds))
        progress.print("a training loop")
        steps, every = (1 if quick else 10, 1) if device == "cpu" else (100 if quick else 1000, 100)
        observers = training.observers(field)
        report["training"] = training.compare_training(observers, steps, every, loops, device)
        report["unlogged_step_seconds"] = training.unlogged_step_seconds(20, idles)
        progress.print("importing")
        report["import"] = measuring.import_times(imports)
    return report
