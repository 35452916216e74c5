"""Images for the C API, from paths, encoded bytes, 8-bit arrays and Pillow."""

import ctypes
import os
from typing import Any

import numpy as np

from cinfer._library import BGR, BGRA, GRAY, RGB, RGBA, Error, Handle, RawFrame, api, encode

_FORMATS = {(): GRAY, (1,): GRAY, (3,): RGB, (4,): RGBA}
_BGR_FORMATS = _FORMATS | {(3,): BGR, (4,): BGRA}


def is_file(value: Any) -> bool:
    """Is it an image file, by name or by content?"""
    return isinstance(value, str | os.PathLike | bytes | bytearray)


def is_image(value: Any) -> bool:
    """Is it one image, rather than a tensor or a batch?"""
    is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim < 4
    return is_pixels or is_file(value) or _is_pillow(value)


def _is_pillow(value: Any) -> bool:
    return hasattr(value, "getpalette")


def _copy_of(array: Any) -> Any:
    try:
        return np.asarray(array).copy(order="C")
    except (RuntimeError, TypeError, ValueError) as error:
        raise Error(f"pixels must be an array on the host: {error}") from error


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


def frame_of(source: Any, bgr: bool) -> tuple[RawFrame, Any]:
    """A frame, and the copy of the pixels that it points into: a camera may write its next picture over the source."""
    pixels, orientation = _from_pillow(source) if _is_pillow(source) else (_copy_of(source), 0)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in _FORMATS:
        raise Error(f"pixels are {pixels.dtype} {list(pixels.shape)}, but must be uint8 [height, width, 1, 3 or 4]")
    height, width = pixels.shape[:2]
    kind = (_BGR_FORMATS if bgr and not _is_pillow(source) else _FORMATS)[pixels.shape[2:]]
    return RawFrame(kind, width, height, (pixels.ctypes.data,), orientation=orientation), pixels


def open_image(source: Any, bgr: bool = False) -> Handle:
    if isinstance(source, bytes | bytearray):
        return Handle(api.image_decode, api.image_free, bytes(source), len(source))
    if is_file(source):
        return Handle(api.image_load, api.image_free, encode(source))
    frame, _pixels = frame_of(source, bgr)
    return Handle(api.image_from_frame, api.image_free, ctypes.byref(frame))
