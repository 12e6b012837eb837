"""The steps of a loop that updates its parameters by hand, with no optimizer.

Nothing shows such an update as it happens, so a step is taken to be over when a backward pass is.
The first step stays open until the weights have changed. That shows how many passes make a step,
and lets an optimizer or `watcher.step()` take it over after all.
"""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from fastev.checks.events import Backward, Subscriber, Update
from fastev.inputs.arrays import is_plain
from fastev.watching.model_index import ModelIndex
from fastev.watching.tracer.optimizers import Optimizers
from fastev.watching.tracer.steps import Steps
from fastev.watching.tracer.wrappers import tensors_of

_WEIGHTS, _VALUES, _MOST_PASSES = 8, 64, 64


class HandUpdates(Subscriber):
    def __init__(
        self, index: ModelIndex, steps: Steps, optimizers: Optimizers, moved: Callable[..., None]
    ) -> None:
        self._index, self._steps, self._optimizers, self._moved = index, steps, optimizers, moved
        self._possible = True
        self._passes = self._per_step = 0
        self._before: list[torch.Tensor] = []

    def pre_backward(self, backward: Backward) -> None:
        undecided = backward.reaches_model and self._before and self._applies()
        if undecided and not all(map(torch.equal, self._before, self._some_values())):
            self._before, self._per_step = [], self._passes
            self._steps.end()

    def post_backward(self, backward: Backward) -> None:
        if not self._applies():
            return
        self._passes += 1
        if self._per_step:
            if not self._passes % self._per_step:
                self._optimizers.step_by_hand()
            return
        if self._passes == 1 and (self._steps.count or self._has_optimizer()):
            self._possible = False
        elif self._passes <= _MOST_PASSES:  # Each takes the place of the one before.
            self._before = self._before or self._some_values()
            self._steps.join(None)
            self._steps.advance("start", update := self._optimizers.whole_model())
            self._steps.advance("ready", update)
            self._steps.advance("done", Update(None, (), ()))
            self._moved(waiting=True)

    def _applies(self) -> bool:
        self._possible &= self._steps.provisional and not self._optimizers.followed
        return self._possible

    def _has_optimizer(self) -> bool:
        """One whose tensors are no ordinary parameters may hold the model's in another form."""
        found = (one for one in gc.get_objects() if issubclass(type(one), Optimizer))
        tensors = (
            tensor for one in found if "param_groups" in vars(one) for tensor in tensors_of(one)
        )
        return any(
            id(one) in self._index.all_ids or type(one) is not nn.Parameter for one in tensors
        )

    def _some_values(self) -> list[torch.Tensor]:
        trained = [one for one in self._index.weights() if one is not None and one.requires_grad]
        return [
            one.detach().flatten()[:_VALUES].clone() for one in trained[-_WEIGHTS:] if is_plain(one)
        ]
