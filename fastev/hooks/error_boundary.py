"""Keeping a hook's work and its failures away from training."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from fastev.diagnostics import warn

_MOST_WARNINGS = 100


class ErrorBoundary:
    """Turns the errors of logging into warnings, and gives each warning once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(message)
            warn(message)

    def failed(self, what: str, error: Exception) -> None:
        self.warn_once(f"watch could not log {what}: {type(error).__name__}: {error}")

    @contextlib.contextmanager
    def logging(self, what: str) -> Iterator[None]:
        """A block that training does not notice, and whose error becomes a warning."""
        try:
            with unobserved():
                yield
        except Exception as error:
            self.failed(what, error)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide tensor operations from autograd and from the user's dispatch modes.

    Selective checkpointing is such a mode, and expects the same operations when it recomputes.
    """
    with torch.no_grad(), contextlib.ExitStack() as hidden:
        while (mode := _get_current_dispatch_mode()) and not mode.is_infra_mode():
            hidden.enter_context(_pop_mode_temporarily())
        yield
