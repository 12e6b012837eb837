"""What the pipeline needs of a place that keeps event files."""

from __future__ import annotations

import itertools
import os
import re
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from fastev.format.records import file_header, purge_records


class Asset(NamedTuple):
    """A whole file, at a `/`-separated path below the log directory.

    With `merge`, the file becomes `merge(what it holds now or b"", data)`. That may be repeated
    after a failure, so merging the same data twice must change nothing.
    """

    path: str
    data: bytes
    merge: Callable[[bytes, bytes], bytes] | None = None


class Refused(Exception):
    """This write can never succeed, though the storage is well. It is reported, not retried."""


class Store(Protocol):
    """Used by one thread at a time. A call that raised is repeated before any other is made."""

    linger: float
    """For how many seconds events are gathered before they are written."""

    batch_bytes: int
    """How much is written at once."""

    def append(self, run: str, records: bytes) -> None:
        """Add records to the run in this sub-directory ("" for the log directory), exactly once."""

    def read(self, path: str) -> bytes:
        """An asset's content, or b"" if there is none."""

    def put(self, path: str, data: bytes) -> None:
        """Replace an asset."""

    def close(self) -> None:
        """Finish all files. Later records go to new ones."""


_merging: weakref.WeakValueDictionary[tuple[int, str], threading.Lock] = (
    weakref.WeakValueDictionary()
)


def write_asset(store: Store, root: str, asset: Asset) -> None:
    if asset.merge is None:
        store.put(asset.path, asset.data)
        return
    # Writers that share a directory take turns. A forked child must not use its parent's lock.
    with _merging.setdefault((os.getpid(), root), threading.Lock()):
        current = store.read(asset.path)
        try:
            merged = asset.merge(current, asset.data)
        except Exception as error:
            raise Refused(error) from error
        store.put(asset.path, merged)


class NewFiles:
    """Names and first records for one writer's event files.

    Readers take a run's files in the order of their names, so the counter is padded and the
    seconds never go back.
    """

    _counter = itertools.count()
    _seconds = 0

    def __init__(self, suffix: str, purge_step: int | None) -> None:
        self._suffix = suffix
        self._purge_step = purge_step
        self._purged: set[str] = set()

    def resumes(self, run: str) -> bool:
        """Whether this run's next file is the one that purges its earlier steps."""
        return self._purge_step is not None and run not in self._purged

    def name(self, after: Iterable[str] = ()) -> str:
        """A name that sorts after this process's earlier ones, and after the given ones."""
        stamps = (re.search(r"events\.out\.tfevents\.(\d{10})\.", name) for name in after)
        later = [int(stamp[1]) + 1 for stamp in stamps if stamp]
        NewFiles._seconds = seconds = max(NewFiles._seconds, int(time.time()), *later)
        origin = f"{socket.gethostname()}.{os.getpid()}.{next(self._counter):06}"
        return f"events.out.tfevents.{seconds:010}.{origin}{self._suffix}"

    def header(self, run: str) -> bytes:
        if self._purge_step is None or run in self._purged:
            return file_header()
        self._purged.add(run)
        return file_header() + purge_records(self._purge_step)

    def close(self) -> None:
        """A writer purges only until it is first closed."""
        self._purge_step = None
        self._purged.clear()
