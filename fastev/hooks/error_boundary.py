"""Keeping a hook's work and its failures away from training."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from fastev.diagnostics import WarnOnce
from fastev.torch_internals import Unsupported, lift_user_modes


class ErrorBoundary:
    """Turns the errors of logging into warnings, and gives each warning once."""

    def __init__(self) -> None:
        self.warn_once = WarnOnce()

    def failed(self, what: str, error: Exception) -> None:
        self.warn_once(f"watch could not log {what}: {type(error).__name__}: {error}")

    @contextlib.contextmanager
    def logging(self, what: str) -> Iterator[None]:
        """A block that training does not notice, and whose error becomes a warning."""
        try:
            with unobserved():
                yield
        except Unsupported as error:
            self.warn_once(str(error))
        except Exception as error:
            self.failed(what, error)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide tensor operations from autograd and from the user's dispatch modes.

    Selective checkpointing is such a mode, and expects the same operations when it recomputes.
    """
    with torch.no_grad(), contextlib.ExitStack() as hidden:
        lift_user_modes(hidden)
        yield
