"""The fused kernel's host side: any number of tensors in one pass, by a handful of operations.

    upload the table, clear the rows, `count`, `finish`, and for a zoom `zoom`

It covers float32, bfloat16 and float16 in memory without gaps, on the default edges. The device
code is in `triton_source`. It runs on NVIDIA's GPUs or, for CPU tensors, in Triton's interpreter.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from fastev.histogram.edges import DEFAULT
from fastev.inputs.arrays import has_memory, in_memory_order, is_packed
from fastev.kernels import cuda, rows, triton_layout
from fastev.kernels.cuda_driver import Function
from fastev.kernels.protocol import DeviceValues, Plan
from fastev.kernels.triton_compiler import start_compiling

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

_Launch: TypeAlias = Callable[[str, int, Sequence[torch.Tensor | int]], None]


class _Loaded(NamedTuple):
    launch: _Launch
    constants: list[torch.Tensor]


def takes(values: DeviceValues, plan: Plan) -> bool:
    data, implicit_zeros = values
    return (
        plan.bins is DEFAULT
        and data.dtype in _TYPES
        and not implicit_zeros
        and in_memory_order(data).is_contiguous()
        and _has_memory(data)
    )


def count(values: Sequence[DeviceValues], plan: Plan) -> tuple[torch.Tensor, list[int]]:
    device, tensors, width = values[0].data.device, len(values), rows.width(plan)
    entries = [x for data, _ in values for x in (data.data_ptr(), data.numel(), _TYPES[data.dtype])]
    host_table = triton_layout.table_of(entries)
    programs = int(host_table[-1, 0])
    table = cuda.upload(host_table, device)
    size = tensors * width
    scratch = torch.zeros(size + programs * triton_layout.PART, dtype=torch.float64, device=device)
    results, parts = scratch[:size].view(tensors, width), scratch[size:]
    if not (_has_memory(table) and _has_memory(scratch)):
        raise RuntimeError("new tensors have no memory here, as inside a transform of torch.func")
    with cuda.current(device):
        launch, constants = _loaded(device)
        launch("count", programs, (table, tensors, *constants, parts, results, width))
        launch("finish", tensors, (table, parts, results, width))
        if plan.zoom:
            launch("zoom", programs, (table, tensors, results, width))
    return results, list(range(tensors))


def _has_memory(tensor: torch.Tensor) -> bool:
    return not is_packed(tensor) and has_memory(tensor)


@functools.cache
def _capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


_compilation = functools.cache(start_compiling)


@functools.cache
def _loaded(device: torch.device) -> _Loaded:
    """The constants are copied with a wait, so that every stream may read them."""
    constants = [torch.tensor(array, device=device) for array in triton_layout.constants()]
    if device.type == "cpu":
        return _Loaded(_interpret, constants)
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError("it is for NVIDIA's GPUs")
    binaries = _compilation(_capability(device)).result(wait=True)
    assert binaries is not None
    functions = {name: Function(binary) for name, binary in binaries.items()}

    def launch(name: str, programs: int, arguments: Sequence[torch.Tensor | int]) -> None:
        numbers = [x if isinstance(x, int) else x.data_ptr() for x in arguments]
        functions[name].launch(programs, torch.cuda.current_stream(device).cuda_stream, numbers)

    return _Loaded(launch, constants)


def _interpret(name: str, programs: int, arguments: Sequence[torch.Tensor | int]) -> None:
    from fastev.kernels import triton_source

    with np.errstate(all="ignore"):
        getattr(triton_source, name)[programs,](*arguments)
