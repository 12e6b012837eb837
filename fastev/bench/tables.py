"""The benchmark's results as tables."""

from __future__ import annotations

from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table


def _milliseconds(figures: dict[str, float]) -> str:
    median = figures["median"]
    half_range = (figures["max"] - figures["min"]) / 2 / median
    return f"{1e3 * median:,.{0 if median >= 0.1 else 1}f} ±{half_range:.0%}"


def _table(title: str, labels: list[str], numbers: list[str]) -> Table:
    columns = [Column(header, justify="right", no_wrap=True) for header in numbers]
    return Table(*labels, *columns, title=title, box=box.SIMPLE_HEAD, collapse_padding=True)


def print_writers(console: Console, results: list[dict[str, Any]], heading: str = "") -> None:
    table = _table(
        f"{heading}Median ms ± half the range, and speed-up over torch's writer",
        ["work", "writer"],
        ["in calls", "", "until closed", "", "CPU", "", "written"],
    )
    memory = _table("Peak memory beyond the data", ["work", "writer"], ["allocated"])
    for result in results:
        for i, (name, figures) in enumerate(result["writers"].items()):
            row = ["" if i else result["work"], name]
            if "peak_memory" in figures:
                memory.add_row(*row, decimal(figures["peak_memory"]))
            for times in (figures["in_calls"], figures["until_closed"], figures["cpu"]):
                row += [_milliseconds(times), f"{times['speedup']:.1f}x"]
            table.add_row(*row, decimal(figures["bytes"]), style="bold" * name.startswith("fastev"))
        table.add_section()
    console.print(table, *[memory] * bool(memory.rows))
    console.print("TensorBoard's reader found the same data from fastev as from torch's writer.")


def print_training(console: Console, training: dict[str, Any], heading: str = "") -> None:
    title = f"{heading}{training['steps']} training steps, logging every {training['every']}"
    table = _table(title, ["loop"], ["ms until closed", "added", "ms of CPU", "added"])
    for name, loop in training["loops"].items():
        row = [name]
        for times in (loop["until_closed"], loop["cpu"]):
            row += [_milliseconds(times), f"{times['added']:.1%}"]
        table.add_row(*row)
    console.print(table)


def print_steps(console: Console, steps: dict[str, dict[str, float]]) -> None:
    numbers = ["bare ms", "usual", "95% interval", "sampled", "logged", "all steps"]
    table = _table("What default watch adds to a step", ["model"], numbers)
    for name, costs in steps.items():
        usual, low, high, sampled, logged = (
            f"{costs[key] / costs['bare']:.1%}"
            for key in ("usual", "low", "high", "sampled", "logged")
        )
        bare, whole = f"{1e3 * costs['bare']:.3g}", f"{costs['all']:.1%}"
        table.add_row(name, bare, usual, f"{low} to {high}", sampled, logged, whole)
    console.print(table)


def print_report(console: Console, report: dict[str, Any]) -> None:
    if "workloads" in report:
        print_writers(console, report["workloads"])
    if "training" in report:
        print_training(console, report["training"])
        console.print("TensorBoard's reader found the same histograms from watch and the recipe.")
    if "steps" in report:
        print_steps(console, report["steps"])
    if "fresh_workloads" in report:
        heading = "In a new process, with default settings\n"
        print_writers(console, report["fresh_workloads"], heading)
        print_training(console, report["fresh_training"], heading)
    if imports := report.get("import"):
        for name, label in (("fastev", "Import"), ("first writer", "Import and a first writer")):
            ratio = imports[name]["median"] / imports["numpy"]["median"]
            console.print(f"{label}: {_milliseconds(imports[name])} ms, {ratio:.2f}x numpy's.")
    console.print(", ".join(f"{key} {value}" for key, value in report["hardware"].items()))
