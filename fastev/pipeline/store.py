"""What the pipeline needs of a place that keeps event files."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol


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


_merging: dict[tuple[int, str], object] = {}


@contextlib.contextmanager
def _turn_to_merge(root: str) -> Iterator[None]:
    """Writers that share a directory take turns. A forked child does not wait for its parent's."""
    key, mine = (os.getpid(), root), object()
    while _merging.setdefault(key, mine) is not mine:
        time.sleep(0.001)
    try:
        yield
    finally:
        del _merging[key]


def write_asset(store: Store, root: str, asset: Asset) -> None:
    if asset.merge is None:
        store.put(asset.path, asset.data)
        return
    with _turn_to_merge(root):
        current = store.read(asset.path)
        try:
            merged = asset.merge(current, asset.data)
        except Exception as error:
            raise Refused(error) from error
        store.put(asset.path, merged)
