"""`fastev report`: whether runs are healthy, as text, JSON or a page."""

from __future__ import annotations

import itertools
import shutil
import sys
from pathlib import Path

from fastev.cli.report_text import as_json, as_text
from fastev.cli.source import add_source, load
from fastev.cli.terminal import Parser, Progress
from fastev.report import page
from fastev.report.contents import Contents
from fastev.runtime.diagnostics import printable

_WIDEST = 120


def report(argv: list[str]) -> None:
    parser = Parser("report", "Show the findings, how the losses went and what layers stand out.")
    add_source(parser, tags=False)
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--check", action="store_true", help="exit with 1 if there are findings")
    parser.add_argument("--html", metavar="FILE", help="also write a page that opens offline")
    options = parser.parse_args(argv)
    if options.html is not None:  # Reading may be long, so what would fail after it fails now.
        page.plotly_script()
        target = Path(options.html).expanduser()
        if target.is_dir():
            parser.error(f"--html needs a file's name, and {options.html!r} is a directory")
        target.parent.mkdir(parents=True, exist_ok=True)
    found = load(options.path, options.runs, overlaps="replace")
    runs = {name: Contents(run) for name, run in found.items()}
    named = {options.path if name == "." else name: run for name, run in runs.items()}
    if len(named) < len(runs):
        named = runs
    if options.html is not None:
        done, total = itertools.count(1), sum(len(run.tensors) for run in runs.values())
        with Progress("drawing") as progress:
            made = page.page(options.path, named, lambda: progress(next(done), total))
        target.write_bytes(made.html.encode())
    if options.json:
        print(as_json(runs))
    else:
        print(as_text(named, min(shutil.get_terminal_size((100, 24)).columns, _WIDEST)))
        if options.html is not None:
            print(f"\nThe page is in {printable(options.html)}.")
    if options.check and any(run.findings for run in runs.values()):
        sys.stdout.flush()
        sys.exit(1)
