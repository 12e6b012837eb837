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

from fastev.checks.tags import GRAD_NORM, GRADS, LOSS_SCALE, Key
from fastev.outlet import Outlet
from fastev.runtime.diagnostics import WarnOnce
from fastev.watching import ranks
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.optimizers import has_stepped
from fastev.watching.wishes import Wishes
from fastev.writer import SummaryWriter

BACKWARDS = "backwards"
"""The topic of the warnings that a watcher's own steps do not rise."""

_SEARCH_SECONDS = 2.0
_NORM = Key(*GRAD_NORM.split("/"))
_RESUMED = (
    "the optimizer has stepped before and this run already holds its tags, but watch counts from 0 "
    "again, so TensorBoard erases the old curves; pass step= with the number to resume from"
)


class _Author:
    """What a run remembers of a watcher, without keeping its model alive."""

    def __init__(self, wishes: Wishes) -> None:
        self.model = weakref.ref(wishes.root)
        self.is_open = True


class _Ledger:
    """What the watchers of a run share."""

    def __init__(self) -> None:
        # By prefix, kind and name: who has last logged it, and at what step.
        self.latest: dict[str, dict[tuple[str, str], tuple[_Author, int]]] = {}
        self.speakers: dict[tuple[str, int], _Author] = {}  # By prefix and model.
        self.warn_once = WarnOnce()

    def tell_of_sharing(self, prefix: str, tag: str, authors: str) -> None:
        self.warn_once(
            f"{tag} is logged by {authors}, so TensorBoard mixes their curves and erases points; "
            "give each a prefix= or a run of its own",
            prefix + authors,
        )


_ledgers: weakref.WeakKeyDictionary[SummaryWriter, _Ledger] = weakref.WeakKeyDictionary()


class History:
    """One watcher's part in its run."""

    def __init__(
        self, wishes: Wishes, writer: SummaryWriter, numbered: bool, boundary: ErrorBoundary
    ) -> None:
        self._author, self._prefix, self._outlet = _Author(wishes), wishes.prefix, Outlet(writer)
        self._warn_once = boundary.warn_once
        self._began = time.time()
        self._may_resume, self._resumes = not numbered, False
        self._written: dict[str, set[tuple[str, str]]] = {}
        self._search: threading.Thread | None = None
        beside = (_ledgers[one] for one in list(_ledgers) if self._shares_run(Outlet(one)))
        self._ledger = _ledgers.setdefault(writer, next(beside, _Ledger()))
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
        names = [key[:2] for key in keys if key.kind != LOSS_SCALE]
        names += [_NORM[:2]] * any(kind == GRADS for kind, _ in names)
        latest = self._ledger.latest.setdefault(prefix, {})
        own = self._written.setdefault(prefix, set())
        for name in names:
            author, last = latest.get(name, (self._author, step - 1))
            if step <= last or (author is not self._author and name in own):
                self._complain(prefix + "/".join(name), author, step, last)
                break
        if self._resumes and not (folder or own or self._search) and step == 0:
            tags = [prefix + "/".join(name) for name in names]
            self._search = threading.Thread(target=self._search_files, args=[tags], daemon=True)
            self._search.start()
        latest.update(dict.fromkeys(names, (self._author, step)))
        own.update(names)

    def speaks(self) -> bool:
        """Of a model's watchers with one prefix, one writes what they would all write alike."""
        speakers, key = self._ledger.speakers, (self._prefix, id(self._author.model()))
        if (speaker := speakers.get(key)) is None or not (speaker.is_open and speaker.model()):
            speaker = speakers[key] = self._author
        return speaker is self._author

    def close(self) -> None:
        self._author.is_open = False
        if search := self._search:
            self._search = None
            search.join(_SEARCH_SECONDS)

    def _shares_run(self, other: Outlet) -> bool:
        return other.root == self._outlet.root and not other.is_closed()

    def _complain(self, tag: str, author: _Author, step: int, last: int) -> None:
        if author is self._author:
            self._warn_once(
                f"watch logs {tag} at step {step} after step {last}, so TensorBoard erases points; "
                "give step= and record() numbers that rise through the whole run",
                BACKWARDS,
            )
        elif author.model() is not self._author.model():
            self._ledger.tell_of_sharing(self._prefix, tag, "the watchers of two models")
        elif author.is_open:
            self._ledger.tell_of_sharing(self._prefix, tag, "two watchers")
        elif self._resumes:  # Otherwise the user has chosen to begin again.
            self._warn_once(_RESUMED, BACKWARDS)

    def _search_files(self, tags: list[str]) -> None:
        """On a thread of its own, since storage may hang. The writer reports its faults."""
        with contextlib.suppress(Exception):
            if self._outlet.logged_before(tags, self._began):
                self._warn_once(_RESUMED, BACKWARDS)
