"""What a rank holds of a parameter."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch


class Split(NamedTuple):
    """How one copy of a parameter is divided. Other ranks may have other copies."""

    ranks: Sequence[int]  # In order, so that the first tells the copy from the others.
    size: int  # How many values count on this rank.

    def is_among(self, ranks: Collection[int]) -> bool:
        return len(self.ranks) == len(ranks) or set(self.ranks).issubset(ranks)


class Shard(NamedTuple):
    """A stretch of a parameter's values, which may be empty. It keeps no tensor alive.

    Its functions take what stands for the parameter in its module. They give views, and never
    communicate.
    """

    shape: tuple[int, ...]  # Of the whole.
    split: Split
    weight: Callable[[Any], torch.Tensor | None]
    grad: Callable[[Any], torch.Tensor | None]
    keys: tuple[int, ...] = ()  # The ids that optimizers and the graph know it by, if not its own.
    why_hidden: str = ""  # If its values cannot be had.
