"""How fastev speaks to its user: warnings, errors with context, and missing extras."""

import contextlib
import importlib
import sys
import warnings
from types import TracebackType
from typing import Any

_printing = False


def print_warnings() -> None:
    """From now on each is a plain line on standard error, whatever Python's filters say."""
    global _printing
    _printing = True


def warn(message: str) -> None:
    """Issue a `UserWarning`, from any thread, without ever raising.

    Python's own de-duplication is bypassed, so the caller decides what is said only once.
    """
    text = f"fastev: {message}"
    if not _printing:
        with contextlib.suppress(Exception):  # `-W error` must end neither a worker nor training.
            warnings.warn_explicit(text, UserWarning, "fastev", 0)
            return
    with contextlib.suppress(Exception):
        print(text, file=sys.stderr)


class AlreadyTold(Exception):
    """Ends a background job for a cause that has had its warning."""


class WarnOnce:
    """Gives each warning once. After `most` of them it says that it gives no more."""

    def __init__(self, most: int = 100) -> None:
        self._said: set[str] = set()
        self._most = most

    def has_said(self, topic: str = "") -> bool:
        """With no topic, whether it has said anything."""
        return topic in self._said if topic else bool(self._said)

    def __call__(self, message: str, topic: str = "") -> None:
        """Warnings with one `topic` count as the same, whatever their text."""
        topic = topic or message
        if topic not in self._said and len(self._said) < self._most:
            self._said.add(topic)
            last = len(self._said) == self._most
            warn(message + last * f" (after {self._most:,} warnings, no more are given)")


class naming:
    """A block whose `TypeError` or `ValueError` gains the tag that it is about."""

    __slots__ = ("_tag",)

    def __init__(self, tag: object) -> None:
        self._tag = tag

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, TypeError | ValueError):
            named = TypeError if isinstance(error, TypeError) else ValueError
            raise named(f"cannot log {self._tag!r}: {error}").with_traceback(traceback) from None


def require(module: str, extra: str, feature: str) -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{feature} needs {module}, which comes with fastev's `{extra}` extra: "
            f'install fastev again with it, as by `pip install ".[{extra}]"` in a clone'
        ) from error
