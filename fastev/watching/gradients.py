"""The norm of each gradient: accumulated and unscaled, but before torch's functions clip it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from fastev.torch_internals import any_unscaled, clipping, why_no_clipping
from fastev.watching.anatomy import Anatomy, Members
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.meter import Meter, Number, Unmeasured


class _Clipped(NamedTuple):
    grad: weakref.ref[torch.Tensor]
    norm: Number
    unscaled: bool
    calls: int


class Gradients:
    """`moment` counts the calls of layers and the steps, after which a gradient may be another."""

    def __init__(
        self,
        anatomy: Callable[[], Anatomy],
        moment: Callable[[], tuple[int, int]],
        meter: Meter,
        boundary: ErrorBoundary,
    ) -> None:
        self.blind = why_no_clipping()
        """Why clipping is not seen, if it is not."""
        self._anatomy, self._moment, self._meter, self._boundary = anatomy, moment, meter, boundary
        self._clipped: dict[str, _Clipped] = {}
        self._names: dict[int, str] = {}
        self._named_at: object = None

    def start(self) -> None:
        clipping.listen(self)

    def stop(self) -> None:
        clipping.stop(self)

    def about_to_clip(self, grads: Iterable[torch.Tensor]) -> None:
        """A gradient's first clipping counts. One call of torch's tells of it more than once."""
        try:
            moment, parameters = self._moment(), self._anatomy().parameters
            if self._named_at != moment:
                self._names = {id(p.grad): name for name, p in parameters.items()}
                self._named_at = moment
            new = {}
            for grad in grads:
                name = self._names.get(id(grad))
                if name in parameters and parameters[name].grad is grad:
                    old = self._clipped.get(name)
                    if not (old and old.grad() is grad and old.calls == moment[0]):
                        new[name] = grad
            if new:
                unscaled = any_unscaled()
                for name, norm in zip(new, self._meter.norms([*new.values()]), strict=True):
                    self._clipped[name] = _Clipped(
                        weakref.ref(new[name]), norm, unscaled, moment[0]
                    )
        except Unmeasured:
            pass
        except Exception as error:
            self._boundary.failed("the gradients' norms", error)

    def clipping_compiled(self) -> None:
        self.blind = "the gradients are clipped inside compiled code"

    def take(
        self, members: Members, factor: Number, scale: Number
    ) -> list[tuple[str, Number, Number]]:
        """Names, norms, and how many times too large each is. That is `factor` as of now."""
        found, names, grads = [], [], []
        for name, parameter in zip(members.names, members.parameters, strict=True):
            if (grad := parameter.grad) is not None:
                if self._clipped and (old := self._clipped.pop(name, None)) and old.grad() is grad:
                    found.append((name, old.norm, 1.0 if old.unscaled else scale))
                else:
                    names.append(name)
                    grads.append(grad)
        if grads:
            found += zip(names, self._meter.norms(grads), [factor] * len(grads), strict=True)
        return found
