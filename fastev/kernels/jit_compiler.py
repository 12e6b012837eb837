"""Making the compiled kernel's machine code with llvmlite, in a process of its own.

The code is tried here first, so a system on which it is wrong or crashes loses only this process.
"""

from __future__ import annotations

import re

import numpy as np
from llvmlite import binding

from fastev.histogram.edges import DEFAULT
from fastev.inputs.arrays import host_values
from fastev.kernels import jit_source, numpy_kernel
from fastev.kernels.jit_kernel import JitKernel

_NEEDS_A_LINKER = re.compile(rb"rela?\.l?text|data|const|literal")


def compiled(processor: str) -> dict[str, bytes]:
    """Each function's instructions, which run at any address."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    # On Intel's cores, adding 1 to memory is one operation fewer than `inc`.
    features = "+slow-incdec" if processor.startswith("x86") else ""
    machine = target.create_target_machine(processor, features, opt=3, jit=True)
    code = {}
    for name, source in jit_source.functions().items():
        module = binding.parse_assembly(source)
        module.verify()
        file = binding.ObjectFileRef.from_data(machine.emit_object(module))
        for section in file.sections():
            if section.is_text():
                code[name] = section.data()
            elif section.size() and _NEEDS_A_LINKER.search(section.name()):
                raise RuntimeError(f"LLVM gave {name} a section {section.name().decode()}")
    _try(JitKernel(code))
    return code


def _try(kernel: JitKernel) -> None:
    edges = DEFAULT.values[1:-1]
    for data in (np.append(edges, np.nan), edges.astype(np.float32), np.arange(5000).astype("u1")):
        got, wanted = (one.count(host_values(data), DEFAULT) for one in (kernel, numpy_kernel))
        if not np.array_equal(got.counts, wanted.counts) or got.max != wanted.max:
            raise RuntimeError(f"its histogram of {data.dtype} differs from numpy's")
