"""NumPy arrays and DLPack tensors, described for the C API without a copy."""

import ctypes
import sys
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from cinfer._library import DEVICE, DTYPES, FLOAT16, HOST, NCHW, NHWC, Error, Tensor

_DL_CUDA, _DL_CUDA_MANAGED = 2, 13
_DL_TYPES = ((2, 32), (2, 16), (1, 8), (0, 32), (0, 64), (6, 8))  # the code and bits of each of DTYPES
# A blocking run follows the work on this stream, and the producer makes it wait for the tensor.
_DEFAULT_STREAM = 1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_capsule_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    tensor: Tensor
    owner: Any  # keeps the memory alive


def gpu_of(value: Any) -> int | None:
    """The index of the GPU that holds the value, if one does."""
    if not hasattr(value, "__dlpack_device__"):
        return None
    kind, index = value.__dlpack_device__()
    return int(index) if kind in (_DL_CUDA, _DL_CUDA_MANAGED) else None


def _is_packed(shape: tuple[int, ...], strides: list[int], innermost_first: list[int]) -> bool:
    step = 1
    for axis in innermost_first:
        if shape[axis] > 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def _on_its_device(value: Any) -> AbstractContextManager[Any]:
    """PyTorch hands over only tensors of the current device, and CuPy orders only that device's stream."""
    if hasattr(value, "new_empty"):
        return sys.modules["torch"].cuda.device(value.device)
    device = getattr(value, "device", None)
    return device if isinstance(device, AbstractContextManager) else nullcontext()


def dlpack_of(value: Any) -> tuple[_DLTensor, Any]:
    """The tensor's description, and what keeps it alive. On a GPU, the default stream then follows its writing."""
    on_gpu = gpu_of(value) is not None
    with _on_its_device(value) if on_gpu else nullcontext():
        capsule = value.__dlpack__(stream=_DEFAULT_STREAM if on_gpu else None)
    return _capsule_contents(capsule, b"dltensor").contents, capsule


def view_in_place(value: Any) -> View | None:
    """None unless the elements are packed, row-major or channels-last."""
    on_gpu, (dl, capsule) = gpu_of(value) is not None, dlpack_of(value)
    if (dl.code, dl.bits) not in _DL_TYPES or dl.lanes != 1:
        raise Error(f"a tensor is {getattr(value, 'dtype', 'of another type')}, but must be one of {', '.join(DTYPES)}")
    shape = tuple(dl.shape[: dl.ndim])
    if not dl.strides or _is_packed(shape, dl.strides[: dl.ndim], list(reversed(range(dl.ndim)))):
        layout = NCHW
    elif dl.ndim == 4 and _is_packed(shape, dl.strides[:4], [1, 3, 2, 0]):
        layout = NHWC
    else:
        return None
    data = (dl.data or 0) + dl.byte_offset
    return View(
        Tensor.of(data, shape, _DL_TYPES.index((dl.code, dl.bits)), layout, DEVICE if on_gpu else HOST), capsule
    )


def view_input(value: Any, whole: bool = False) -> View:
    """`whole` says that the model takes integers or booleans here."""
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if gpu_of(value) is not None:
        view = view_in_place(value)
        if view is None:  # packed on the GPU, by its own library
            view = view_in_place(value.contiguous() if hasattr(value, "contiguous") else value.copy(order="C"))
        assert view is not None
        if whole and view.tensor.dtype <= FLOAT16:
            raise Error(f"a tensor is {DTYPES[view.tensor.dtype]}, but the model takes integers")
        return view
    array = np.asarray(value)
    if whole and (array.dtype.kind not in "biu" or (array.dtype == np.uint64 and (array >= 2**63).any())):
        raise Error(f"an array is {array.dtype}, but the model takes integers that fit in int64")
    if not whole and array.dtype.kind != "f":
        raise Error(f"an array is {array.dtype}, but must be floating point, or the uint8 pixels of one image")
    dtype = array.dtype.name if array.dtype.name in DTYPES else "int64" if whole else "float32"
    array = np.require(array, dtype, ["C", "ALIGNED"])
    return View(Tensor.of(array.ctypes.data, array.shape, DTYPES.index(dtype)), array)


def view_output(value: Any) -> View:
    view = view_in_place(value)
    if view is None:
        raise Error("a tensor in `out` must be contiguous")
    return view


def allocate_like(example: Any, tensor: Tensor) -> Any:
    """Such a tensor: from the example's own library and on its GPU, else from NumPy."""
    shape, dtype = tensor.sizes, DTYPES[tensor.dtype]
    if gpu_of(example) is None:
        return np.empty(shape, dtype)
    if hasattr(example, "new_empty"):
        return example.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
    if hasattr(example, "__array_function__"):  # NumPy hands this call to CuPy and its like
        with _on_its_device(example):
            return np.empty_like(example, dtype, order="C", shape=shape)
    raise Error(f"can't make a GPU tensor like {type(example).__name__}: pass one for each output in `out`")
