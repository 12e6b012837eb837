"""Saying why a watcher logs less than it was asked for: early where that is clear, or at its end.

Each cause is given once, with what to change.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from torch.optim import Optimizer

from fastev.checks.events import Backward, Pass, Subscriber
from fastev.checks.tags import ACTIVATIONS, GRADS, WEIGHTS, Key
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.model_index import ModelIndex
from fastev.watching.options import Options
from fastev.watching.schedule import Schedule
from fastev.watching.selection import Selector, label, pick_modules, pick_parameters
from fastev.watching.tag_conflicts import BACKWARDS
from fastev.watching.tracer.discovery import Other
from fastev.watching.tracer.tracer import Tracer
from fastev.watching.tracer.wrappers import tensors_of

# How many steps of other optimizers go by, with none counted, before a watcher warns.
_SAME_PARAMETERS, _OTHER_PARAMETERS, _OTHER_TENSORS = 20, 200, 1000
_STEPS_WITHOUT_GRADIENTS, _UNSEEN_PASSES = 3, 32

_STEPS = "steps"
_BY_HAND = (
    'watch has counted no step, as nothing has called watcher.step(); pass optimizer="auto" to '
    "count those of the model's optimizers"
)
_WATCH = "Watch the model that is trained."
_NONE_FOUND = (
    "watch has counted no step, as no torch optimizer has stepped this model's own parameters. "
    "Watch the model that is trained. If its optimizer holds master copies, pass it as optimizer=; "
    "with none, call watcher.step()"
)
_NEVER_STEPPED = (
    "watch has counted no step, as the optimizer that it was given has not stepped; pass "
    'optimizer="auto", or leave optimizer= out and call watcher.step()'
)
_CURES = {
    WEIGHTS: "its parameters were lazy or on the meta device throughout",
    GRADS: "`.grad` was None at each logged step, as it is for a parameter that is frozen, unused, "
    "or in no watched optimizer, and once gradients are cleared or moved. Count steps while they "
    "are there, or leave it out of grads=",
    ACTIVATIONS: "no such module returned floats in a logged training pass. Nothing is seen of a "
    "module whose `forward` is called directly, inside TorchScript or torch.func, or in a "
    "TransformerEncoderLayer in eval() mode; leave it out of activations=",
}


class Omissions(Subscriber):
    def __init__(
        self,
        options: Options,
        index: ModelIndex,
        schedule: Schedule,
        tracer: Tracer,
        boundary: ErrorBoundary,
    ) -> None:
        self.activations_wanted = True
        """Until they are given up."""
        self._options, self._index, self._schedule = options, index, schedule
        self._tracer, self._steps, self._optimizers = tracer, tracer.steps, tracer.optimizers
        self._warn_once, self._has_said = boundary.warn_once, boundary.has_said
        self._logged: set[Key] = set()
        self._published = self._heard = self._trained = self._differentiated = False
        self._ungraded = self._unseen = 0
        self._rival: tuple[str, frozenset[int]] = ("", frozenset())  # The latest other optimizer.
        self._streak = self._longest = 0  # Of others' steps, with none counted between.
        self._streak_began = self._deserted_at = -1
        self._chosen: set[int] | None = None

    def has_seen_training(self) -> bool:
        return self._heard or self._trained or self._steps.count > 0

    def pre_forward(self, forward: Pass) -> None:
        self._trained |= forward.training

    def pre_backward(self, backward: Backward) -> None:
        self._differentiated |= backward.reaches_model
        if self._steps.count or not backward.adds:
            return
        # Accumulation clears no gradients, and another watcher's model may train first.
        self._unseen += (
            2 * backward.cleared
            if backward.reaches_model
            else not self._tracer.discovery.has_company()
        )
        if self._unseen >= _UNSEEN_PASSES and self._schedule.every:
            elsewhere = f"watch has seen {self._unseen} backward passes, and none reached its model"
            message = self.why_no_steps()[0] if self._differentiated else f"{elsewhere}. {_WATCH}"
            self._warn_once(message, _STEPS)

    def other_optim_step(self, optimizer: Optimizer, other: Other) -> None:
        if self._is_deserted(optimizer, other):
            self._tracer.events.emit("unseen", self.why_no_steps()[1])
            self._tracer.stand_down(end_step=not self._options.merges)

    def note(self, keys: Iterable[Key]) -> None:
        self._published = True
        self._logged.update(keys)

    def note_gradients(self, any_there: bool) -> None:
        self._ungraded = 0 if any_there else self._ungraded + 1
        missed = self._ungraded >= _STEPS_WITHOUT_GRADIENTS and self._runs_backward()
        if missed and not self._has_said(GRADS) and self._trainable(self._options.grads):
            self._warn_once(f"watch finds no gradients: {_CURES[GRADS]}", GRADS)

    def unforeseen(self, step: int) -> None:
        explained = any(map(self._has_said, (_STEPS, BACKWARDS)))
        if self.activations_wanted and not explained and step != self._schedule.first:
            self._warn_once(
                f"watch has no activations for step {step}, which came by a longer jump than the "
                "steps before it; for all of them, give step= a number that rises evenly",
                "jump",
            )

    def _is_deserted(self, optimizer: Optimizer, other: Other) -> bool:
        """Note another optimizer's step. Say whether training now seems to go on unseen."""
        self._heard = True
        count, name = self._steps.count, type(optimizer).__name__
        self._differentiated |= bool(other.held)
        if self._optimizers.by_hand:
            unheeded = other.held and other.steps == _SAME_PARAMETERS and not count
            if unheeded and self._schedule.every:
                self._warn_once(_BY_HAND, _STEPS)
            return False
        if self._deserted_at == count or (count and not other.held):
            return False
        if other.held:
            self._rival = name, other.held
            if other.steps == 1 and not self._tracer.discovery.is_followed_elsewhere(optimizer):
                self._check_gradients(name, other.held)
        if self._streak_began != count:
            self._longest = max(self._longest, self._streak)
            self._streak_began, self._streak = count, 0
        self._streak += 1
        if self._streak < max(_SAME_PARAMETERS, 2 * self._longest):
            return False
        if not other.held:
            if self._streak < _OTHER_TENSORS or not self._trained:
                return False
            self._warn_once(self.why_no_steps()[0], _STEPS)
        elif self._streak >= self._patience():
            self._warn_of_rival()
        else:
            return False
        self._deserted_at = count
        return True

    def explain(self) -> None:
        """At the watcher's end."""
        options = self._options
        unseen = self._streak if self._streak_began == self._steps.count else 0
        if self._rival[1] and unseen > self._longest and unseen >= self._patience() // 10:
            self._warn_of_rival()
        elif self._published:
            for kind, part in self._unmet():
                name = label(part)
                self._warn_once(f"watch logged nothing for {kind}={name}: {_CURES[kind]}", kind)
            if packed := self._packed_layer():
                self._warn_once(
                    f"watch logged no weights of layers such as {packed!r}, since torch.ao keeps "
                    "them outside the parameters; pass its weight() to add_histogram"
                )
            elif not (self._logged or self._has_said()):
                self._warn_once(
                    "watch logged nothing, since it found no parameters, gradients or activations; "
                    "check the model, and weights=, grads= and activations="
                )
        elif options.weights or options.grads or options.updates or options.activations != ():
            self._warn_once(self._why_nothing(), _STEPS)

    def _why_nothing(self) -> str:
        schedule = self._schedule
        if schedule.every is None:
            return "watch logged nothing: with every=None, only `with watcher.record(step):` logs"
        if schedule.last is None:
            return self.why_no_steps()[0]
        return (
            f"watch logged no step: its steps went from {schedule.first} to {schedule.last}, and "
            f"reached no multiple of every={schedule.every}; check step=, or lower every="
        )

    def why_no_steps(self) -> tuple[str, str]:
        """As a warning, and in short."""
        if self._optimizers.by_hand:
            return _BY_HAND, "watcher.step() was not called"
        if self._tracer.discovery.discovers:
            return _NONE_FOUND, "no optimizer stepped the model"
        return _NEVER_STEPPED, "the optimizer that watch was given did not step"

    def _warn_of_rival(self) -> None:
        self._warn_once(
            f"watch counts no steps, since another optimizer ({self._rival[0]}) trains the model "
            'and the one that it was given stands still; pass optimizer="auto" to follow any',
            _STEPS,
        )

    def _check_gradients(self, name: str, held: frozenset[int]) -> None:
        if self._has_said(_STEPS):
            return
        if self._chosen is None:
            self._chosen = self._trainable(self._options.grads) - self._followed()
        if not self._chosen.isdisjoint(held) and (self._chosen & held) - self._followed():
            self._warn_once(
                f"watch misses the gradients that another optimizer ({name}) uses; pass "
                'optimizer="auto" or all the optimizers, or leave those parameters out of grads=',
                _STEPS,
            )

    def _patience(self) -> int:
        """Optimizers of different parameters may take long turns, as a GAN's do."""
        followed = self._followed()
        apart = followed and followed.isdisjoint(self._rival[1])
        return _OTHER_PARAMETERS if apart else _SAME_PARAMETERS

    def _followed(self) -> set[int]:
        return {id(one) for optimizer in self._optimizers.followed for one in tensors_of(optimizer)}

    def _runs_backward(self) -> bool:
        """A program that does not has no gradients to miss."""
        return self._differentiated or not self._optimizers.by_hand

    def _trainable(self, parts: tuple[Selector, ...]) -> set[int]:
        picked = pick_parameters(self._index.tree(), parts).values()
        return {id(one) for one in picked if one.requires_grad and id(one) in self._index.name_of}

    def _packed_layer(self) -> str | None:
        """A quantised layer whose weight is a method, if all weights were asked for."""
        if True in self._options.weights:
            for place in self._index.tree():
                if callable(getattr(type(place.module), "weight", None)):
                    return place.path or type(place.module).__name__
        return None

    def _unmet(self) -> Iterator[tuple[str, Selector]]:
        """The parts of selections of which nothing was logged. Defaults ask for what there is."""
        options, tree = self._options, self._index.tree()
        logged = {
            (key.kind, key.name[: end.start()])
            for key in self._logged
            for end in re.finditer("[#/]|$", key.name)
        }
        trained = self._steps.count > 0 and self._runs_backward()
        asked = [(WEIGHTS, part) for part in options.weights]
        if not self._has_said(_STEPS):
            default = trained and self._trainable((True,))
            asked += [(GRADS, part) for part in options.grads if default or part is not True]
        if self.activations_wanted:
            asked += [(ACTIVATIONS, part) for part in options.activations or ()]
        for kind, part in asked:
            names = (pick_modules if kind == ACTIVATIONS else pick_parameters)(tree, [part])
            if names and not any((kind, name) in logged for name in names):
                yield kind, part
