"""Forward hooks that copies of a module leave out, and that change no path that it takes."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import nn

from fastev.torch_internals import AFTER, ALWAYS, BEFORE, WITH_KWARGS, HiddenHooks, eager_only
from fastev.watching.selection import Place


class Hooks(HiddenHooks):
    """A set of hooks. `traced` says whether `torch.compile` has met one of them."""

    def __init__(self) -> None:
        super().__init__()
        self.traced = False

    def before(
        self, module: nn.Module, hook: Callable[..., None], with_kwargs: bool = False
    ) -> None:
        self.add(module, eager_only(hook, self._notice), BEFORE, *[WITH_KWARGS] * with_kwargs)

    def after(
        self, module: nn.Module, hook: Callable[..., None], always_call: bool = False
    ) -> None:
        self.add(module, eager_only(hook, self._notice), AFTER, *[ALWAYS] * always_call)

    def _notice(self) -> None:
        self.traced = True


class ShyHooks:
    """Hooks that leave a `TransformerEncoderLayer` as it is called in eval() mode.

    With a hook on itself or on a part, it would leave its fused path and round differently.
    """

    def __init__(self) -> None:
        self._plain = Hooks()
        self._layers: dict[nn.Module, tuple[Hooks, list[Callable[[Hooks], None]]]] = {}

    @property
    def attached(self) -> bool:
        return bool(self._plain.places or self._layers)

    @property
    def traced(self) -> bool:
        return self._plain.traced

    def before(self, place: Place, hook: Callable[..., None], with_kwargs: bool = False) -> None:
        self._add(place, lambda hooks: hooks.before(place.module, hook, with_kwargs))

    def after(self, place: Place, hook: Callable[..., None], always_call: bool = False) -> None:
        self._add(place, lambda hooks: hooks.after(place.module, hook, always_call))

    def renew(self) -> None:
        """Go back to the layers that are in train() mode."""
        for layer, (hooks, adders) in self._layers.items():
            if layer.training and not hooks.places:
                try:
                    hooks.before(layer, functools.partial(_leave_in_eval_mode, hooks))
                    for add in adders:
                        add(hooks)
                    hooks.evade_compiler()
                except BaseException:
                    hooks.remove()
                    raise

    def settle(self) -> None:
        """Call it once all the hooks are added."""
        self._plain.evade_compiler()
        self.renew()

    def remove(self) -> None:
        self._plain.remove()
        self._plain.traced = False
        for hooks, _ in self._layers.values():
            hooks.remove()
        self._layers.clear()

    def _add(self, place: Place, add: Callable[[Hooks], None]) -> None:
        around = (one.module for one in place.lineage())
        if layer := [one for one in around if isinstance(one, nn.TransformerEncoderLayer)]:
            self._layers.setdefault(layer[0], (Hooks(), []))[1].append(add)
        elif not isinstance(place.module, torch.jit.ScriptModule):
            add(self._plain)


def _leave_in_eval_mode(hooks: Hooks, layer: nn.Module, args: object) -> None:
    if not layer.training:
        hooks.remove()
