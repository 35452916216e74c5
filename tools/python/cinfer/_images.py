"""Images for the C API, from paths, encoded bytes, 8-bit arrays, CUDA tensors and Pillow."""

import ctypes
import os
from typing import Any

import numpy as np

from cinfer._library import BGR, BGRA, DEVICE, GRAY, RGB, RGBA, Error, Handle, RawFrame, api, encode
from cinfer._tensors import dlpack_of, gpu_of

_FORMATS = {(): GRAY, (1,): GRAY, (3,): RGB, (4,): RGBA}
_BGR_FORMATS = _FORMATS | {(3,): BGR, (4,): BGRA}


def is_file(value: Any) -> bool:
    """Is it an image file, by name or by content?"""
    return isinstance(value, str | os.PathLike | bytes | bytearray)


def is_image(value: Any) -> bool:
    """Is it one image, rather than a tensor or a batch?"""
    is_pixels = (isinstance(value, np.ndarray) or gpu_of(value) is not None) and _has_bytes(value) and value.ndim < 4
    return is_pixels or is_file(value) or _is_pillow(value)


def _has_bytes(array: Any) -> bool:
    return str(getattr(array, "dtype", "")).endswith("uint8")


def _is_pillow(value: Any) -> bool:
    return hasattr(value, "getpalette")


def _copy_of(array: Any) -> Any:
    try:
        return np.asarray(array).copy(order="C")
    except (RuntimeError, TypeError, ValueError) as error:
        raise Error(f"pixels must be an array or a CUDA tensor: {error}") from error


def _from_pillow(image: Any) -> tuple[Any, int]:
    """The pixels and the EXIF orientation that the file itself would give."""
    try:
        pixels = np.asarray(image if image.mode[0] in "IF" else image.convert("RGB"))
        orientation = image.getexif().get(0x112)
    except (OSError, SyntaxError, ValueError) as error:
        raise Error(f"Pillow can't read the image: {error}") from error
    if image.mode.startswith("I;16"):
        pixels = pixels >> 8
    if pixels.dtype != np.uint8 and not (pixels.min(initial=0) >= 0 and pixels.max(initial=0) <= 255):
        raise Error(f"a Pillow image of mode {image.mode} has values outside 0 to 255: convert it to 8 bits")
    return pixels.astype(np.uint8, copy=False), int(orientation) if orientation in range(9) else 0


def _format_of(pixels: Any, bgr: bool) -> int:
    if not _has_bytes(pixels) or pixels.ndim < 2 or tuple(pixels.shape[2:]) not in _FORMATS:
        raise Error(f"pixels are {pixels.dtype} {list(pixels.shape)}, but must be uint8 [height, width, 1, 3 or 4]")
    return (_BGR_FORMATS if bgr else _FORMATS)[tuple(pixels.shape[2:])]


def _frame_on_gpu(pixels: Any, bgr: bool, copy: bool) -> tuple[RawFrame, Any]:
    kind, (height, width, channels) = _format_of(pixels, bgr), (*pixels.shape, 1)[:3]
    if copy:
        pixels = pixels.contiguous().clone() if hasattr(pixels, "clone") else pixels.copy(order="C")
    dl, capsule = dlpack_of(pixels)
    row, step, sample = (*dl.strides[: dl.ndim], 1)[:3] if dl.strides else (width * channels, channels, 1)
    if not copy and (row < width * channels or (step, sample) != (channels, 1)):
        return _frame_on_gpu(pixels, bgr, True)
    return RawFrame(
        kind, width, height, ((dl.data or 0) + dl.byte_offset,), (0 if copy else row,), memory=DEVICE
    ), capsule


def frame_of(source: Any, bgr: bool, copy: bool = True) -> tuple[RawFrame, Any]:
    """A frame, and the pixels that it points into. Without `copy`, a camera must not yet write over the source."""
    if gpu_of(source) is not None:
        return _frame_on_gpu(source, bgr, copy)
    pixels, orientation = _from_pillow(source) if _is_pillow(source) else (_copy_of(source), 0)
    kind = _format_of(pixels, bgr and not _is_pillow(source))
    return RawFrame(kind, pixels.shape[1], pixels.shape[0], (pixels.ctypes.data,), orientation=orientation), pixels


def open_image(source: Any, bgr: bool = False) -> tuple[Handle, Any]:
    """An image for one call, and what must live as long."""
    if isinstance(source, bytes | bytearray):
        return Handle(api.image_decode, api.image_free, bytes(source), len(source)), None
    if is_file(source):
        return Handle(api.image_load, api.image_free, encode(source)), None
    frame, pixels = frame_of(source, bgr, copy=False)
    return Handle(api.image_from_frame, api.image_free, ctypes.byref(frame)), pixels if frame.memory else None
