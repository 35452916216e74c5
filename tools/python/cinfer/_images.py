"""Images for the C API, from paths, encoded bytes, 8-bit arrays and Pillow."""

import os
from typing import Any

import numpy as np

from cinfer._library import GRAY, RGB, RGBA, Error, Handle, api, encode

_FORMATS = {(): GRAY, (1,): GRAY, (3,): RGB, (4,): RGBA}


def is_file(value: Any) -> bool:
    """Is it an image file, by name or by content?"""
    return isinstance(value, str | os.PathLike | bytes | bytearray)


def open_image(source: Any) -> Handle:
    if isinstance(source, Handle):
        return source
    if isinstance(source, bytes | bytearray):
        return Handle(api.image_decode, api.image_free, bytes(source), len(source))
    if is_file(source):
        return Handle(api.image_load, api.image_free, encode(source))
    pixels = np.ascontiguousarray(source.convert("RGB") if hasattr(source, "getpalette") else source)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in _FORMATS:
        raise Error(f"pixels are {pixels.dtype} {list(pixels.shape)}, but must be uint8 [height, width, 1, 3 or 4]")
    height, width = pixels.shape[:2]
    kind = _FORMATS[pixels.shape[2:]]
    return Handle(api.image_from_pixels, api.image_free, pixels.ctypes.data, kind, width, height, 0)
