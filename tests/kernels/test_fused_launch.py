"""Compiling the fused kernel and handing it to NVIDIA's driver, without a GPU."""

import ctypes

import pytest

from fastev.kernels import cuda_driver, triton_compiler, triton_layout
from fastev.kernels.triton_compiler import start_compiling

METADATA = {"num_warps": 8, "num_ctas": 1, "shared": 64, "global_scratch_size": 0}
POINTER = ".u64 .ptr .global .align 1"


@pytest.mark.sweep(1)
@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_without_a_gpu_or_a_c_compiler(capability, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    binaries = start_compiling(capability).result(wait=True)
    assert set(binaries) == set(triton_layout.SIGNATURES)
    assert all(binary.cubin.startswith(b"\x7fELF") for binary in binaries.values())
    [code] = (path.read_text() for path in tmp_path.rglob("count.ptx"))
    assert f"sm_{capability}" in code
    assert code.count(".shared .u32 counters") == 1  # A copy would be another set of counters.
    assert "ld.global.L1::evict_first.v4" in code or ".v4.b32" in code
    last = binaries["count"].parameters + binaries["count"].hidden_parameters - 1
    assert f"count_param_{last}" in code
    assert f"count_param_{last + 1}" not in code


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise ImportError('no libtriton')", "no libtriton"), ("import os; os._exit(9)", "status 9")],
)
def test_a_compiler_that_fails_or_crashes_says_how(fault, cause, tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=cause):
        start_compiling(90).result(wait=True)


def checked(types, **metadata):
    """As if Triton had compiled `zoom`, which has four parameters, with these."""
    parameters = ",\n".join(f"\t.param {kind} zoom_param_{i}" for i, kind in enumerate(types))
    ptx = f".visible .entry zoom(\n{parameters}\n)\n.reqntid 256\n{{}}"
    return triton_compiler.checked("zoom", b"", ptx, METADATA | metadata)


@pytest.mark.parametrize(
    ("types", "metadata", "cause"),
    [
        ([POINTER] * 3, {}, "3 parameters"),
        ([POINTER] * 7, {}, "7 parameters"),
        ([POINTER] * 4 + [".u32"], {}, "not 64 bits"),
        ([POINTER] * 4 + [".align 64 .b8"], {}, "not 64 bits"),
        ([POINTER] * 5, {"global_scratch_size": 128}, "scratch"),
        ([POINTER] * 6, {"profile_scratch_size": 8}, "scratch"),
        ([POINTER] * 4, {"num_warps": 12}, "threads"),
        ([POINTER] * 4, {"shared": 48 * 1024}, "shared memory"),
    ],
)
def test_a_triton_that_wants_another_launch_is_declined(types, metadata, cause):
    with pytest.raises(RuntimeError, match=cause):
        checked(types, **metadata)


@pytest.mark.parametrize("hidden", [0, 1, 2])
def test_the_driver_gets_a_value_for_each_parameter(hidden, monkeypatch):
    def call(name, *arguments):
        if name == "cuLaunchKernel":
            launches.append([ctypes.c_uint64.from_address(at).value for at in arguments[-2]])

    launches = []
    monkeypatch.setattr(cuda_driver, "_call", call)
    function = cuda_driver.Function(checked([POINTER, ".u64"] * 2 + [POINTER] * hidden))
    function.launch(1, 0, [1 << 40, 2, 3, 4])
    with pytest.raises(RuntimeError, match="takes 4 arguments, not 3"):
        function.launch(1, 0, [1, 2, 3])
    assert launches == [[1 << 40, 2, 3, 4] + [0] * hidden]
