"""Results on their way from a device, which may hang or fail meanwhile.

The background waits for one result of such a device, for a bounded time. Until that one arrives
after all, it skips the device's other results without waiting, and all else goes on.
"""

from __future__ import annotations

import time
from typing import Protocol

import torch

from fastev.inputs.arrays import Array
from fastev.kernels import cuda
from fastev.runtime.diagnostics import AlreadyTold, warn
from fastev.runtime.threads import main_thread_has_ended, prepare_to_wait

_PATIENCE_SECONDS = 60.0
_PATIENCE_AT_EXIT_SECONDS = 10.0
_ASK_AFTER_SECONDS = 5.0
_LONGEST_NAP = 0.005


class Transfer(Protocol):
    def landed(self) -> Array | None:
        """The values, once they are here. This may be asked often."""

    def check(self) -> None:
        """Raise the device's error, if it has failed."""


_stuck: dict[torch.device, Transfer] = {}


class Download:
    """A float32 or float64 tensor on its way to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._shape, self._device, self._sent = tuple(tensor.shape), tensor.device, time.monotonic()
        self._transfer = _start(tensor)

    def has_landed(self) -> bool:
        return self._transfer.landed() is not None

    def wait(self) -> Array:
        """The values. They may be pinned memory itself, so keep only copies."""
        if (values := self._transfer.landed()) is None:
            values = self._await_in_background() if prepare_to_wait() else self._await(False)
        return values.reshape(self._shape)

    def _await_in_background(self) -> Array:
        if (stuck := _stuck.get(self._device)) and stuck.landed() is None:
            raise AlreadyTold
        try:
            return self._await(True)
        except Exception as error:
            _stuck[self._device] = self._transfer
            cause = str(error).split("\n")[0]
            warn(f"values on {self._device} are skipped until that device works again: {cause}")
            raise AlreadyTold from None

    def _await(self, bounded: bool) -> Array:
        began, asked = time.monotonic(), self._sent
        while (values := self._transfer.landed()) is None:
            now = time.monotonic()
            if now - asked > _ASK_AFTER_SECONDS:
                self._transfer.check()
                asked = now
            patience = _PATIENCE_AT_EXIT_SECONDS if main_thread_has_ended() else _PATIENCE_SECONDS
            if bounded and now - began > patience:
                raise TimeoutError(f"it has given no result for {patience:g} s")
            time.sleep(min((now - self._sent) / 8 + 2e-5, _LONGEST_NAP))
        return values


class _Copy:
    """An ordinary copy, which the caller waits for.

    No other thread may touch the tensor, even to free it: a call into MPS from a second thread can
    abort the process, and other backends promise no better.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._values = tensor.cpu().numpy()

    def landed(self) -> Array | None:
        return self._values

    def check(self) -> None:
        """An error was raised by the copy itself."""


def _start(tensor: torch.Tensor) -> Transfer:
    return cuda.PinnedCopy(tensor) if tensor.is_cuda else _Copy(tensor)
