"""What a sampled step takes from its forward passes: units that fire, and attention's logits."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fastev.checks.pulse import Attention, Units
from fastev.checks.rules.saturated import END
from fastev.inputs.arrays import has_memory, is_packed
from fastev.torch_internals import without_autocast
from fastev.watching.anatomy import Anatomy
from fastev.watching.error_boundary import ErrorBoundary
from fastev.watching.meter import Meter, Unmeasured
from fastev.watching.selection import ROOT_NAME, is_activation
from fastev.watching.tap import Tap, spellings

_SMOOTH = spellings("gelu", "silu")
_CURVES = spellings("relu", "relu6", "tanh", "sigmoid") | _SMOOTH
_GATED = spellings("gru", "lstm", "gru_cell", "lstm_cell")
_RECURRENT = {
    **dict.fromkeys(spellings("rnn_relu", "rnn_relu_cell"), "relu"),
    **dict.fromkeys([*spellings("rnn_tanh", "rnn_tanh_cell"), *_GATED], "tanh"),
}
_CONVOLUTIONS = spellings(*(f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in "123"))
_PRODUCTS = spellings("matmul", "bmm", "baddbmm", "einsum", "__matmul__")
_SOFTMAX = spellings("softmax")
_PLAIN = (nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid)
LEAST_UNITS, _MOST_ROWS, _MOST_SITES, _MOST_CALLS = 8, 1024, 512, 16
_QUERIES, _KEYS, _MASKED = 16, 512, -9e3
_GATE_ROWS, _FAINT = 32, 1e-3


@dataclasses.dataclass
class Probed:
    units: list[Units] = dataclasses.field(default_factory=list)
    attention: list[Attention] = dataclasses.field(default_factory=list)
    used: set[str] = dataclasses.field(default_factory=set)
    in_float16: bool = False


class Probes:
    def __init__(self, meter: Meter, is_training: Callable[[], bool], boundary: ErrorBoundary):
        self._meter, self._is_training = meter, is_training
        self.tap = Tap(self._hear, None, self._begins, boundary)
        self.anatomy: Anatomy
        self.found = Probed()
        self._calls = collections.Counter[str]()
        self._waiting: list[Units] = []  # They are hidden units if a layer follows.
        self._layer = ""  # The module whose matrix was used last.
        self._convolved = self._multiplied = False

    def take(self) -> Probed:
        taken, self.found = self.found, Probed()
        return taken

    def _begins(self) -> bool:
        self._waiting, self._layer, self._multiplied = [], "", False
        self._calls.clear()
        wanted = self._is_training() and len(self.found.units) < _MOST_SITES
        return wanted and not self.tap.is_compiled()

    def _hear(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        output = result[0] if type(result) is tuple and result else result
        if not isinstance(output, torch.Tensor) or not output.numel():
            return  # An expert that is given no rows is not in use.
        self._note_parameters(func, (*args, *kwargs.values()), output)
        self._multiplied |= func in _PRODUCTS
        probe = _PROBES.get(func)
        if not probe or is_packed(output) or output.is_nested or not has_memory(output):
            return
        if len(self.found.units) + len(self.found.attention) < _MOST_SITES:
            with contextlib.suppress(Unmeasured), without_autocast():
                probe(self, func, args, kwargs, output)

    def _note_parameters(self, func: Any, args: tuple[Any, ...], output: torch.Tensor) -> None:
        names = self.anatomy.names
        for given in args:
            for one in given if type(given) in (list, tuple) else [given]:
                if isinstance(one, nn.Parameter) and (name := names.get(id(one))):
                    if getattr(func, "__name__", "") not in ("__get__", "detach"):
                        self.found.used.add(name)
                    if one.dim() > 1:
                        self._layer = self.anatomy.parts[name].module
                        self._convolved, self._multiplied = func in _CONVOLUTIONS, False
                        self.found.in_float16 |= output.dtype is torch.float16
                        self.found.units += self._waiting
                        self._waiting = []

    def _curve(self, func: Any, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        if not output.requires_grad or output.dim() < 2 or not self._layer:
            return  # There is nothing before it to learn.
        place, innermost = self.tap.caller()
        whole = func in _SMOOTH or isinstance(innermost, _PLAIN)
        if place is None or (is_activation(innermost) and not whole):
            return  # It is a part of another curve, as tanh is of GELU.
        curve = _RECURRENT.get(func) or _CURVES[func].removesuffix("6")
        if func in _RECURRENT or is_activation(place.module):
            name = place.path or ROOT_NAME
            where = name, self._layer
        else:
            name = f"{place.path}.{_CURVES[func]}()".lstrip(".")
            where = self._layer, place.path or self._layer
        call = self._calls[name]
        self._calls[name] += 1
        values = output.detach().movedim(1 if self._convolved else -1, -1)
        if call >= _MOST_CALLS or values.shape[-1] < LEAST_UNITS:
            return
        name += f"#{call}" * bool(call)
        if func in _GATED and len(args) > 3:
            self._add_units("sigmoid", f"the gates of {name}", where, _gates(args))
        self._add_units(curve, name, where, values)

    def _add_units(self, curve: str, name: str, where: Any, values: torch.Tensor) -> None:
        inputs, shares = unit_shares(curve, values)
        curve = "relu" if curve in _SMOOTH.values() else curve
        self._waiting.append(Units(curve, name, where, inputs, self._meter.copy(shares)))  # type: ignore[arg-type]

    def _softmax(self, func: Any, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        """It is attention's if its input is a product of two activations."""
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        if args and self._multiplied and output.dim() > 2 and axis in (-1, output.dim() - 1):
            self._multiplied = False
            self._logits(args[0].detach()[0, ..., -_QUERIES:, :].float())

    def _fused(self, func: Any, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        given = dict(zip(("query", "key"), args, strict=False)) | kwargs
        query, key = given["query"].detach(), given["key"].detach()
        if query.dim() > 3:
            query, key = query[0], key[0]
        if kwargs.get("enable_gqa"):
            key = key[..., -_KEYS:, :].repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        self._product(query, key, kwargs.get("scale"))

    def _multi_head(self, func: Any, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        """What it calls is not heard, so the sampled queries and keys are projected again."""
        query, key, _, width, heads, joined, bias = args[:7]
        if kwargs.get("use_separate_proj_weight"):
            weights = kwargs["q_proj_weight"], kwargs["k_proj_weight"]
        else:
            weights = joined.detach()[: 2 * width].chunk(2)
        projected = []
        for at, (values, most) in enumerate(((query, _QUERIES), (key, _KEYS))):
            rows = values.detach()[-most:] if values.dim() == 2 else values.detach()[-most:, 0]
            rows = rows.float() @ weights[at].detach().float().T
            if bias is not None:
                rows += bias.detach()[at * width : (at + 1) * width]
            projected.append(rows.unflatten(1, (heads, -1)).transpose(0, 1))
        self._product(projected[0], projected[1], None)

    def _product(self, query: torch.Tensor, key: torch.Tensor, scale: float | None) -> None:
        query, key = query[..., -_QUERIES:, :].float(), key[..., -_KEYS:, :].float()
        self._logits(query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale))

    def _logits(self, logits: torch.Tensor) -> None:
        """Only differences matter to a softmax. A mask's values are left out of the mean."""
        logits = logits.reshape(-1, logits.shape[-1])[:_MOST_ROWS]
        top = logits.amax(1, keepdim=True)
        real = logits > _MASKED
        spreads = (top - logits).where(real, 0).sum(1) / real.sum(1).clamp(min=1)
        if place := self.tap.caller()[0]:
            where = place.path or self._layer or ROOT_NAME
            self.found.attention.append(Attention(where, self._meter.copy(spreads)))  # type: ignore[arg-type]


def _gates(args: Any) -> torch.Tensor:
    """Those of a recurrent layer as its input alone would set them, since they are out of sight."""
    weight = args[3] if isinstance(args[3], list | tuple) else args[2]  # A packed input has two.
    weight = weight if isinstance(weight, torch.Tensor) else weight[0]
    rows: torch.Tensor = args[0].detach().flatten(0, -2)
    rows = rows[:: math.ceil(len(rows) / _GATE_ROWS)]
    return (rows.float() @ weight.detach().float().T).sigmoid()


def unit_shares(curve: str, values: torch.Tensor) -> tuple[int, torch.Tensor]:
    """The `inputs` and `shares` of `Units`, which are along the last axis."""
    axes = list(range(values.dim() - 1))
    if curve == "relu":
        shares = values.amax(axes).ne(0)
    elif curve in _SMOOTH.values():  # It has stopped firing only far out on its tail.
        shares = (values.amax(axes) > 0) | (values.amin(axes) < -_FAINT)
    else:
        values = values.flatten(0, -2)
        values = values[:: math.ceil(len(values) / _MOST_ROWS)].float()
        shares = ((values if curve == "tanh" else 2 * values - 1).abs() > END).float().mean(0)
    return values.numel() // values.shape[-1], shares


_PROBES: dict[Any, Callable[..., None]] = {
    **dict.fromkeys([*_CURVES, *_RECURRENT], Probes._curve),
    **dict.fromkeys(_SOFTMAX, Probes._softmax),
    nn.functional.scaled_dot_product_attention: Probes._fused,
    nn.functional.multi_head_attention_forward: Probes._multi_head,
}
