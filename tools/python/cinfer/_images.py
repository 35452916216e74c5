"""Images for the C API, from paths, encoded bytes, 8-bit arrays and Pillow."""

import ctypes
import os
from typing import Any

import numpy as np

from cinfer._library import GRAY, RGB, RGBA, Error, Handle, RawFrame, api, encode

_FORMATS = {(): GRAY, (1,): GRAY, (3,): RGB, (4,): RGBA}


def is_file(value: Any) -> bool:
    """Is it an image file, by name or by content?"""
    return isinstance(value, str | os.PathLike | bytes | bytearray)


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


def open_image(source: Any) -> Handle:
    if isinstance(source, Handle):
        return source
    if isinstance(source, bytes | bytearray):
        return Handle(api.image_decode, api.image_free, bytes(source), len(source))
    if is_file(source):
        return Handle(api.image_load, api.image_free, encode(source))
    pixels, orientation = _from_pillow(source) if hasattr(source, "getpalette") else (source, 0)
    pixels = np.ascontiguousarray(pixels)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in _FORMATS:
        raise Error(f"pixels are {pixels.dtype} {list(pixels.shape)}, but must be uint8 [height, width, 1, 3 or 4]")
    height, width = pixels.shape[:2]
    frame = RawFrame(_FORMATS[pixels.shape[2:]], width, height, (pixels.ctypes.data,), orientation=orientation)
    return Handle(api.image_from_frame, api.image_free, ctypes.byref(frame))
