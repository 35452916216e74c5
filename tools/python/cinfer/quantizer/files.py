"""Safetensors files, with NumPy alone."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .grids import E4M3, Array, decoded

_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "I8": np.dtype("i1"),
    "F8_E4M3": E4M3,
    "U8": np.dtype("u1"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
    "BOOL": np.dtype("?"),
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def read_tensors(path: Path) -> dict[str, Array]:
    """Real numbers of every type become float32. The library must have accepted the file."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start], strict=False).items():
        kind = name != "__metadata__" and entry["dtype"]
        if kind in (*_TYPES, "BF16"):
            begin, end = entry["data_offsets"]
            values = np.frombuffer(memoryview(data)[start + begin : start + end], _TYPES.get(kind, "<u2"))
            values = (values.astype(np.uint32) << 16).view(np.float32) if kind == "BF16" else values
            tensors[name] = (values.astype(np.float32) if kind == "F16" else values).reshape(entry["shape"])
    for name, values in list(tensors.items()):
        if values.dtype in (np.int8, E4M3) and f"{name}_scale" in tensors:
            tensors[name] = decoded(values, tensors.pop(f"{name}_scale")).reshape(values.shape)
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, Array], mark: str) -> None:
    """The widest types come first, so that every tensor is aligned."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, object] = {"__metadata__": {"cinfer_export_id": mark}}
    end = 0
    for name, values in ordered:
        begin, end = end, end + values.nbytes
        header[name] = {"dtype": _NAMES[values.dtype], "shape": values.shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, values in ordered:
            file.write(values.tobytes())
