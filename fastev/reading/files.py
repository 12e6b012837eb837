"""Finding the event files of each run, on a disk or behind a URL."""

from __future__ import annotations

import functools
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from fastev.runtime.diagnostics import require, warn

_GROWS_UNTIL = 8 << 20  # A live run's smaller objects may be replaced at any moment.


class EventFile(NamedTuple):
    run: str
    path: str  # As it is shown to the user.
    size: int
    open: Callable[[], IO[bytes]]


def event_files(path: str | os.PathLike[str]) -> list[EventFile]:
    """By run, and within a run in the order of writing. There is at least one."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a directory, a file or a URL, got {path!r}")
    root = (str(path) if "://" in str(path) else os.fsdecode(path)).removeprefix("file://")
    found = list(_remote(root) if "://" in root else _local(os.path.expanduser(root)))
    if not found:
        raise FileNotFoundError(f"there are no event files (*tfevents*) in {root!r} or below it")
    return sorted(found, key=lambda file: (_natural(file.run), file.run, _natural(file.path)))


def is_event_file(name: str) -> bool:
    """Names that begin with a dot are rsync's unfinished copies and macOS's resource forks."""
    return "tfevents" in name and not name.startswith(".") and not name.endswith(".profile-empty")


def _natural(name: str) -> list[str | int]:
    """Torch does not pad the counter in its names, and nobody pads those of runs."""
    parts = re.split(r"([0-9]+)", name) if name != "." else []
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _local(root: str) -> Iterator[EventFile]:
    if os.path.isfile(root):
        yield _local_file(".", root)
    elif os.path.isdir(root):
        yield from _walk(root, ".", frozenset())
    elif os.path.exists(root):
        raise OSError(f"{root!r} is neither a directory nor a regular file")
    else:
        raise FileNotFoundError(f"there is no directory or file {root!r}")


def _local_file(run: str, path: str) -> EventFile:
    return EventFile(run, path, os.path.getsize(path), lambda: open(path, "rb"))


def _walk(directory: str, run: str, above: frozenset[str]) -> Iterator[EventFile]:
    """Links are followed, unless they lead back up."""
    real = os.path.realpath(directory)
    if any(os.path.join(one, "").startswith(os.path.join(real, "")) for one in above):
        return
    for entry in list(os.scandir(directory)):
        try:
            if entry.is_dir():
                below = posixpath.normpath(f"{run}/{entry.name}")
                yield from _walk(entry.path, below, above | {real})
            elif is_event_file(entry.name) and entry.is_file():
                yield _local_file(run, entry.path)
        except OSError as error:
            warn(f"{entry.path!r} is left out: {error.strerror}")


def _remote(url: str) -> Iterator[EventFile]:
    filesystem, root = require("fsspec", "remote", "reading a URL").core.url_to_fs(url)
    filesystem.invalidate_cache()  # A listing from an earlier call would hide a live run's news.
    root = root.rstrip("/")
    listed = filesystem.find(root, detail=True)
    if not listed and not filesystem.exists(root):
        raise FileNotFoundError(f"there is no directory or file {url!r}")
    for path, details in listed.items():
        below = path.removeprefix(root).strip("/")
        if not below or is_event_file(posixpath.basename(below)):
            shown = f"{url.rstrip('/')}/{below}" if below else url
            size = details["size"] if details.get("size") is not None else filesystem.size(path)
            opener = functools.partial(_open_remote, filesystem, path, size)
            yield EventFile(posixpath.dirname(below) or ".", shown, size, opener)


def _open_remote(filesystem: Any, path: str, size: int) -> IO[bytes]:
    """s3fs's `open` refuses an object that was replaced since it was listed."""
    if size < _GROWS_UNTIL:
        return io.BytesIO(filesystem.cat_file(path))
    stream: IO[bytes] = filesystem.open(path, "rb")
    return stream
