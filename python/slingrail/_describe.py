"""Finds out where a tensor's elements are, whichever library made it."""

import array
import ctypes
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_ssize_t, c_uint8, c_void_p, py_object
from typing import Any, NamedTuple

from ._errors import ArgumentError


class Description(NamedTuple):
    address: int
    dtype: str
    item_bytes: int
    shape: Sequence[int]
    # In bytes.
    strides: Sequence[int]
    # Keeps the memory.
    owner: object
    is_writable: bool = True


def flatten(tensors: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Names what dicts, lists and tuples hold, with dots between the levels."""
    if isinstance(tensors, Mapping | list | tuple):
        for key, value in tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors):
            yield from flatten(value, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, tensors


def describe(name: str, tensor: Any) -> Description:
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(tensor, torch.Tensor):
            return _of_torch(tensor)
        try:
            view = memoryview(tensor)
        except (TypeError, BufferError):
            if not hasattr(tensor, "__dlpack__"):
                raise
            return _of_dlpack(tensor)
        return _of_buffer(view)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        kind = type(tensor).__name__
        raise ArgumentError(
            f"{name!r}, a {kind}, cannot be registered: {error}; "
            "pass a dense tensor that has DLPack or the buffer protocol"
        ) from error


def _of_torch(tensor: Any) -> Description:
    """DLPack would refuse parameters, and tensors on another GPU than the current one."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"it is on the device {tensor.device}")
    if tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        raise ValueError("its memory alone does not hold its values")
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("it has no memory of its own")
    dtype, size = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    # The storage stays even if the tensor is given other data.
    return Description(
        tensor.data_ptr(), dtype, size, tensor.shape, strides, tensor.untyped_storage()
    )


def _python_call(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_get_buffer = _python_call("PyObject_GetBuffer", ctypes.c_int, py_object, c_void_p, ctypes.c_int)
_release_buffer = _python_call("PyBuffer_Release", None, c_void_p)
_capsule_pointer = _python_call("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)

_FULL_READ_ONLY = 0x11C
_KINDS = (
    dict.fromkeys("bhilqn", "int")
    | dict.fromkeys("BHILQNc", "uint")
    | dict.fromkeys("efd", "float")
)
_KINDS |= {"Zf": "complex", "Zd": "complex"}


def _of_buffer(view: memoryview) -> Description:
    code = view.format.lstrip("@=<" if sys.byteorder == "little" else "@=>!")
    if code == "O" or "O:" in code or view.suboffsets:
        raise ValueError("it holds pointers")
    dtype = (
        f"{_KINDS[code]}{8 * view.itemsize}" if code in _KINDS else {"?": "bool"}.get(code, code)
    )
    # A Py_buffer, which begins with the address.
    record = (c_ssize_t * 16)()
    _get_buffer(view, record, _FULL_READ_ONLY)
    address = record[0]
    _release_buffer(record)
    return Description(
        address, dtype, view.itemsize, view.shape or (), view.strides or (), view, not view.readonly
    )


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


# DLPack's codes for CUDA and ROCm, and for host memory, plain and pinned.
_GPUS, _HOST = (2, 10), (1, 3, 11)
_SIZED_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_CODES = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2"}
_NAMED_CODES |= {13: "float8_e5m2fnuz", 14: "float8_e8m0fnu"}


def _of_dlpack(tensor: Any) -> Description:
    device = tensor.__dlpack_device__()[0]
    if device not in _GPUS + _HOST:
        raise ValueError(f"it is on DLPack's device type {int(device)}")
    # The capsule stays unconsumed, so that dropping it gives the memory back.
    capsule = tensor.__dlpack__(**({"stream": -1} if device in _GPUS else {}))
    found = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    size, spare_bits = divmod(found.bits * found.lanes, 8)
    if spare_bits:
        raise ValueError("its elements are not whole bytes")
    dtype = (
        _NAMED_CODES.get(found.code) or f"{_SIZED_CODES.get(found.code, found.code)}{found.bits}"
    )
    shape = [found.shape[axis] for axis in range(found.ndim)]
    strides = (
        [found.strides[axis] * size for axis in range(found.ndim)]
        if found.strides
        else dense_strides(shape, size)
    )
    address = (found.data or 0) + found.byte_offset
    return Description(
        address,
        dtype + f"x{found.lanes}" * (found.lanes > 1),
        size,
        shape,
        strides,
        (capsule, tensor),
    )


def dense_strides(shape: Sequence[int], item_bytes: int) -> list[int]:
    strides = [item_bytes] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def page_numbers(pages: Any) -> bytes:
    """As 64-bit integers. An array of those takes no Python object for each."""
    try:
        if hasattr(pages, "cpu"):
            pages = pages.cpu().numpy()
        if not hasattr(pages, "astype"):
            return array.array("q", iter(pages)).tobytes()
        if pages.ndim != 1 or (pages.size and pages.dtype.kind not in "iu"):
            raise TypeError(f"these have the shape {pages.shape} and the type {pages.dtype}")
        return bytes(pages.astype("=i8", copy=False).tobytes())
    except (TypeError, OverflowError) as error:
        raise ArgumentError(f"pages are one list or array of integers: {error}") from error
