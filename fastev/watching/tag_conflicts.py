"""Noticing two histories under one tag.

When a tag's step does not rise, TensorBoard erases that tag's points from there on.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
import weakref
from collections.abc import Collection

from torch.optim import Optimizer

from fastev.checks.tags import GRAD_NORM, GRADS, Key
from fastev.outlet import Outlet
from fastev.runtime.diagnostics import WarnOnce
from fastev.watching.distributed import ranks
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.model_index import ModelIndex
from fastev.watching.tracer.wrappers import has_stepped
from fastev.writer import SummaryWriter

BACKWARDS = "backwards"
"""The topic of the warnings that a watcher's own steps do not rise."""

_SEARCH_SECONDS = 2.0
_NORM = Key(*GRAD_NORM.split("/"))
_RESUMED = (
    "the optimizer has stepped before and this run already holds its tags, but watch counts from 0 "
    "again, so TensorBoard erases the old curves; pass step= with the number to resume from"
)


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
        numbered: bool,
        boundary: ErrorBoundary,
    ) -> None:
        self._own, self._prefix, self._outlet = _Watcher(index), prefix, Outlet(writer)
        self._warn_once = boundary.warn_once
        self._began = time.time()
        self._may_resume, self._resumes = not numbered, False
        self._written: dict[str, set[tuple[str, str]]] = {}
        self._search: threading.Thread | None = None
        beside = (_runs[one] for one in list(_runs) if self._shares_run(Outlet(one)))
        self._run = _runs.setdefault(writer, next(beside, _RunTags()))
        root = self._outlet.root
        place = root if "://" in root else f"{socket.gethostname()}:{root}"
        with contextlib.suppress(RuntimeError):  # Some stores cannot compare and set.
            if (rival := ranks.rival(f"{place}/{self._prefix}")) is not None:
                self._warn_once(
                    f"rank {rival} watches into the same run too, so TensorBoard mixes the ranks' "
                    "curves; pass distributed=True on all, or watch on one, or give each a prefix="
                )

    def notice(self, optimizer: Optimizer) -> None:
        """Before an optimizer's step. The first shows whether training is being resumed."""
        if self._may_resume:
            self._may_resume = False
            self._resumes = has_stepped(optimizer)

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
        if self._resumes and not (folder or own or self._search) and step == 0:
            tags = [prefix + "/".join(name) for name in names]
            self._search = threading.Thread(target=self._search_files, args=[tags], daemon=True)
            self._search.start()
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
        if search := self._search:
            self._search = None
            search.join(_SEARCH_SECONDS)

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
        elif self._resumes:  # Otherwise the user has chosen to begin again.
            self._warn_once(_RESUMED, BACKWARDS)

    def _search_files(self, tags: list[str]) -> None:
        """On a thread of its own, since storage may hang. The writer reports its faults."""
        with contextlib.suppress(Exception):
            if self._outlet.logged_before(tags, self._began):
                self._warn_once(_RESUMED, BACKWARDS)
