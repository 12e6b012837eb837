"""Any array-like as a host array or a device tensor. Knows dtypes and layouts.

torch is recognised only if the user has imported it.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

_NUMBERS = frozenset([int, np.float32, np.float64])


class HostValues(NamedTuple):
    """Real numbers in host memory, in no particular order.

    With a `table`, `data` holds 8- or 16-bit patterns and `table[pattern]` is the value, as a
    float32. That is how bfloat16 and float8, which numpy lacks, are read without a conversion.
    """

    data: Array
    table: Array | None = None
    implicit_zeros: int = 0


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(value, tensor_type)


def is_dtensor(value: object) -> bool:
    """By its interface, since the class has moved between versions of torch."""
    return hasattr(value, "placements") and hasattr(value, "device_mesh") and is_tensor(value)


def describe(value: object) -> str:
    """What arrived, for an error message."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{type(value).__name__} of {value.dtype} with shape {tuple(value.shape)}"
    text = repr(value)
    return f"{type(value).__name__} {text if len(text) <= 60 else text[:57] + '...'}"


def is_partial(value: Any) -> bool:
    """Whether this is a DTensor of which this rank has only a part."""
    return is_dtensor(value) and not all(place.is_replicate() for place in value.placements)


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass, whose memory may hold something other than its values."""
    torch = sys.modules["torch"]
    return type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter


def has_memory(tensor: torch.Tensor) -> bool:
    """The wrappers of `torch.func`, and tensors whose storage is freed, have no true address."""
    try:
        return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize or not tensor.numel()
    except RuntimeError:
        return False


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory under a storage of its own, to be read before the owner runs again.

    `Tensor.numpy` keeps a storage from ever being resized, as FSDP and torch's observers must.
    """
    from torch.utils import dlpack

    local = tensor.to_local() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
    if not (local.is_cpu and is_plain(local) and local.itemsize > 1 and local.numel()):
        return tensor
    return dlpack.from_dlpack(dlpack.to_dlpack(local.detach()))  # type: ignore[attr-defined]


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The values that a tensor stands for, without autograd, quantisation or any wrapper."""
    if tensor.is_meta:
        raise ValueError("a meta tensor has no values; move the model to a real device first")
    if _holds_codes(tensor):
        raise TypeError(_unreadable(tensor))
    tensor = tensor.detach()
    if is_dtensor(tensor):
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.is_nested or "strided" not in str(tensor.layout):
        return tensor
    if _intercepts(tensor):
        return _unpacked(tensor)
    if (tensor.is_cpu or tensor.is_cuda) and not has_memory(tensor):
        raise ValueError(
            "its values are out of reach, as they are inside a transform of torch.func and once "
            "its storage has been freed"
        )
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _holds_codes(tensor: torch.Tensor) -> bool:
    """As a parameter of bitsandbytes does, whose scales only its layer applies."""
    if not (is_packed(tensor) and isinstance(tensor, sys.modules["torch"].nn.Parameter)):
        return False
    whole = not (tensor.dtype.is_floating_point or tensor.dtype.is_complex or _intercepts(tensor))
    return whole or getattr(tensor, "quant_state", None) is not None


def _intercepts(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _unpacked(tensor: torch.Tensor) -> torch.Tensor:
    """Libraries differ in which operation gives an ordinary tensor."""
    import torch

    if hasattr(tensor, "fake_mode"):
        return tensor
    ways: list[Callable[[], torch.Tensor]] = [
        tensor.to_dense,
        lambda: tensor.to(torch.promote_types(tensor.dtype, torch.float32)),
        lambda: torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor),
    ]
    if type(tensor).dequantize is not torch.Tensor.dequantize:
        ways.insert(0, tensor.dequantize)
    for way in ways:
        with contextlib.suppress(Exception):
            if not _intercepts(found := way()):
                return found
    raise TypeError(_unreadable(tensor))


def _unreadable(tensor: torch.Tensor) -> str:
    return f"a {type(tensor).__name__} does not give the values that it stands for; unpack it first"


def stored_values(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """A strided tensor of the real values that `tensor` stores, and how many zeros it implies."""
    import torch

    tensor = plain_tensor(tensor)
    if tensor.is_complex():
        raise TypeError(f"expected real numbers, got {describe(tensor)}; try .abs() or .real")
    if not _is_one_number(tensor.dtype):
        raise TypeError(f"torch cannot convert {tensor.dtype} to numbers; unpack it first")
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()]), 0
    if tensor.layout is torch.strided:
        return tensor, 0
    stored = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return stored, tensor.numel() - stored.numel()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether these are ordinary floats, for which `stored_values` has nothing to do."""
    torch = sys.modules["torch"]
    return (
        not is_packed(tensor)
        and tensor.dtype.is_floating_point
        and _is_one_number(tensor.dtype)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_neg())
        and has_memory(tensor)
    )


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view with its axes sorted by stride. It is contiguous if the memory has no gaps."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def plain_floats(values: object) -> Array | None:
    """`values` as an array, if they are dense, on the host, and float32 or wider."""
    if is_tensor(values):
        torch = sys.modules["torch"]
        own = type(values) is torch.Tensor or type(values) is torch.nn.Parameter
        if not (own and values.is_cpu and values.itemsize > 2):
            return None
        try:
            if values.data_ptr() <= values.storage_offset() * 8:  # As in `has_memory`.
                return None
            values = values.numpy(force=True)
        except (TypeError, RuntimeError):  # It is sparse, nested or the like.
            return None
    if type(values) is np.ndarray and values.itemsize > 2 and values.dtype.kind == "f":
        return values
    return None


def host_values(values: object) -> HostValues:
    """`values` as a bag of real numbers, sharing its memory wherever that is on the host."""
    if (data := plain_floats(values)) is not None:
        return HostValues(data)
    if is_tensor(values):
        tensor, zeros = stored_values(values)
        return _tensor_values(tensor.cpu(), zeros)
    if type(values) is not np.ndarray:
        if hasattr(values, "tocoo"):  # scipy.sparse
            matrix = values.tocoo(copy=True)
            matrix.sum_duplicates()
            zeros = int(np.prod(matrix.shape, dtype=object)) - matrix.data.size
            return host_values(matrix.data)._replace(implicit_zeros=zeros)
        if isinstance(values, np.ndarray) and hasattr(values, "compressed"):  # numpy.ma
            values = values.compressed()
    data = _real(_as_array(values), values)
    if data.itemsize > 2:
        return HostValues(data)
    return HostValues(data.view(f"u{data.itemsize}"), _numpy_table(data.dtype))


def to_numpy(values: object) -> Array:
    """`values` as a dense array of one of numpy's own dtypes, which may share its memory.

    Floats that numpy lacks become float32, which holds them exactly.
    """
    data = _as_array(values)
    return data.astype(np.float32) if _is_extension(data.dtype) else data


def to_reals(values: object) -> Array:
    """As `to_numpy`, for what must be real numbers."""
    return _real(to_numpy(values), values)


def plain_number(value: Any) -> float | None:
    """As `to_float`, if this is a number or a tensor on the CPU that holds one. It never raises."""
    kind = type(value)
    try:
        if kind is getattr(sys.modules.get("torch"), "Tensor", None):
            return float(value.item()) if value.is_cpu else None
        return float(value) if kind in _NUMBERS else None
    except Exception:
        return None


def to_float(value: Any) -> float:
    """The one real number in `value`."""
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):  # torch's writer takes f"{loss:.4f}".
        try:
            return float(value)
        except ValueError:
            raise ValueError(f"expected a number, got {describe(value)}; try add_text") from None
    if is_tensor(value) and value.numel() == 1 and not (value.is_meta or value.is_complex()):
        return float((plain_tensor(value) if is_packed(value) else value).item())
    data = to_reals(value)
    if data.size != 1:
        raise ValueError(f"expected one number, got {describe(value)}; try its mean")
    return float(data.item())


def _as_array(values: object) -> Array:
    if is_tensor(values):
        import torch

        tensor = plain_tensor(values).cpu().to_dense().resolve_conj()
        if _needs_table(tensor.dtype) and tensor.dtype is not torch.float16:
            tensor = tensor.float()
        return tensor.numpy()
    if isinstance(values, list | tuple) and not set(map(type, values)) <= {float, int}:
        values = [v if isinstance(v, float | int | str) else to_numpy(v) for v in values]
    return np.asarray(values)


def _real(data: Array, given: object) -> Array:
    if data.dtype.kind in "fiub" or _is_extension(data.dtype):
        return data
    if data.dtype.kind == "O" and all(map(_is_real_number, data.flat)):
        return np.array([_saturating_float(v) for v in data.flat]).reshape(data.shape)
    raise TypeError(f"expected real numbers in an array, tensor or list, got {describe(given)}")


def _is_real_number(value: object) -> bool:
    if isinstance(value, numbers.Complex):
        return isinstance(value, numbers.Real)
    return isinstance(value, numbers.Number)  # Decimal is neither Complex nor Real.


def _saturating_float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return np.inf if value > 0 else -np.inf


def _is_extension(dtype: np.dtype[Any]) -> bool:
    """Whether this is one of the narrow real types that JAX and Keras add to numpy."""
    return dtype.type.__module__ == "ml_dtypes" and "complex" not in dtype.name


@functools.cache
def _is_one_number(dtype: torch.dtype) -> bool:
    """Unlike raw bits, and types of which several values share a byte."""
    return bool(re.fullmatch(r"torch\.(bool|(u?int|b?float)(8|16|32|64)(_.*)?)", str(dtype)))


def _needs_table(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize <= 2


def _tensor_values(tensor: torch.Tensor, zeros: int) -> HostValues:
    import torch

    if not _needs_table(tensor.dtype):
        return host_values(tensor.numpy())._replace(implicit_zeros=zeros)
    size = tensor.dtype.itemsize
    patterns = tensor.view(torch.int16 if size == 2 else torch.uint8).numpy().view(f"u{size}")
    return HostValues(patterns, _torch_table(tensor.dtype), zeros)


def _patterns(itemsize: int) -> Array:
    return np.arange(256**itemsize).astype(f"u{itemsize}")


@functools.cache
def _numpy_table(dtype: np.dtype[Any]) -> Array:
    with np.errstate(invalid="ignore"):
        return _patterns(dtype.itemsize).view(dtype).astype(np.float32)


@functools.cache
def _torch_table(dtype: torch.dtype) -> Array:
    import torch

    return torch.from_numpy(_patterns(dtype.itemsize)).view(dtype).float().numpy()
