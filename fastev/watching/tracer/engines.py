"""The steps of DeepSpeed's engine, which stand for those of the optimizer inside it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch

from fastev.checks.events import Update
from fastev.watching.distributed import deepspeed_internals
from fastev.watching.distributed.deepspeed_internals import EngineStep
from fastev.watching.model_index import ModelIndex
from fastev.watching.tracer.wrappers import rates_of

if TYPE_CHECKING:
    from fastev.watching.tracer.tracer import Tracer


class Engines:
    def __init__(self, index: ModelIndex, tracer: Tracer) -> None:
        self._index, self._tracer = index, tracer
        self._patches: list[Any] = []
        self._update: Update | None = None
        self._ours = weakref.WeakKeyDictionary[Any, bool]()  # By the engine.

    @property
    def drive(self) -> bool:
        """Whether one trains the model."""
        return any(self._ours.values())

    def listen(self) -> None:
        """DeepSpeed may be imported at any time."""
        if not self._patches:
            self._patches = deepspeed_internals.engines()
            for patch in self._patches:
                patch.listen(self)

    def stop(self) -> None:
        for patch in self._patches:
            patch.stop(self)

    def engine_seen(self, engine: Any) -> None:
        if engine not in self._ours:
            self._tracer.guard(self._consider, engine)

    def engine_called(self, engine: Any, make_step: Callable[[], EngineStep]) -> None:
        self.engine_seen(engine)
        if self._ours.get(engine):
            self._tracer.guard(self._before, make_step)

    def engine_returned(self, done: bool) -> None:
        update, self._update = self._update, None
        self._tracer.optimizers.in_engine = False
        if update:
            self._tracer.guard(self._after, update, done)

    def _consider(self, engine: Any) -> None:
        tracer, optimizers = self._tracer, self._tracer.optimizers
        self._ours[engine] = False
        self._index.refresh()
        if self._index.names_behind(map(id, engine.module.parameters())):
            optimizer = engine.basic_optimizer
            if tracer.discovery.discovers or optimizers.by_hand:
                tracer.steps.admit(optimizers.follow(optimizer), ())
            self._ours[engine] = optimizer in optimizers.followed

    def _before(self, make_step: Callable[[], EngineStep]) -> None:
        index, tracer, step = self._index, self._tracer, make_step()
        optimizers, optimizer = tracer.optimizers, step.optimizer
        held = index.names_behind(map(id, step.parameters))
        optimizers.in_engine = True
        index.why_hidden = index.why_hidden or step.why_hidden
        if tracer.steps.join(optimizers.followed[optimizer]):
            tracer.refresh(in_step=True)
        places = sorted(map(index.place_of.__getitem__, held))
        self._update = update = Update(
            optimizer,
            names := [index.names[at] for at in places],
            index.weights(places),
            loss_scale=torch.tensor(step.scale, dtype=torch.float32, device="cpu"),
            scaled=step.scale != 1,
            rates=lambda: rates_of(optimizer).values(),
            copied=held - index.shards.keys() if step.has_masters else (),
            holdings=functools.partial(self._holdings, held),
            reduces_late=True,
            shows_loss=step.shows_loss,
            clipping=step.divisor if step.max_norm > 0 else None,
        )
        tracer.steps.advance("start", update)
        update.grads = [None] * len(names) if index.why_hidden else index.grads(places)
        tracer.steps.advance("ready", update)
        update.grads = ()  # The engine frees them as it goes.

    def _after(self, update: Update, done: bool) -> None:
        tracer = self._tracer
        if done:
            tracer.steps.advance("done", update)
        if done and not tracer.steps.is_complete():
            tracer.refresh(waiting=True)
        else:
            tracer.optimizers.end()

    def _holdings(self, own: set[str], settled: bool) -> tuple[Collection[str], Collection[str]]:
        held, orphans = self._tracer.optimizers.holdings((), settled)
        return held | own, orphans - own
