"""What a watcher has been asked to log."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from fastev.watching.selection import Selector, pick_modules, pick_parameters, places


class Wishes(NamedTuple):
    model: nn.Module
    root: nn.Module  # The model inside its wrappers.
    weights: tuple[Selector, ...]
    grads: tuple[Selector, ...]
    activations: tuple[Selector, ...] | None
    updates: bool
    prefix: str  # Empty, or with its slash.

    @staticmethod
    def checked(
        model: nn.Module,
        weights: tuple[Selector, ...],
        grads: tuple[Selector, ...],
        activations: tuple[Selector, ...] | None,
        updates: bool,
        prefix: str,
    ) -> Wishes:
        """A part of a selection that matches nothing raises."""
        tree = places(model)
        pick_parameters(tree, weights, "weights")
        pick_parameters(tree, grads, "grads")
        pick_modules(tree, activations or (), "activations")
        *_, root = (place.module for place in tree if not place.path)
        return Wishes(model, root, weights, grads, activations, updates, prefix and prefix + "/")

    def same_tags(self, other: Wishes) -> bool:
        return self.root is other.root and self._selected() == other._selected()

    def _selected(self) -> object:
        activations = (True,) if self.activations is None else self.activations
        chosen = self.weights, self.grads, activations  # A cell makes its lambda again each time.
        return self.prefix, [{getattr(p, "__code__", p) for p in parts} for parts in chosen]
