"""`fastev.read`."""

from __future__ import annotations

import fnmatch
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeAlias

from fastev.format.columns import Decoder
from fastev.format.framing import Splitter
from fastev.reading.collector import Collector
from fastev.reading.files import EventFile, event_files, is_event_file
from fastev.reading.runs import Run, Runs
from fastev.runtime.diagnostics import warn

Globs: TypeAlias = str | Iterable[str] | None
Overlaps: TypeAlias = Literal["keep", "replace"]

_LISTED = 5


def read(
    path: str | os.PathLike[str],
    *,
    runs: Globs = None,
    tags: Globs = None,
    overlaps: Overlaps = "keep",
) -> Runs:
    """Read every point that any writer has logged under `path`.

    Returns a dict from each run's relative path to the run, with a `to_frame()` method. A run has
    `scalars`, `histograms`, `text` and `images`, which map tags to series of `steps`, `wall_times`
    and `values`, and it has `hparams`, `findings` and `coverage`. Damage in a file is skipped with
    a warning.

    Args:
        path: A directory, an event file or an fsspec URL.
        runs: A glob or several, of the runs to read. `*` also matches a slash.
        tags: The same for tags. Hyperparameters, findings and coverage are always read.
        overlaps: What to do where a tag's steps go back, as after a resume. With "replace", a
            point removes the earlier ones at its step and after, as it does in TensorBoard.

    Raises:
        FileNotFoundError: If there is no such path, or no event file of the chosen runs in it.
        ValueError: If the path is a file of another kind.
    """
    found, left_out = read_with_progress(path, runs, tags, overlaps, lambda done, total: None)
    if tags and left_out and not any(map(_has_tags, found.values())):
        warn(f"no tag in {str(path)!r} matches {tags!r}; it has {_listed(left_out)}")
    return found


def read_with_progress(
    path: str | os.PathLike[str],
    runs: Globs,
    tags: Globs,
    overlaps: Overlaps,
    progress: Callable[[int, int], None],
) -> tuple[Runs, list[str]]:
    """Also some tags that are left out. `progress` is given the bytes done, and their total."""
    if overlaps not in ("keep", "replace"):
        raise ValueError(f"overlaps must be 'keep' or 'replace', got {overlaps!r}")
    wanted_run = _matcher(runs, "runs", posixpath.normpath)  # A shell completes "a" to "a/".
    matches, left_out = _matcher(tags, "tags", str), dict[str, None]()

    def wanted_tag(tag: str) -> bool:
        if not (wanted := matches(tag)) and len(left_out) <= _LISTED:
            left_out[tag] = None
        return wanted

    everything = event_files(path)
    files = [file for file in everything if wanted_run(file.run)]
    if not files:
        listed = _listed(list(dict.fromkeys(file.run for file in everything)))
        raise FileNotFoundError(f"no run in {str(path)!r} matches {runs!r}; it has {listed}")
    found, decoder = Runs(), Decoder()
    done, total = 0, sum(file.size for file in files)
    for name, of_run in itertools.groupby(files, lambda file: file.run):
        collector = Collector(wanted_tag)
        for file in of_run:
            for offset in _collect(file, decoder, collector):
                progress(done + offset, total)
            done += file.size
        found[name] = collector.finish(overlaps == "replace")
    return found, list(left_out)


def _has_tags(run: Run) -> bool:
    return bool(run.scalars or run.histograms or run.text or run.images)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_LISTED])) + (", ..." if names[_LISTED:] else "")


def _matcher(globs: Globs, what: str, cleaned: Callable[[str], str]) -> Callable[[str], bool]:
    """A name also matches itself, whatever brackets it holds."""
    if globs is None:
        return lambda name: True
    patterns = (
        list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{what} must be a glob or a list of them, got {globs!r}")
    exact = set(map(cleaned, patterns))
    compiled = [re.compile(fnmatch.translate(one)) for one in exact if set(one) & set("*?[")]
    return lambda name: name in exact or any(one.match(name) for one in compiled)


def _collect(file: EventFile, decoder: Decoder, collector: Collector) -> Iterator[int]:
    """Yields how far it has come."""
    damage: list[int] = []
    has_records = False
    try:
        stream = file.open()
    except (FileNotFoundError, PermissionError) as error:
        warn(f"{file.path!r} is left out: {error.strerror or error}")
        return
    with stream:

        def read_at(offset: int, count: int) -> bytes:
            stream.seek(offset)
            return stream.read(count)

        splitter = Splitter(read_at, file.size)
        for block in splitter:
            has_records = True
            damage += collector.add(block, decoder.columns(block))
            yield block.offset + int(block.ends[-1])
    if splitter.damage and not has_records:
        if not is_event_file(os.path.basename(file.path)):  # So it is the path that was given.
            raise ValueError(f"{file.path!r} is not an event file")
        warn(f"{file.path!r} is damaged at byte 0, and holds no sound record")
    elif places := sorted({*damage, *splitter.damage}):
        others = f" and in {len(places) - 1:,} later places" if places[1:] else ""
        warn(f"{file.path!r} is damaged at byte {places[0]}{others}; its other records were read")
