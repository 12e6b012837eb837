"""All that is particular to CUDA: pinned copies, events, streams and graph capture.

While one thread captures a graph, a CUDA call from any other can invalidate the capture. That
includes querying an event, and freeing pinned memory, for which torch records one. So the
background makes no such call. A second copy, behind the result in the same stream, raises a flag in
pinned memory, which the background watches; and used buffers are freed by the next caller. A forked
child, in which freeing one would abort the process, never has such a caller.
"""

from __future__ import annotations

import contextlib
import functools
import time
import weakref

import torch

from fastev.arrays import Array

_ASK_AFTER_SECONDS = 5.0
_LONGEST_NAP = 0.005

_spent: list[object] = []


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


class Download:
    """A float64 tensor on its way to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._shape, self._sent = tuple(tensor.shape), time.monotonic()
        self._tensor = None if tensor.is_cuda else tensor
        if tensor.is_cuda:
            self._transit = _send(tensor)
            weakref.finalize(self, _spent.append, self._transit).atexit = False

    def wait(self) -> Array:
        """The values. They may be the pinned memory itself, so keep only copies."""
        if self._tensor is not None:
            self._tensor = self._tensor.cpu()
            return self._tensor.numpy()
        return _receive(*self._transit, self._sent).reshape(self._shape)


def _send(tensor: torch.Tensor) -> tuple[Array, torch.cuda.Event]:
    _spent.clear()
    pinned = torch.empty(tensor.numel() + 1, dtype=torch.float64, device="cpu", pin_memory=True)
    landing = pinned.numpy()
    landing[-1] = 0
    pinned[:-1].copy_(tensor.reshape(-1), non_blocking=True)
    pinned[-1:].copy_(_flag(tensor.device), non_blocking=True)
    return landing, torch.cuda.current_stream(tensor.device).record_event()


def _receive(landing: Array, event: torch.cuda.Event, sent: float) -> Array:
    asked = sent
    while not landing[-1]:
        now = time.monotonic()
        # A device that has failed never raises the flag, but its event raises the error. No capture
        # has begun by now, since `torch.cuda.graph` first waits for all pending work.
        if now - asked > _ASK_AFTER_SECONDS:
            if event.query():
                break
            asked = now
        time.sleep(min((now - sent) / 8 + 2e-5, _LONGEST_NAP))
    return landing[:-1]


@functools.cache
def _flag(device: torch.device) -> torch.Tensor:
    """Copied with a wait, on first use of the device, so that every stream may read it."""
    return torch.ones(1, dtype=torch.float64, device="cpu").to(device)
