"""The outputs of chosen modules. Their hooks exist only while something is being logged."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from fastev import nested
from fastev.health.tags import ACTIVATIONS, Key
from fastev.hooks.attach import Hooks
from fastev.hooks.collectors import Collector, Keyed
from fastev.hooks.eager import Eager
from fastev.hooks.error_boundary import ErrorBoundary
from fastev.hooks.passes import Passes
from fastev.hooks.selection import Place, Selector, pick_modules, places
from fastev.torch_internals import (
    any_compiled,
    called_through_compile,
    recomputing,
    why_no_module_hooks,
    why_not_eager,
)

MAX_CALLS = 16
"""How many calls of one module in a pass get a tag each. Later ones merge into the last."""

_FUSABLE = nn.TransformerEncoderLayer
_CURVES = {nn.ReLU: "relu", nn.ReLU6: "relu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
_COMPILED = "this model is compiled, so watch logs its weights and gradients only"


class Activations:
    """Adds outputs to `training` in training passes, and to `everything` in all passes."""

    def __init__(
        self,
        model: nn.Module,
        selection: Sequence[Selector] | None,
        boundary: ErrorBoundary,
        new_collector: Callable[[], Collector],
        stalled: Callable[[], bool],
    ) -> None:
        self.training: Collector | None = None
        self.everything: Collector | None = None
        self._model, self._boundary = model, boundary
        self._new_collector, self._stalled = new_collector, stalled
        self._explicit = selection is not None
        self._selection = (True,) if selection is None else selection
        self._hooks = Hooks()
        self._hooked: list[tuple[str, nn.Module]] = []
        self._fusable: list[nn.Module] = []
        self._fused: list[nn.Module] = []
        self._compiled: bool | None = None  # A model may be compiled after `watch` is called.
        self._eager = Eager()
        if self._selection and (reason := why_no_module_hooks()):
            boundary.warn_once(f"watch logs no activations: {reason}")
            self._selection = ()

    def collect(self, training: Collector | None, everything: Collector | None) -> None:
        """Set the collectors to add to, and attach or remove the hooks to suit."""
        self.training, self.everything = training, everything
        if not self._selection:
            return
        wanted = training is not None or everything is not None
        tree = places(self._model) if wanted else []
        if self._gives_way_to_compiler(place.module for place in tree) or not wanted:
            self._detach()
            return
        self._attach(tree)
        self._hooks.evade_compiler()
        if self._explicit and self._compiled is not False:
            self._eager.hold()

    def explain_absence(self) -> None:
        """Say why a logged step had no activations."""
        if not self._selection or self._gives_way_to_compiler(self._model.modules()):
            return
        reason = why_not_eager()
        self._boundary.warn_once(
            "watch saw no activations in a logged step. It takes them from passes that begin in "
            "train() mode with gradients on, and from compiled code only with activations=True"
            + (reason and f", but {reason}")
        )
        if self._compiled is False:
            self._compiled = None

    def _gives_way_to_compiler(self, modules: Iterable[nn.Module]) -> bool:
        """Note whether the model is compiled, which ends activations unless it can run eagerly."""
        if self._hooks.traced or any_compiled(modules):
            self._compiled = True
            if (reason := why_not_eager()) or not self._explicit:
                self._boundary.warn_once(
                    f"{_COMPILED}. To log activations it must run eagerly, but {reason}; pass "
                    "activations=False to silence this"
                    if reason
                    else f"{_COMPILED}; pass activations=True to run logged steps eagerly and get "
                    "activations too, or activations=False to silence this"
                )
                self.close()
        return not self._selection

    def close(self) -> None:
        self.training = self.everything = None
        self._selection = ()
        self._detach()

    def _detach(self) -> None:
        self._hooks.remove()
        self._hooked = []
        self._eager.release()

    def _attach(self, tree: list[Place]) -> None:
        layout = [(place.path, place.module) for place in tree]
        self._fusable = [m for path, m in layout if path and isinstance(m, _FUSABLE)]
        if layout == self._hooked and self._fused == self._fused_now():
            return
        self._hooks.remove()
        self._hooked, self._fused = layout, self._fused_now()
        chosen = pick_modules(tree, self._selection)
        names = {id(place.module): name for name, place in chosen.items()}
        # A pass begins at whatever surrounds a chosen module, or at a child of that.
        around = {p.path for one in tree if id(one.module) in names for p in one.lineage()}
        entrances = {
            id(place.module): place.module
            for place in tree
            if place.path in around or (place.parent and not place.parent.path)
        }
        *_, root = (place.module for place in tree if not place.path)  # Inside its wrappers.
        self._passes = Passes(root, entrances.values())
        spared = {id(module) for layer in self._fused for module in layer.modules()}
        for module in entrances.values():
            if not (id(module) in spared or isinstance(module, torch.jit.ScriptModule)):
                self._hooks.before(module, self._enter)
                leave = functools.partial(self._leave, names.get(id(module)))
                self._hooks.after(module, leave, always_call=True)

    def _fused_now(self) -> list[nn.Module]:
        """The layers that a hook would take off their fused path, which changes their rounding."""
        return [] if self.everything else [layer for layer in self._fusable if not layer.training]

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if recomputing():
            return
        if not self._passes.running and self._fused != self._fused_now():
            self._attach(places(self._model))
        if not self._passes.enter(module, args):
            return
        current = self._passes.current
        with self._boundary.logging(ACTIVATIONS):
            if self._compiled is None and self._explicit:
                self._compiled = called_through_compile() or any_compiled(self._model.modules())
                if not self._compiled:
                    self._eager.release()
            if current.training and self._stalled():
                current.training = False
            if current.training and current.held and self.training:
                self.training.absorb(current.held)
                current.held = None

    def _leave(self, name: str | None, module: nn.Module, args: Any, output: Any) -> None:
        if recomputing():
            return
        self._passes.leave(module)
        if name is None:
            return
        current = self._passes.current
        collectors = [self.everything] if self.everything else []
        if self.training and current.training:
            collectors.append(self.training)
        elif self.training and current.in_doubt:
            current.held = current.held or self._new_collector()
            collectors.append(current.held)
        if collectors:
            call = min(current.calls[name], MAX_CALLS - 1)
            current.calls[name] += 1
            with self._boundary.logging(f"{ACTIVATIONS}/{name}"):
                entries = _entries(f"{name}#{call}" if call else name, module, output)
                for collector in collectors:
                    collector.add(entries)


def _entries(name: str, module: nn.Module, output: Any) -> list[Keyed]:
    curve = next((curve for kind, curve in _CURVES.items() if isinstance(module, kind)), "")
    if isinstance(output, torch.Tensor):  # The usual case, without the cost of a search.
        return [(Key(ACTIVATIONS, name, curve), output)] if _has_reals(output) else []
    found = [(path, tensor) for path, tensor in nested.tensors(output) if _has_reals(tensor)]
    return [
        (Key(ACTIVATIONS, "/".join(map(str, (name, *path))) if found[1:] else name, curve), tensor)
        for path, tensor in found
    ]


def _has_reals(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_meta
