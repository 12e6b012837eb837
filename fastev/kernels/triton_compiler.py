"""Compiling the fused kernel, and making sure that `cuda_driver` can launch what Triton made.

It runs in a process of its own, which needs neither torch, a GPU nor a C compiler. Triton's own
cache makes all but the first one short.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from fastev.kernels.cuda_driver import Binary
from fastev.kernels.processes import Call
from fastev.kernels.triton_layout import SIGNATURES, SLOTS, WARPS

_MOST_HIDDEN_PARAMETERS = 2
"""Triton 3.0 to 3.7 append up to two pointers to scratch memory, which our kernels do not use."""

_MOST_SHARED_BYTES = 48 * 1024 - 4 * SLOTS  # What a launch may ask for, beside the counters.


def start_compiling(capability: int) -> Call[dict[str, Binary]]:
    """Each function's code, for a compute capability such as 90."""
    return Call(_compile, capability, TRITON_INTERPRET="0")


def checked(name: str, cubin: bytes, ptx: str, metadata: Mapping[str, Any]) -> Binary:
    """Raise unless the function asks of its launch only what ours gives. A bad one could fault."""
    entry = re.search(rf"\.entry\s+{name}\s*\(([^)]*)\)", ptx)
    parameters = entry[1].split(",") if entry else []
    own = len(SIGNATURES[name])
    if not own <= len(parameters) <= own + _MOST_HIDDEN_PARAMETERS:
        raise RuntimeError(f"Triton gave {name} {len(parameters)} parameters for our {own}")
    if not all(re.fullmatch(r"\s*\.param\s+\.[bus]64\s[^[]*", one) for one in parameters):
        raise RuntimeError(f"Triton gave {name} a parameter that is not 64 bits wide")
    for key, size in metadata.items():
        if key.endswith("scratch_size") and size:
            raise RuntimeError(f"Triton wants scratch memory for {name}: {key} is {size}")
    shape = metadata["num_warps"], metadata["num_ctas"]
    if shape != (WARPS, 1) or metadata["shared"] > _MOST_SHARED_BYTES:
        raise RuntimeError(f"Triton wants other threads or more shared memory for {name}")
    return Binary(cubin, name, 32 * WARPS, metadata["shared"], own, len(parameters) - own)


def _compile(capability: int) -> dict[str, Binary]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from fastev.kernels import triton_source

    binaries = {}
    for name, types in SIGNATURES.items():
        function = getattr(triton_source, name)
        source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)))
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": WARPS})
        code, metadata = kernel.asm, kernel.metadata._asdict()
        binaries[name] = checked(name, code["cubin"], code["ptx"], metadata)
    return binaries
