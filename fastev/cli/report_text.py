"""The report as text for one screen, and as JSON."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastev.checks.base import Curve
from fastev.report.contents import Contents
from fastev.report.curves import group_starts
from fastev.report.summary import Json, summary, verdict
from fastev.runtime.diagnostics import printable

_BARS, _SPARK = "▁▂▃▄▅▆▇█", 20
_RUNS_IN_FULL, _QUIET_RUNS, _LOSSES, _LAYERS = 2, 20, 5, 6


def as_json(runs: Mapping[str, Contents]) -> str:
    return json.dumps(_strict({name: summary(run) for name, run in runs.items()}), indent=2)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the text that `float` reads."""
    if isinstance(value, dict):
        return {key: _strict(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_text(runs: Mapping[str, Contents], width: int) -> str:
    """A few runs are shown in full. Of more, each gets its findings and one line."""
    if len(runs) <= _RUNS_IN_FULL:
        return "\n\n".join("\n".join(_in_full(name, run, width)) for name, run in runs.items())
    return "\n".join(_in_brief(runs, width))


def _in_full(name: str, run: Contents, width: int) -> Iterator[str]:
    facts = summary(run)
    yield printable(name) + (", steps {} to {}".format(*facts["steps"]) if facts["steps"] else "")
    if facts["watched_steps"]:
        yield "watch counts in other units: its steps go from {} to {}".format(
            *facts["watched_steps"]
        )
    yield ""
    if run.findings:
        yield "Findings"
        yield from _findings(run, width)
    else:
        yield verdict(run)
    if run.losses:
        yield "\nLosses"
        rows = [[tag, *_loss(run.losses[tag], one)] for tag, one in facts["losses"].items()]
        yield from _table(rows, _LOSSES)
    if facts["layers"]:
        yield "\nLayers that stand out"
        yield from _table([_layer(**one) for one in facts["layers"]], _LAYERS)


def _in_brief(runs: Mapping[str, Contents], width: int) -> Iterator[str]:
    troubled = [name for name, run in runs.items() if run.findings]
    yield f"{len(runs)} runs, {len(troubled) or 'none'} with findings"
    for name in troubled:
        yield f"\n{printable(name)}"
        yield from _findings(runs[name], width)
    rows = []
    for name in sorted(runs, key=lambda name: name not in troubled):
        if losses := runs[name].losses:
            tag = max(losses, key=lambda tag: len(losses[tag].steps))
            rows.append([name, tag, *_loss(losses[tag], summary(runs[name])["losses"][tag])[:2]])
        else:
            rows.append([name, "no loss", "", ""])
    yield "\nLosses"
    yield from _table(rows, _QUIET_RUNS)
    yield "\nFor a run's other losses and its layers, name it with --runs."


def _findings(run: Contents, width: int) -> Iterator[str]:
    for finding in run.findings:
        when, place = f"step {finding.step}", run.place_of(finding)
        if place is not None:
            when = f"watch's {when} (near {place:,.12g} on the run's own curves)"
        text = printable(f"{finding.kind}, {when}: {finding.text}")
        yield textwrap.fill(
            text, width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
        )


def _loss(curve: Curve, course: Json) -> list[str]:
    first, lowest, last = course["first"], course["lowest"], course["last"]
    return [
        _spark(curve),
        f"{first['value']:.3g} -> {last['value']:.3g}",
        f"lowest {lowest['value']:.3g} at step {lowest['step']}",
    ]


def _spark(curve: Curve) -> str:
    """Each bar is the largest of its stretch, and `!` has a NaN or an infinity."""
    values = np.where(np.isfinite(curve.values), curve.values, np.nan).astype(np.float64)
    highs = np.maximum.reduceat(values, group_starts(len(values), _SPARK))
    sound = ~np.isnan(highs)
    if sound.any():
        flat = 0.0
        if highs[sound].min() > 0:
            highs, flat = np.log(highs), 0.25  # So that a small wobble looks small.
        highs = (highs - highs[sound].min()) / (max(np.ptp(highs[sound]), flat) or 1)
    return "".join("!" if math.isnan(x) else _BARS[round(x * (len(_BARS) - 1))] for x in highs)


def _layer(what: str, name: str, value: float, usual: float) -> list[str]:
    against = "at first" if what.startswith("most grown") else "median"
    return [what, name, f"{value:.3g} ({against} {usual:.3g})"]


def _table(rows: Sequence[Sequence[str]], most: int) -> Iterator[str]:
    shown = [list(map(printable, row)) for row in rows[:most]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    for row in shown:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
    if len(rows) > most:
        yield f"  and {len(rows) - most} more, which --json lists"
