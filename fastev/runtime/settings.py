"""The environment variables that fastev reads. They are read at each use."""

import os

_KERNELS = ("numpy", "jit", "torch", "triton")
_DEFAULT_THREADS = 4


def forced_kernel() -> str | None:
    """The kernel that `FASTEV_KERNEL` names, if any."""
    name = _kernel_name()
    if name and name not in _KERNELS:
        raise ValueError(f"FASTEV_KERNEL must be one of {', '.join(_KERNELS)}, got {name!r}")
    return name or None


def forces_device_kernel() -> bool:
    """Whether `FASTEV_KERNEL` sends even CPU tensors to a device's kernel, as tests do."""
    return _kernel_name() in ("torch", "triton")


def _kernel_name() -> str:
    name = os.environ.get("FASTEV_KERNEL", "").strip().lower()
    return "jit" if name == "numba" else name  # Its name in earlier releases.


def triton_interprets() -> bool:
    """Whether Triton has been told to run kernels on the CPU, in Python."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def thread_limit() -> int:
    """How many threads may count at once: `FASTEV_THREADS`, within the CPU affinity."""
    setting = os.environ.get("FASTEV_THREADS", "").strip() or str(_DEFAULT_THREADS)
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"FASTEV_THREADS must be a positive integer, got {setting!r}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(int(setting), cores or 1)
