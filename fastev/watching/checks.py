"""The checks at every step: measure it, and show it to the rules as soon as its numbers are here.

    every step      the norms of the layers' outputs, the gradients and the buffers
    some steps      also a sample of each parameter, the units that fire and attention's logits

Where something is not finite, the norms of inputs and weights tell its origin. On the host they are
taken only then. A device cannot be asked, so there they are always taken.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from fastev.checks.judge import Judge
from fastev.checks.pulse import Call, Pulse
from fastev.inputs.arrays import has_memory, is_dtensor, is_packed
from fastev.runtime.diagnostics import AlreadyTold
from fastev.runtime.threads import before_waiting
from fastev.torch_internals import any_compiled, any_unscaled, gradient_scale, why_no_module_hooks
from fastev.watching.anatomy import Anatomy, Members
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.gradients import Gradients
from fastev.watching.herald import Herald
from fastev.watching.meter import Meter, Number, Parcel, Unmeasured, known, opened
from fastev.watching.outputs import MOST_CALLS, Outputs
from fastev.watching.probes import Probed, Probes
from fastev.watching.samples import Custody, Sample
from fastev.watching.steps import Steps
from fastev.watching.wishes import Wishes

_MOST_PENDING, _MOST_EXTRA_SAMPLES = 256, 16
_WITHOUT_SAMPLES = {"nonfinite", "spike"}


def is_sampled(age: int) -> bool:
    """Most faults are there from the start, so the samples thin out."""
    return age % (1 if age < 4 else 4 if age < 16 else 16 if age < 256 else 64) == 0


@dataclasses.dataclass(slots=True)
class _Step:
    """A pulse whose numbers may still be on a device."""

    step: int
    age: int
    anatomy: Anatomy
    sampled: bool
    calls: list[Call] = dataclasses.field(default_factory=list)
    inputs: list[Number] = dataclasses.field(default_factory=list)
    grads: list[tuple[str, Number, Number]] = dataclasses.field(default_factory=list)
    weights: dict[str, Number] | None = None
    buffers: dict[str, Number] | None = None
    scale: Number = 1.0
    rate: float | None = None
    sample: Sample | None = None
    probed: Probed | None = None
    parcels: Sequence[Parcel] = ()
    sound: bool = False  # Whether nothing has cut its measuring short.


class Checks:
    def __init__(
        self,
        wishes: Wishes,
        kinds: frozenset[str],
        steps: Steps,
        optimizers: Callable[[], Iterable[Optimizer]],
        herald: Herald,
        boundary: ErrorBoundary,
    ) -> None:
        self._model, self._kinds, self._steps = wishes.model, kinds, steps
        self._herald, self._boundary = herald, boundary
        self._judge, self._meter, self._custody = Judge(kinds), Meter(), Custody(optimizers)
        self._outputs = Outputs(wishes.root, self._meter, boundary)
        self._probes = Probes(self._meter, self._outputs.is_training, boundary)
        self._gradients = Gradients(lambda: self._anatomy, self._moment, self._meter, boundary)
        self._anatomy = Anatomy(self._model)
        self._hookable = not why_no_module_hooks()
        self._age = self._calls = self._readies = self._extra = 0
        self._sampling: bool | None = None  # Of the next step, once that is settled.
        self._current: _Step | None = None
        self._pending: collections.deque[_Step] = collections.deque(maxlen=_MOST_PENDING)

    def start(self) -> None:
        self._gradients.start()
        self.prepare()

    def stand_down(self) -> None:
        """Leave the model without hooks, until the next `prepare`."""
        self._sampling = None
        self._probes.tap.detach()
        self._outputs.detach()

    def stop(self) -> None:
        self._gradients.stop()
        self.stand_down()

    def conclude(self) -> None:
        with before_waiting(lambda: None):  # So that the wait for a device has a bound.
            self._judge_pending(wait=True)
        for finding in self._judge.conclude():
            self._herald.tell(finding)

    def prepare(self) -> None:
        """Set the hooks for the passes that come next. This may be repeated."""
        if self._sampling is not None:
            return
        sampling = is_sampled(self._age)
        self._extra = self._extra + 1 if self._judge.curious else max(self._extra - sampling, 0)
        sampling |= self._judge.curious and self._extra <= _MOST_EXTRA_SAMPLES
        hooks = self._outputs.hooks
        if self._probes.tap.hooks.attached:
            self._probes.tap.detach()
        if sampling or hooks.traced or (self._hookable and not hooks.attached):
            self._anatomy = self._probes.anatomy = Anatomy(self._model)
            modules = (place.module for place in self._anatomy.tree)
            if not self._hookable or hooks.traced or any_compiled(modules):
                self._hookable = False
                self._outputs.detach()
            else:
                self._outputs.attach(self._anatomy)
                if sampling and not self._kinds <= _WITHOUT_SAMPLES:
                    self._probes.tap.attach(self._anatomy.tree)
        hooks.renew()
        self._sampling = self._outputs.thorough = sampling

    def begin(self, step: int) -> None:
        sampled, self._sampling = bool(self._sampling), None
        if sampled:  # A lazy layer has its parameters by now, and others may have been unfrozen.
            self._anatomy = Anatomy(self._model)
        self._current = _Step(step, self._age, self._anatomy, sampled, sound=True)
        self._age += 1

    def ready(self, optimizer: Optimizer | None) -> None:
        self._readies += 1
        calls, inputs = self._outputs.take()
        self._calls += len(calls)
        if not ((current := self._current) and current.sound):
            return
        current.sound = False
        current.calls += calls
        current.inputs += inputs
        try:
            self._measure(current, optimizer, self._members(current, optimizer))
        except Unmeasured:
            return
        current.sound = True

    def done(self, optimizer: Optimizer) -> None:
        if (current := self._current) and current.sample and current.sound:
            if isinstance(optimizer, torch.optim.LBFGS):
                return  # Its step is a whole search, which may rightly go far, or nowhere.
            current.sample.after_step(self._members(current, optimizer))

    def end(self) -> None:
        current, self._current = self._current, None
        if current:
            try:
                current.parcels = self._meter.send()
            except Unmeasured:
                return
            if current.sound:
                self._pending.append(current)
            self._judge_pending(wait=False)

    def _moment(self) -> tuple[int, int]:
        return self._calls + self._outputs.count, self._readies

    def _members(self, current: _Step, optimizer: Optimizer | None) -> Members:
        followed = self._steps.followed
        is_new = not current.anatomy.knows(optimizer) and not (current.sampled or current.grads)
        if is_new or (members := current.anatomy.members(optimizer, followed)) is None:
            current.anatomy = self._anatomy = Anatomy(self._model)
            members = current.anatomy.members(optimizer, followed)
        assert members is not None
        return members

    def _measure(self, current: _Step, optimizer: Optimizer | None, members: Members) -> None:
        meter, anatomy = self._meter, current.anatomy
        factor: Number = 1.0
        if (scale := self._steps.loss_scale()) is not None:
            current.scale = meter.norm(scale)
            scaled = (
                not any_unscaled() if optimizer is None else gradient_scale(optimizer) is not None
            )
            factor = current.scale if scaled else 1.0
        current.grads += self._gradients.take(members, factor, current.scale)
        if anatomy.is_sharded and any(_awaits_a_sum(one.grad) for one in members.parameters):
            self._gradients.blind = "each rank has only a term of some gradients"
        if current.buffers is None and anatomy.has_buffers:
            current.buffers = self._norms(anatomy.buffers())
        if current.weights is None and (current.sampled or meter.in_doubt):
            named = anatomy.parameters.items()  # On a device, frozen ones wait for a sample.
            few = not current.sampled
            current.weights = self._norms(
                (name, p) for name, p in named if p.requires_grad or p.is_cpu or not few
            )
        if current.sampled and not self._kinds <= _WITHOUT_SAMPLES:
            if current.sample is None:
                current.sample = Sample(anatomy, meter, self._custody, settled=current.age > 1)
                current.probed = self._probes.take()
            current.sample.before_step(members, factor)
            groups = getattr(optimizer, "param_groups", ())
            rates = [rate for group in groups if isinstance(rate := group.get("lr"), float)]
            current.rate = max([*rates, current.rate or 0.0]) if rates else current.rate

    def _norms(self, named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, Number]:
        chosen = {name: tensor for name, tensor in named if _is_readable(tensor)}
        return (
            dict(zip(chosen, self._meter.norms([*chosen.values()]), strict=True)) if chosen else {}
        )

    def _judge_pending(self, wait: bool) -> None:
        while self._pending:
            try:
                if not opened(self._pending[0].parcels, wait):
                    return
            except AlreadyTold:
                self._pending.clear()
                return
            raw = self._pending.popleft()
            pulse = _pulse(raw)
            found = self._judge.see(pulse)
            self._herald.note(
                pulse, raw.anatomy, found, self._judge.incident, self._gradients.blind
            )


def _awaits_a_sum(grad: Any) -> bool:
    return any(place.is_partial() for place in getattr(grad, "placements", ()))


def _is_readable(tensor: torch.Tensor) -> bool:
    if is_packed(tensor):
        return is_dtensor(tensor)
    return tensor.is_floating_point() and tensor.itemsize > 1 and has_memory(tensor)


def _pulse(raw: _Step) -> Pulse:
    anatomy, calls = raw.anatomy, raw.calls
    weights: Any = raw.weights or {}
    buffers: Any = raw.buffers or {}
    inputs: Any = raw.inputs
    grads: Any = raw.grads
    if raw.parcels:
        calls = [Call(one.layer, one.size, known(one.norm), known(one.given)) for one in calls]
        weights, buffers = ({n: known(v) for n, v in one.items()} for one in (weights, buffers))
        inputs = list(map(known, inputs))
        grads = [(name, known(norm), known(factor)) for name, norm, factor in grads]
    norms = {name: norm / (factor or 1) for name, norm, factor in grads if name in anatomy.parts}
    whole, scale = len(calls) < MOST_CALLS, known(raw.scale)
    pulse = Pulse(
        raw.step, raw.age, anatomy.parts, norms, calls, inputs, whole, scale, weights, buffers
    )
    pulse.running = anatomy.running
    if raw.sample and (probed := raw.probed):
        with np.errstate(all="ignore"):
            changes = raw.sample.changes()
        pulse.changes = {name: one for name, one in changes.items() if name in anatomy.parts}
        pulse.units = [one._replace(shares=known(one.shares)) for one in probed.units]
        pulse.attention = [one._replace(spreads=known(one.spreads)) for one in probed.attention]
        pulse.used, pulse.in_float16, pulse.rate = (
            frozenset(probed.used),
            probed.in_float16,
            raw.rate,
        )
    return pulse
