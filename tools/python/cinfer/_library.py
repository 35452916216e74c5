"""cinfer.h through ctypes, which releases the GIL during each call of `api`."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from importlib import resources
from pathlib import Path
from typing import Any

MAX_RANK = 8
DTYPES = ("float32", "float16", "uint8", "int32", "int64", "bool")
FLOAT32, FLOAT16, OWN_DTYPE = 0, 1, 255
NCHW, NHWC = 0, 1
HOST, DEVICE = 0, 1
TASKS = (None, "classify", "detect", "segment", "image")
RGB, BGR, RGBA, BGRA, GRAY = range(5)
OVERFLOW = 7
BATCH, DEADLINE, DECODERS, FINDINGS_ONLY, JPEG_DECODER = 0, 1, 2, 5, 6
JPEG_DECODERS = ("auto", "cpu", "gpu")

Shape = c_int64 * MAX_RANK


class Error(RuntimeError):
    """A model, an input or a device failed. The message names the cause."""

    _status = 0  # the library's, if it comes from there


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int),
        ("layout", c_int),
        ("memory", c_int),
        ("rank", c_int),
        ("shape", Shape),
    )

    @classmethod
    def of(cls, data: int, shape: tuple[int, ...], dtype: int, layout: int = NCHW, memory: int = HOST) -> "Tensor":
        if len(shape) > MAX_RANK:
            raise Error(f"a tensor has {len(shape)} axes, but the limit is {MAX_RANK}")
        return cls(data, dtype, layout, memory, len(shape), Shape(*shape))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape[: self.rank])


class RawFrame(ctypes.Structure):
    _fields_ = (
        ("format", c_int),
        ("width", c_int),
        ("height", c_int),
        ("planes", c_void_p * 3),
        ("strides", c_size_t * 3),
        ("yuv", c_int),
        ("orientation", c_int),
        ("memory", c_int),
        ("stream", c_void_p),
    )


class RawMask(ctypes.Structure):
    _fields_ = (("width", c_int), ("height", c_int), ("run_count", c_int), ("runs", c_void_p))


class RawFinding(ctypes.Structure):
    _fields_ = (
        ("index", c_int),
        ("label", c_char_p),
        ("score", c_double),
        ("box", c_float * 4),
        ("pixels", c_int64),
        ("mask", ctypes.POINTER(RawMask)),
        ("xywhr", ctypes.POINTER(c_float)),
        ("keypoints", ctypes.POINTER(c_float)),
        ("keypoint_count", c_int),
    )


class RawAnswer(ctypes.Structure):
    _fields_ = (
        ("tag", c_size_t),
        ("status", c_int),
        ("error", c_char_p),
        ("fatal", c_int),
        ("results", c_void_p),
        ("row", c_int),
        ("row_count", c_int),
        ("image", c_void_p),
        ("input", c_void_p),
        ("decoded_on_gpu", c_int),
    )


_STATUS = object()
_P, _I, _S = c_void_p, c_int, c_char_p
# Each function's result, then its arguments. A status other than 0 raises Error.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "last_error": (_S,),
    "version": (_S,),
    "model_load": (_STATUS, _S, _P),
    "model_free": (None, _P),
    "model_input_count": (_I, _P),
    "model_input_name": (_S, _P, _I),
    "model_input_shape": (_I, _P, _I, _P),
    "model_input_dtype": (_I, _P, _I),
    "model_output_count": (_I, _P),
    "model_output_name": (_S, _P, _I),
    "model_task": (_I, _P, _I),
    "model_image_shape": (_STATUS, _P, _P, _P),
    "model_label_count": (_I, _P, _I),
    "model_label": (_S, _P, _I, _I),
    "model_metadata": (_S, _P),
    "options_create": (_STATUS, _P),
    "options_free": (None, _P),
    "options_set_device": (_STATUS, _P, _S),
    "options_set_precision": (_STATUS, _P, _S, _S),
    "options_set_backend": (_STATUS, _P, _S, _S),
    "options_set_tune": (_STATUS, _P, _I),
    "options_set_threads": (_STATUS, _P, _I),
    "options_add_output": (_STATUS, _P, _S),
    "net_create": (_STATUS, _P, _P, _P),
    "net_clone": (_STATUS, _P, _P),
    "net_free": (None, _P),
    "net_device": (_I, _P),
    "net_notice": (_S, _P),
    "net_describe": (_STATUS, _P, _P, _I, _P),
    "net_prepare": (_STATUS, _P, _P, _I, _P, _I),
    "net_profile": (_STATUS, _P, _P, _I, _P),
    "net_run": (_STATUS, _P, _P, _I, _P, _I),
    "net_run_async": (_STATUS, _P, _P, _I, _P, _I, _P),
    "net_predict": (_STATUS, _P, _P, _I, _P),
    "net_predict_tensors": (_STATUS, _P, _P, _I, _P),
    "image_load": (_STATUS, _S, _P),
    "image_decode": (_STATUS, _S, c_size_t, _P),
    "image_from_frame": (_STATUS, _P, _P),
    "image_format": (_S, _S, c_size_t),
    "image_measure": (_STATUS, _S, c_size_t, _P, _P),
    "image_free": (None, _P),
    "results_free": (None, _P),
    "results_own_output": (ctypes.POINTER(Tensor), _P, _I),
    "results_task": (_I, _P, _I),
    "results_find": (_STATUS, _P, _I, _I, _I, _P, _P),
    "results_picture": (_STATUS, _P, _I, _I, _P),
    "pipeline_create": (_STATUS, _P, _P),
    "pipeline_add_net": (_STATUS, _P, _P),
    "pipeline_set": (_STATUS, _P, _I, c_int64),
    "pipeline_free": (None, _P),
    "pipeline_submit_file": (_STATUS, _P, _S, _P),
    "pipeline_submit_bytes": (_STATUS, _P, _S, c_size_t, _P),
    "pipeline_submit_frame": (_STATUS, _P, _P, _P),
    "pipeline_wait_for_room": (_I, _P, _I),
    "pipeline_flush": (None, _P),
    "pipeline_close": (None, _P),
    "pipeline_take": (ctypes.POINTER(RawAnswer), _P, _I),
}


@functools.cache
def _offer_pips_libraries() -> None:
    """The first cuDNN that a process opens serves all of it, and PyTorch refuses one that is older than its own."""
    patterns = ("nvidia/*/lib/libcudnn.so.*", "nvidia/*/lib/libcublasLt.so.*", "nvidia/*/lib/libnvjpeg.so.*")
    found = [
        str(file.parent) for entry in sys.path for pattern in patterns for file in Path(entry).absolute().glob(pattern)
    ]
    if folders := dict.fromkeys(filter(None, [*os.environ.get("CINFER_VENDOR_PATH", "").split(":"), *found])):
        os.environ["CINFER_VENDOR_PATH"] = ":".join(folders)


@functools.cache
def _open(keeps_gil: bool) -> ctypes.CDLL:
    _offer_pips_libraries()
    path = os.environ.get("CINFER_LIBRARY") or str(resources.files("cinfer") / "libcinfer.so")
    try:
        return ctypes.PyDLL(path) if keeps_gil else ctypes.CDLL(path)
    except OSError as error:
        raise Error(f"can't load the cinfer library: {error}") from None


def _check(status: Any, *_: Any) -> Any:
    if status:
        error = Error(decode(api.last_error()))
        error._status = status
        raise error


class _Api:
    """`api.net_run` is `cinfer_net_run`. The library is opened on first use, so that importing needs none."""

    def __init__(self, keeps_gil: bool) -> None:
        self._keeps_gil = keeps_gil

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        result, *arguments = _FUNCTIONS[name]
        function = _open(self._keeps_gil)[f"cinfer_{name}"]
        function.argtypes = arguments
        if result is _STATUS:
            function.errcheck = _check
        else:
            function.restype = result
        setattr(self, name, function)
        return function


api = _Api(keeps_gil=False)
# For calls that take microseconds, far less than handing the GIL to another thread and back.
quick = _Api(keeps_gil=True)


class Handle:
    """Owns what `create(*arguments, &handle)` makes, and frees it with the last reference."""

    def __init__(self, create: Callable[..., Any], free: Callable[..., Any], *arguments: Any) -> None:
        self._as_parameter_, self._free = c_void_p(), free
        create(*arguments, ctypes.byref(self._as_parameter_))

    def __del__(self) -> None:
        self._free(self._as_parameter_)

    def disown(self) -> c_void_p:
        """Leaves this handle null."""
        pointer, self._as_parameter_ = self._as_parameter_, c_void_p()
        return pointer


def encode(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise Error(f"{text!r} holds a zero byte")
    return encoded


def decode(text: bytes) -> str:
    return text.decode(errors="replace")


def version() -> str:
    return decode(api.version())
