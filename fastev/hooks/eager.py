"""Suspending `torch.compile`."""

from __future__ import annotations

import contextlib
import functools
import weakref

from fastev.torch_internals import force_eager

_holders: set[int] = set()
_stance = contextlib.ExitStack()


class Eager:
    """Compiled code runs eagerly, in the whole process, for as long as one of these is held."""

    def __init__(self) -> None:
        self.release = functools.partial(_release, id(self))
        weakref.finalize(self, self.release).atexit = False

    def hold(self) -> None:
        if not _holders:
            _stance.enter_context(force_eager())
        _holders.add(id(self))


def _release(holder: int) -> None:
    _holders.discard(holder)
    if not _holders:
        _stance.close()
