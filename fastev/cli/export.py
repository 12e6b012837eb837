"""`fastev export`."""

from __future__ import annotations

import contextlib
import csv
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastev.cli import tables
from fastev.cli.source import add_source, load
from fastev.cli.tables import Piece
from fastev.cli.terminal import Parser, Progress
from fastev.inputs.arrays import Array
from fastev.runtime.diagnostics import require

_FORMULA_OPENINGS = ("=", "+", "-", "@", "\t", "\r")


def export(argv: list[str]) -> None:
    parser = Parser("export", "Write the scalars of runs, or statistics of histograms, as a table.")
    add_source(parser)
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FILE", help="a .csv, .parquet or .jsonl file")
    add("--wide", action="store_true", help="a row for each step, and a column for each tag")
    add("--histograms", action="store_true", help="their statistics and quantiles, not scalars")
    add(
        "--overlaps",
        choices=["keep", "replace"],
        default="keep",
        help="where steps go back, keep all points (the default) or let the later ones win",
    )
    options = parser.parse_args(argv)
    write = _WRITERS.get(os.path.splitext(options.output)[1].lower())
    if write is None:
        parser.error(f"{options.output!r} must end in one of {', '.join(_WRITERS)}")
    if write is _write_parquet:
        require("pyarrow", "tables", "Parquet")
    source = tables.HISTOGRAMS if options.histograms else tables.SCALARS
    with _replacing(options.output) as draft:
        runs = load(options.path, options.runs, options.tags, options.overlaps)
        total = sum(len(one) for run in runs.values() for one in source.series(run).values())
        if not total:
            kind = "histograms" if options.histograms else "scalars"
            chosen = (
                f" whose tags match {' or '.join(map(repr, options.tags))}" if options.tags else ""
            )
            raise ValueError(f"there are no {kind}{chosen} in {options.path!r}")
        with Progress("writing") as progress:
            done = 0

            def advance(points: int) -> None:
                nonlocal done
                progress(done := done + points, total)

            write((tables.wide if options.wide else tables.long)(runs, source, advance), draft)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[str]:
    """A file that takes the place of `path` if all goes well. It is made before the long work."""
    target = os.path.realpath(os.path.expanduser(path))
    draft = os.path.join(os.path.dirname(target), f".fastev-export-{os.getpid()}")
    if os.path.isdir(target):
        raise OSError(f"cannot write {path!r}: it is a directory")
    try:
        open(draft, "wb").close()
    except OSError as error:
        raise OSError(f"cannot write {path!r}: {error.strerror}") from error
    try:
        yield draft
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does. An apostrophe prevents that."""
    return f"'{text}" if text.startswith(_FORMULA_OPENINGS) else text


def _write_csv(pieces: Iterable[Piece], path: str) -> None:
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for place, piece in enumerate(pieces):
            if not place:
                writer.writerow(map(_inert, piece))
            columns = (
                itertools.repeat(_inert(one)) if isinstance(one, str) else one.tolist()
                for one in piece.values()
            )
            writer.writerows(zip(*columns, strict=False))


def _json_numbers(column: Array) -> list[Any]:
    """JSON has no NaN or infinity. They become strings that `float` and JavaScript take."""
    numbers: list[Any] = column.tolist()
    for place in np.flatnonzero(~np.isfinite(np.asarray(column))).tolist():
        numbers[place] = json.dumps(numbers[place])
    return numbers


def _write_jsonl(pieces: Iterable[Piece], path: str) -> None:
    with open(path, "w", encoding="ascii") as file:
        for piece in pieces:
            columns = (
                itertools.repeat(one) if isinstance(one, str) else _json_numbers(one)
                for one in piece.values()
            )
            rows = (dict(zip(piece, row, strict=True)) for row in zip(*columns, strict=False))
            file.writelines(f"{json.dumps(row)}\n" for row in rows)


def _write_parquet(pieces: Iterable[Piece], path: str) -> None:
    import pyarrow
    import pyarrow.parquet

    def table(piece: Piece) -> Any:
        size = len(piece["step"])
        columns = (
            pyarrow.repeat(one, size) if isinstance(one, str) else one for one in piece.values()
        )
        return pyarrow.table(list(columns), names=list(piece))

    with open(path, "wb") as file:
        pyarrow.parquet.write_table(pyarrow.concat_tables(map(table, pieces)), file)


_WRITERS = {".csv": _write_csv, ".parquet": _write_parquet, ".jsonl": _write_jsonl}
