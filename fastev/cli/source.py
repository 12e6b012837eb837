"""The options that say what a command reads."""

from __future__ import annotations

import argparse

from fastev.cli.terminal import Progress
from fastev.reading.read import Globs, Overlaps, read_with_progress
from fastev.reading.runs import Runs


def add_source(parser: argparse.ArgumentParser, *, tags: bool = True) -> None:
    """Adds `path` and `runs`, and perhaps `tags`."""
    parser.add_argument("path", metavar="DIR", help="a directory of runs, an event file or a URL")
    for name in ("runs", "tags") if tags else ("runs",):
        parser.add_argument(
            f"--{name}",
            action="append",
            metavar="GLOB",
            help=f"only the {name} that match; quote it, and repeat the option for several",
        )


def load(path: str, runs: Globs = None, tags: Globs = None, overlaps: Overlaps = "keep") -> Runs:
    """`fastev.read`, with progress on a terminal."""
    with Progress("reading") as progress:
        return read_with_progress(path, runs, tags, overlaps, progress)[0]
