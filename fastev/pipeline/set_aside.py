"""Entries that could not be stored, kept so that they hold back no other.

They are tried again, less and less often. One is given up when the writer closes, when there are
too many, or when a later value of its tag is stored: arriving after that one, it would make
TensorBoard delete it.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fastev.format.records import tags_in
from fastev.pipeline.outgoing import Files, Records, events_in, size_of
from fastev.runtime.diagnostics import WarnOnce, warn

_FIRST_RETRY, _LAST_RETRY = 0.05, 60.0
_MOST_NAMES = 5


class _Entry(NamedTuple):
    item: Records | Files
    keys: set[tuple[str, str]]
    name: str
    cause: str


def _keys(item: Records | Files) -> set[tuple[str, str]]:
    """Each run and tag, or file, that it has something for."""
    if isinstance(item, Records):
        return {(item.run, tag) for tag in tags_in(item.data)}
    return {("/", asset.path) for asset in item.assets if not asset.merge}


class SetAside:
    """The storing thread's. It also counts the events that are lost for good."""

    def __init__(self, where: str, most_bytes: int) -> None:
        self._where = where
        self._most_bytes = most_bytes
        self._entries: list[_Entry] = []
        self._since: float | None = None
        self._retry_at = 0.0
        self._lost: collections.Counter[str] = collections.Counter()  # By run or tag.
        self._warn_once = WarnOnce(_MOST_NAMES)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, item: Records | Files, cause: str) -> None:
        keys, now = _keys(item), time.monotonic()
        name = item.tag if isinstance(item, Files) else min(keys, default=("", "graph"))[1]
        self._warn_once(
            f"cannot store {name!r} in {self._where} ({cause}); other events go on, and it is "
            "tried again until the writer closes",
            repr(name),
        )
        self._entries.append(_Entry(item, keys, name, cause))
        self._since = self._since or now
        if self._retry_at <= now:
            self._retry_at = now + min(max(now - self._since, _FIRST_RETRY), _LAST_RETRY)
        sizes = [size_of(entry.item) for entry in self._entries]
        while len(sizes) > 1 and sum(sizes) > self._most_bytes:
            largest = sizes.index(max(sizes))
            del sizes[largest]
            self._lose([self._entries.pop(largest)])

    def refuse(self, item: Records | Files, cause: str) -> None:
        """This one is not worth trying again."""
        if item[0] not in self._lost:
            warn(f"events for {item[0]!r} in {self._where} are lost: {cause}")
        self._lost[item[0]] += events_in(item)

    def retry_in(self) -> float | None:
        """The seconds until the next try, if any. Ask only while no entry is being tried."""
        if not self._entries:
            self._since, self._retry_at = None, 0.0
            return None
        return max(self._retry_at - time.monotonic(), 0.0)

    def take_all(self) -> list[Records | Files]:
        return [entry.item for entry in self._take(lambda entry: True)]

    def take_before(self, batch: Iterable[Records]) -> list[Records]:
        """Those for which this is the last chance."""
        items = [entry.item for entry in self._overtaken(batch)]
        return [item for item in items if isinstance(item, Records)]

    def note_stored(self, item: Records | Files) -> None:
        overtaken = self._overtaken([item])
        if isinstance(item, Records):  # A file was meant to be replaced.
            self._lose(overtaken)

    def trouble(self) -> str | None:
        """What is set aside, in words."""
        if not self._entries:
            return None
        first, events = self._entries[0], sum(events_in(entry.item) for entry in self._entries)
        return (
            f"cannot store {first.name!r} in {self._where} ({first.cause}): "
            f"{events:,} events are not written"
        )

    def give_up(self) -> None:
        """Say what was lost since the last time."""
        self._lose(self._take(lambda entry: True))
        if lost := self._lost.total():
            names = ", ".join(repr(name) for name, _ in self._lost.most_common(_MOST_NAMES))
            warn(f"in all, {lost:,} events could not be stored in {self._where}, such as {names}")
        self._lost.clear()

    def _overtaken(self, items: Iterable[Records | Files]) -> list[_Entry]:
        kinds = {type(entry.item) for entry in self._entries}
        keys = {key for item in items if type(item) in kinds for key in _keys(item)}
        return self._take(lambda entry: not keys.isdisjoint(entry.keys))

    def _take(self, wanted: Callable[[_Entry], bool]) -> list[_Entry]:
        taken = list(filter(wanted, self._entries))
        self._entries = [entry for entry in self._entries if not wanted(entry)]
        return taken

    def _lose(self, entries: list[_Entry]) -> None:
        for entry in entries:
            self._lost[entry.name] += events_in(entry.item)
