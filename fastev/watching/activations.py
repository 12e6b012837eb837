"""The outputs of chosen modules. Their hooks exist only while something is being logged."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from fastev.checks.tags import ACTIVATIONS, Key
from fastev.inputs import nested
from fastev.torch_internals import (
    any_compiled,
    called_through_compile,
    changes_of,
    recomputing,
    why_no_module_hooks,
    why_not_eager,
)
from fastev.watching.attach import Hooks
from fastev.watching.collectors import Collector, Keyed
from fastev.watching.eager import Eager
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.passes import Pass, Passes
from fastev.watching.selection import Place, Selector, is_activation, pick_modules, places
from fastev.watching.tap import Tap, spellings

MAX_CALLS = 16
"""How many calls of one module in a pass get a tag each. Later ones merge into the last."""

_FUSABLE = nn.TransformerEncoderLayer
_CURVES = {nn.ReLU: "relu", nn.ReLU6: "relu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
_FUNCTIONS = spellings(
    *("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "hardswish"),
    *("tanh", "sigmoid", "softplus"),
)
_COMPILED = "this model is compiled, so watch logs its weights and gradients only"


class Activations:
    """Collects the outputs of training passes for a step, and those of all passes for a block.

    A training pass collects apart, and counts once it has returned. `pass_begins` is called first,
    and says whether it may.
    """

    def __init__(
        self,
        model: nn.Module,
        selection: Sequence[Selector] | None,
        boundary: ErrorBoundary,
        new_collector: Callable[[], Collector],
        pass_begins: Callable[[], bool],
    ) -> None:
        self.block: Collector | None = None
        self.trained = False
        """Whether a training pass has been seen."""
        self._step: Collector | None = None
        self._pending: dict[Pass, None] = {}
        self._model, self._boundary = model, boundary
        self._new_collector, self._pass_begins = new_collector, pass_begins
        self._explicit = selection is not None
        self.selection = (True,) if selection is None else selection
        """Empty once activations have been given up."""
        self._passes = Passes()
        self._hooks = Hooks()
        self._tap = Tap(self._hear, _FUNCTIONS, self._may_listen, boundary)
        self._hooked: list[tuple[str, nn.Module]] = []
        self._fusable: list[nn.Module] = []
        self._fused: list[nn.Module] = []
        self._compiled: bool | None = None  # A model may be compiled after `watch` is called.
        self._eager = Eager()
        if self.selection and (reason := why_no_module_hooks()):
            boundary.warn_once(f"watch logs no activations: {reason}")
            self.selection = ()

    @property
    def attached(self) -> bool:
        return bool(self._hooks.places)

    def restart(self, wanted: bool) -> None:
        """Forget the training passes so far, and say whether the coming ones are wanted."""
        self._step = self._new_collector() if wanted else None
        for one in list(self._pending):
            one.held = None
        self._pending.clear()

    def take(self) -> Collector | None:
        """The training passes since `restart`, if they were wanted. No more are collected."""
        for one in list(self._pending):
            self._settle(one)
        taken, self._step = self._step, None
        return taken

    def refresh(self) -> None:
        """Attach or remove the hooks, to suit what is wanted and the model as it is now."""
        wanted = self.selection and (self._step or self.block)
        tree = places(self._model) if wanted else []
        if not wanted or self._gives_way_to_compiler(place.module for place in tree):
            self._detach()
            return
        self._attach(tree)
        if self._explicit and self._compiled is not False:
            self._eager.hold()

    def stand_by(self) -> None:
        """Have the hooks in place, so that the next pass is seen even if no `refresh` comes."""
        if self.selection:
            tree = places(self._model)
            if not self._gives_way_to_compiler(place.module for place in tree):
                self._attach(tree)

    def explain_absence(self) -> None:
        """Say why a logged step had no activations."""
        if not self.selection or self._gives_way_to_compiler(self._model.modules()):
            return
        reason = why_not_eager()
        self._boundary.warn_once(
            "watch saw no activations in a logged step. It takes them from passes that begin in "
            "train() mode with gradients on, and from compiled code only with activations=True"
            + (reason and f", but {reason}")
            + ". It sees none inside TorchScript or torch.func; pass activations=False to silence "
            "this",
            ACTIVATIONS,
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
                self.selection = ()
                self.close()
        return not self.selection

    def close(self) -> None:
        self.block = None
        self.restart(False)
        self._detach()

    def _detach(self) -> None:
        self._hooked = []
        self._hooks.remove()
        self._tap.detach()
        self._eager.release()

    def _attach(self, tree: list[Place]) -> None:
        layout = [(place.path, place.module) for place in tree]
        self._fusable = [m for path, m in layout if path and isinstance(m, _FUSABLE)]
        if layout != self._hooked or self._fused != self._fused_now():
            anew = layout != self._hooked
            self._hooked, self._fused = [], self._fused_now()
            self._hooks.remove()
            self._hook(tree)
            if anew and True in self.selection:
                self._tap.attach(tree)
            self._hooked = layout
        self._hooks.evade_compiler()

    def _hook(self, tree: list[Place]) -> None:
        chosen = pick_modules(tree, self.selection, wide=True)
        names = {id(place.module): name for name, place in chosen.items()}
        # A pass begins at whatever surrounds a chosen module, or at a child of that.
        around = {p.path for one in tree if id(one.module) in names for p in one.lineage()}
        entrances = {
            id(place.module): place.module
            for place in tree
            if place.path in around or (place.parent and not place.parent.path)
        }
        *_, root = (place.module for place in tree if not place.path)  # Inside its wrappers.
        self._passes.cover(root, entrances.values())
        # A hook on one of a layer's parts counts as one on the layer, which must see that coming.
        entrances |= {id(layer): layer for layer in self._fusable}
        spared = {id(module) for layer in self._fused for module in layer.modules()}
        for module in entrances.values():
            if not (id(module) in spared or isinstance(module, torch.jit.ScriptModule)):
                self._hooks.before(module, self._enter)
                self._hooks.after(module, functools.partial(self._leave, names.get(id(module))))

    def _fused_now(self) -> list[nn.Module]:
        """The layers that a hook would take off their fused path, which changes their rounding."""
        return [] if self.block else [layer for layer in self._fusable if not layer.training]

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        try:
            if recomputing():
                return
            earlier = self._passes.current
            if self._passes.enter(module, args):
                self._begin(earlier)
            if self._fusable and self._hooked and self._fused != self._fused_now():
                self._attach(places(self._model))  # A `forward` may set the mode of its layers.
                if any(module is layer for layer in self._fused):
                    self._leave(None, module, args, None)
        except BaseException as error:
            self._recover(ACTIVATIONS, error)

    def _begin(self, earlier: Pass) -> None:
        current = self._passes.current
        if earlier is not current:
            self._settle(earlier)
        if not self._pass_begins():
            current.training = False
        self.trained |= current.training
        if self._compiled is None and self._explicit:
            self._compiled = called_through_compile() or any_compiled(self._model.modules())
            if not self._compiled:
                self._eager.release()

    def _leave(self, name: str | None, module: nn.Module, args: Any, output: Any) -> None:
        try:
            if recomputing():
                return
            current = self._passes.current
            outermost = self._passes.leave(module)
            if name is not None:
                curves = (curve for kind, curve in _CURVES.items() if isinstance(module, kind))
                self._collect(current, name, next(curves, ""), output)
            if outermost:
                current.unfinished = False
                if not current.marked:
                    self._settle(current)
        except BaseException as error:
            self._recover(f"{ACTIVATIONS}/{name}", error)

    def _may_listen(self) -> bool:
        wanted = bool(self.block or (self._step and self._model.training))
        return wanted and (self._eager.is_held() or not self._tap.is_compiled())

    def _hear(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        """A function inside an activation module is logged as that module, or is a part of it."""
        place, innermost = self._tap.caller()
        if place and not is_activation(innermost):
            name = _FUNCTIONS[func]
            curve = name.removesuffix("6") if name.removesuffix("6") in _CURVES.values() else ""
            self._collect(self._passes.current, f"{place.path}.{name}()".lstrip("."), curve, output)

    def _collect(self, current: Pass, name: str, curve: str, output: Any) -> None:
        for_step = self._step and (current.training or current.in_doubt)
        if not (for_step or self.block):
            return
        call = min(current.calls[name], MAX_CALLS - 1)
        current.calls[name] += 1
        with self._boundary.logging(f"{ACTIVATIONS}/{name}"):
            entries = _entries(f"{name}#{call}" if call else name, curve, output)
            if self.block:
                self.block.add(entries)
            if for_step:
                self._pending[current] = None
                if current.held is None:
                    current.held, current.counted = self._new_collector(), {}
                last = call == MAX_CALLS - 1  # Later calls merge into its key.
                current.held.add(entries if last else _not_yet_counted(current, entries))

    def _settle(self, one: Pass) -> None:
        """Count what a pass has produced, unless it did not train or an error ended it."""
        held, one.held = one.held, None
        self._pending.pop(one, None)
        if held and self._step and one.training and self._passes.is_sound(one):
            self._step.absorb(held)

    def _recover(self, what: str, error: BaseException) -> None:
        """After Ctrl-C or a fault in a hook, which may have been changing the hooks."""
        with self._boundary.logging(what):
            self.refresh()
        if not isinstance(error, Exception):
            self._passes.current.training = False
            raise error
        self._boundary.failed(what, error)


def _not_yet_counted(current: Pass, entries: list[Keyed]) -> list[Keyed]:
    """A block's output is often its last layer's. Such a one only gets another key."""
    assert current.held is not None
    new = []
    for key, tensor in entries:
        earlier, changes = current.counted.get(id(tensor)), changes_of(tensor)
        if earlier and earlier[0]() is tensor and earlier[1] == changes is not None:
            current.held.add_twin(key, earlier[2])
        else:
            current.counted[id(tensor)] = weakref.ref(tensor), changes, key
            new.append((key, tensor))
    return new


def _entries(name: str, curve: str, output: Any) -> list[Keyed]:
    if isinstance(output, torch.Tensor):  # The usual case, without the cost of a search.
        return [(Key(ACTIVATIONS, name, curve), output)] if _has_reals(output) else []
    found = [(path, tensor) for path, tensor in nested.tensors(output) if _has_reals(tensor)]
    return [
        (Key(ACTIVATIONS, "/".join(map(str, (name, *path))) if found[1:] else name, curve), tensor)
        for path, tensor in found
    ]


def _has_reals(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_meta
