"""A look at what a run's files already hold."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator

from fastev.format.framing import events_in
from fastev.pipeline.destination import Destination

_MOST_FILES, _MOST_BYTES = 16, 1 << 23


def logged_before(destination: Destination, tags: Collection[str], wall_time: float) -> bool:
    """Whether one of the tags is near the start of one of the newest files, from before then."""
    wanted = set(tags)
    return any(
        event.wall_time < wall_time and any(value.tag in wanted for value in event.summary.value)
        for data in _beginnings(destination)
        for event in events_in(data)
    )


def _beginnings(destination: Destination) -> Iterator[bytes]:
    if destination.remote:
        import fsspec

        filesystem, root = fsspec.core.url_to_fs(destination.root)
        for path in _newest(filesystem.ls(root, detail=False)):
            yield filesystem.cat_file(path, start=0, end=_MOST_BYTES)  # It may have grown since.
    else:
        for path in _newest(each.path for each in os.scandir(destination.root) if each.is_file()):
            with open(path, "rb") as file:
                yield file.read(_MOST_BYTES)


def _newest(paths: Iterable[str]) -> list[str]:
    return sorted(path for path in paths if "tfevents" in os.path.basename(path))[-_MOST_FILES:]
