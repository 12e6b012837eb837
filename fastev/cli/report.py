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


def print_writers(console: Console, results: list[dict[str, Any]]) -> None:
    table = _table(
        "Median ms ± half the range, and speed-up over torch's writer",
        ["work", "writer"],
        ["in calls", "", "until closed", "", "written"],
    )
    memory = _table("Peak memory beyond the data", ["work", "writer"], ["allocated"])
    for result in results:
        for i, (name, figures) in enumerate(result["writers"].items()):
            cells = ["" if i else result["work"], name]
            if "peak_memory" in figures:
                memory.add_row(*cells, decimal(figures["peak_memory"]))
            for times in (figures["in_calls"], figures["until_closed"]):
                cells += [_milliseconds(times), f"{times['speedup']:.1f}x"]
            table.add_row(
                *cells, decimal(figures["bytes"]), style="bold" * name.startswith("fastev")
            )
        table.add_section()
    console.print(table, *[memory] * bool(memory.rows))
    console.print("TensorBoard's reader found the same data from fastev as from torch's writer.")


def print_training(console: Console, training: dict[str, Any]) -> None:
    title = f"{training['steps']} training steps, logging every {training['every']}"
    table = _table(title, ["loop"], ["ms until closed", "added"])
    for name, loop in training["loops"].items():
        table.add_row(name, _milliseconds(loop), f"{loop['added']:.1%}")
    console.print(table)


def print_report(console: Console, report: dict[str, Any]) -> None:
    print_writers(console, report["workloads"])
    print_training(console, training := report["training"])
    idle, step = report["unlogged_step_seconds"], training["loops"]["bare"]["median"]
    share = idle * training["steps"] / step
    console.print(f"A step that watch does not log: {1e6 * idle:+.0f} µs, {share:+.2%} of a step.")
    imports = report["import"]
    for name, label in (("fastev", "Import"), ("first writer", "Import and a first writer")):
        ratio = imports[name]["median"] / imports["numpy"]["median"]
        console.print(f"{label}: {_milliseconds(imports[name])} ms, {ratio:.2f}x numpy's import.")
    console.print(", ".join(f"{key} {value}" for key, value in report["hardware"].items()))
