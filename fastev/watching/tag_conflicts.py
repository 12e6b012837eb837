"""Noticing two histories under one tag.

When a tag's step does not rise, TensorBoard erases that tag's points from there on.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection

from fastev.checks.tags import GRAD_NORM, GRADS, Key
from fastev.outlet import Outlet
from fastev.runtime.diagnostics import WarnOnce
from fastev.watching.distributed import ranks
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.model_index import ModelIndex
from fastev.writer import SummaryWriter

BACKWARDS = "backwards"
"""The topic of the warnings that a watcher's own steps do not rise."""

_NORM = Key(*GRAD_NORM.split("/"))


class _Watcher:
    """What a run remembers of a watcher, without keeping its model alive."""

    def __init__(self, index: ModelIndex) -> None:
        self.model = index.root
        self.is_open = True


class _RunTags:
    """What the watchers of a run share."""

    def __init__(self) -> None:
        # By prefix, kind and name: who has last logged it, and at what step.
        self.latest: dict[str, dict[tuple[str, str], tuple[_Watcher, int]]] = {}
        self.firsts: dict[tuple[str, int], _Watcher] = {}  # By prefix and model.
        self.warn_once = WarnOnce()

    def warn_of_sharing(self, prefix: str, tag: str, watchers: str) -> None:
        self.warn_once(
            f"{tag} is logged by {watchers}, so TensorBoard mixes their curves and erases points; "
            "give each a prefix= or a run of its own",
            prefix + watchers,
        )


_runs: weakref.WeakKeyDictionary[SummaryWriter, _RunTags] = weakref.WeakKeyDictionary()


class TagConflicts:
    """One watcher's part in its run."""

    def __init__(
        self,
        index: ModelIndex,
        writer: SummaryWriter,
        prefix: str,
        boundary: ErrorBoundary,
    ) -> None:
        self._own, self._prefix, self._outlet = _Watcher(index), prefix, Outlet(writer)
        self._warn_once = boundary.warn_once
        self._written: dict[str, set[tuple[str, str]]] = {}
        beside = (_runs[one] for one in list(_runs) if self._shares_run(Outlet(one)))
        self._run = _runs.setdefault(writer, next(beside, _RunTags()))
        with contextlib.suppress(RuntimeError):  # Some stores cannot compare and set.
            if (rival := ranks.rival(f"{ranks.place_of(self._outlet)}/{self._prefix}")) is not None:
                self._warn_once(
                    f"rank {rival} watches into the same run too, so TensorBoard mixes the ranks' "
                    "curves; pass distributed=True on all, or watch on one, or give each a prefix="
                )

    def note(self, folder: str, step: int, keys: Collection[Key]) -> None:
        """These are about to be written."""
        prefix = folder + self._prefix
        names = [key[:2] for key in keys]
        names += [_NORM[:2]] * any(kind == GRADS for kind, _ in names)
        latest = self._run.latest.setdefault(prefix, {})
        own = self._written.setdefault(prefix, set())
        for name in names:
            watcher, last = latest.get(name, (self._own, step - 1))
            if step <= last or (watcher is not self._own and name in own):
                self._complain(prefix + "/".join(name), watcher, step, last)
                break
        latest.update(dict.fromkeys(names, (self._own, step)))
        own.update(names)

    def restart(self) -> None:
        """This watcher's steps begin again, on purpose."""
        for prefix, names in self._written.items():
            for name in names:
                self._run.latest[prefix].pop(name, None)
        self._written.clear()

    def is_first_watcher(self) -> bool:
        """Of a model's watchers with one prefix, the first writes what all would write alike."""
        firsts, key = self._run.firsts, (self._prefix, id(self._own.model()))
        if (first := firsts.get(key)) is None or not (first.is_open and first.model()):
            first = firsts[key] = self._own
        return first is self._own

    def close(self) -> None:
        self._own.is_open = False

    def _shares_run(self, other: Outlet) -> bool:
        return other.root == self._outlet.root and not other.is_closed()

    def _complain(self, tag: str, watcher: _Watcher, step: int, last: int) -> None:
        if watcher is self._own:
            self._warn_once(
                f"watch logs {tag} at step {step} after step {last}, so TensorBoard erases points; "
                "give step= and record() numbers that rise through the whole run",
                BACKWARDS,
            )
        elif watcher.model() is not self._own.model():
            self._run.warn_of_sharing(self._prefix, tag, "the watchers of two models")
        elif watcher.is_open:
            self._run.warn_of_sharing(self._prefix, tag, "two watchers")
