"""`fastev ls`."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from fastev.cli.source import add_source, load
from fastev.cli.terminal import Parser
from fastev.reading.runs import Run
from fastev.runtime.diagnostics import printable

_HEADINGS = ("tag", "kind", "points", "steps", "last")
_POINTS = _HEADINGS.index("points")
_LONGEST_TEXT = 60


def ls(argv: list[str]) -> None:
    parser = Parser("ls", "List runs and their tags, with kinds, points, steps and last values.")
    add_source(parser)
    options = parser.parse_args(argv)
    runs = load(options.path, options.runs, options.tags)
    for place, (name, run) in enumerate(runs.items()):
        print("\n" * bool(place) + printable(name))
        rows = [[printable(cell) for cell in row] for row in _rows(run, not options.tags)]
        nothing = "no tags match" if options.tags else "no tags"
        for line in _aligned([list(_HEADINGS), *rows]) if rows else [nothing]:
            print(f"  {line}")


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."


_KINDS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "scalars": ("scalar", "{:.6g}".format),
    "histograms": ("histogram", "mean {0.mean:.3g}, std {0.std:.3g}".format),
    "text": ("text", _shortened),
    "images": ("image", lambda encoded: f"{len(encoded):,} bytes"),
}


def _rows(run: Run, everything: bool) -> Iterator[tuple[str, ...]]:
    for attribute, (kind, shown) in _KINDS.items():
        for tag, series in getattr(run, attribute).items():
            low, high = series.steps.min(), series.steps.max()
            steps = f"{low} to {high}" if low < high else str(low)
            yield tag, kind, f"{len(series):,}", steps, shown(series.values[-1])
    if everything:
        for name, value in run.hparams.items():
            text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
            yield name, "hparam", "", "", _shortened(text)
        for finding in run.findings:
            yield finding.kind, "finding", "", str(finding.step), _shortened(finding.text)


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + gap for cell, gap in zip(row, gaps, strict=True)]
        cells[_POINTS] = gaps[_POINTS] + row[_POINTS]
        yield "  ".join(cells).rstrip()


def _width(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    letters = (one for one in text if not unicodedata.combining(one))
    return sum(1 + (unicodedata.east_asian_width(one) in "WF") for one in letters)
