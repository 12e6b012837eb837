"""All that is particular to CUDA: pinned copies, events, streams and graph capture.

While one thread captures a graph, a CUDA call from any other can invalidate the capture. That
includes querying an event, and freeing pinned memory, for which torch records one. So the
background makes no such call. A second copy, behind the result in the same stream, raises a flag in
pinned memory, which the background watches; and used buffers are freed by the next caller. A forked
child, in which freeing one would abort the process, never frees those that it inherits.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref

import torch

from fastev.inputs.arrays import Array

_held: dict[object, tuple[Array, torch.cuda.Event]] = {}
_spent: list[object] = []  # Keys of `_held` whose results are no longer wanted.


def current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A block in which CUDA's calls go to this device."""
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` would be recorded into a graph, and not run."""
    if device.type != "cuda":
        return False
    with current(device):
        return torch.cuda.is_current_stream_capturing()


def is_plain_stream(device: torch.device) -> bool:
    """Whether this is the default stream, which is never captured and runs the optimizer."""
    if device.type != "cuda":
        return True
    return bool(torch.cuda.current_stream(device) == torch.cuda.default_stream(device))


def upload(array: Array, device: torch.device) -> torch.Tensor:
    """A copy on `device`. The host does not wait for it."""
    host = torch.from_numpy(array.copy())
    if device.type != "cuda":
        return host.to(device)
    return host.pin_memory().to(device, non_blocking=True)


class PinnedCopy:
    """A float64 tensor's copy to the host, behind the work that is queued in the current stream."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with contextlib.suppress(IndexError):
            while True:
                del _held[_spent.pop()]
        key = object()
        self._landing, self._event = _held[key] = _send(tensor)
        weakref.finalize(self, _spent.append, key).atexit = False

    def landed(self) -> Array | None:
        return self._landing[:-1] if self._landing[-1] else None

    def check(self) -> None:
        """A device that has failed never raises the flag, but its event raises the error.

        No capture has begun while the flag is down: `torch.cuda.graph` first waits for all work.
        """
        self._event.query()


def _send(tensor: torch.Tensor) -> tuple[Array, torch.cuda.Event]:
    pinned = torch.empty(tensor.numel() + 1, dtype=torch.float64, device="cpu", pin_memory=True)
    landing = pinned.numpy()
    landing[-1] = 0
    pinned[:-1].copy_(tensor.reshape(-1), non_blocking=True)
    pinned[-1:].copy_(_flag(tensor.device), non_blocking=True)
    return landing, torch.cuda.current_stream(tensor.device).record_event()


def _disown() -> None:
    """A reference that nothing drops, not even the end of the interpreter."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_held.values())))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


@functools.cache
def _flag(device: torch.device) -> torch.Tensor:
    """Copied with a wait, on first use of the device, so that every stream may read it."""
    return torch.ones(1, dtype=torch.float64, device="cpu").to(device)
