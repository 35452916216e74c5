"""ONNX's QuantizeLinear and DequantizeLinear.

A pair of them becomes one quantize layer. Weights go through the other operators as real numbers, and get their 8 bits
back at the end.
"""

import hashlib
import re
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from . import ops
from .errors import Unsupported
from .graph import VIEW_TYPES, Array, Graph, Layer
from .views import Value, View

_FP8, _FP8_MAX = "float8_e4m3fn", 448


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.name == _FP8:
        return -_FP8_MAX, _FP8_MAX
    if not (integer := re.fullmatch(r"(u?)int(\d+)", dtype.name)):
        raise Unsupported(f"to {dtype.name}")
    count = 2 ** int(integer[2])
    return (0, count - 1) if integer[1] else (-count // 2, count // 2 - 1)


def _spread(parameter: Any, x: Value, axis: int, block_size: int) -> Array:
    """A scale or a zero point, as floats that broadcast against `x`."""
    values = np.asarray(0 if parameter is None else ops.fixed(parameter, "a scale or zero point")).astype(np.float32)
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return values.repeat(block_size, axis).take(range(int(x.shape[axis])), axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _grid(dtype: np.dtype[Any], step: float, zero: int) -> dict[str, Any]:
    """A quantize layer's keys, without a zero point if the other integer type has the same numbers."""
    low = _limits(dtype)[0] - zero
    if dtype.name == _FP8 or low in (0, -128):
        return {"to": {0: "uint8", -128: "int8"}.get(low, "fp8"), "step": step}
    return {"to": dtype.name, "step": step, "zero_point": zero}


def _lies_on(layer: Layer, grid: dict[str, Any]) -> bool:
    """ONNX Runtime rounds again after each operator that only moves values."""
    while layer.type in VIEW_TYPES or (
        layer.type in ("pool2d", "resize") and layer.attrs["mode"] in ("max", "nearest")
    ):
        layer = layer.inputs[0]
    if layer.type == "concat":
        return all(_lies_on(part, grid) for part in layer.inputs)
    return layer.type == "quantize" and layer.attrs == grid


def _fingerprint(row: Array) -> bytes:
    return hashlib.sha256(row.tobytes()).digest()


class Quantization:
    """What one conversion has seen of these two operators."""

    def __init__(self) -> None:
        self.operators = {"QuantizeLinear": self._quantize, "DequantizeLinear": self._dequantize}
        # For a layer that gives integers: the one with the real numbers that they stand for, its step and zero point.
        self._meanings: dict[Layer, tuple[Layer, float, float]] = {}
        # The type and scale of each filter. It is known by its values, which last when weights are turned or joined.
        self._filters: dict[bytes, tuple[np.dtype[Any], float]] = {}

    def _quantize(
        self, graph: Graph, x: Value, scale: Value, zero: Any = None, axis: int = 1, block_size: int = 0, **attrs: int
    ) -> Value:
        step, offset = (_spread(parameter, x, axis, block_size) for parameter in (scale, zero))
        named = attrs.get("output_dtype") or TensorProto.UINT8
        dtype = helper.tensor_dtype_to_np_dtype(named) if zero is None else zero.dtype
        (low, high), fp8 = _limits(dtype), dtype.name == _FP8
        if not isinstance(x, View):
            steps = x.astype(np.float32) / step
            return np.asarray(np.clip((steps if fp8 else np.rint(steps)) + offset, low, high)).astype(dtype)
        if step.ndim or offset.ndim or not step > 0 or not (fp8 or high - low == 255):
            if fp8:
                raise Unsupported("FP8 with several scales")
            whole = ops.activation(graph, ops.binary(graph, "div", x, step), "round")
            return ops.clip(graph, ops.binary(graph, "add", whole, offset), low, high)
        if fp8 and not attrs.get("saturate", 1):
            raise Unsupported("FP8 that doesn't saturate")
        grid = _grid(dtype, float(step), int(offset))
        real = x if _lies_on(x.base, grid) else replace(x, base=graph.emit("quantize", [x.base], **grid))
        codes: Any = ops.binary(graph, "add", ops.binary(graph, "div", real, step), offset)
        codes = codes if fp8 else ops.activation(graph, codes, "round")
        self._meanings[codes.base] = real.base, float(step), float(offset)
        return codes

    def _dequantize(
        self, graph: Graph, x: Value, scale: Value, zero: Any = None, axis: int = 1, block_size: int = 0, **_: int
    ) -> Value:
        step, offset = (_spread(parameter, x, axis, block_size) for parameter in (scale, zero))
        if isinstance(x, View):
            real, *grid = self._meanings.get(x.base, (None,))
            if real and grid == [step.tolist(), offset.tolist()]:
                return replace(x, base=real)
            return ops.binary(graph, "mul", ops.binary(graph, "sub", x, offset), step)
        codes = x.astype(np.float32) - offset
        values, fp8 = np.asarray(codes * step), x.dtype.name == _FP8
        fits = fp8 or (x.dtype.kind in "iu" and codes.min(initial=0) >= -128 and codes.max(initial=0) <= 127)
        if x.ndim > 1 and fits and not block_size and (step > 0).all():
            for along in [axis] if step.ndim else [0, -1] if x.ndim == 2 else [0]:
                rows = np.moveaxis(values, along, 0)
                for row, factor in zip(rows, np.resize(step, len(rows)), strict=True):
                    self._filters[_fingerprint(row)] = x.dtype if fp8 else np.dtype(np.int8), float(factor)
        return values

    def narrowed(self, graph: Graph) -> Graph:
        """Stores in 8 bits each weight whose filters all came so."""
        stored: dict[str, dict[str, Array]] = {}  # by their place in memory, so that shared weights stay shared
        products = [layer for layer in graph.layers if layer.type in ("conv2d", "dense") and self._filters]
        for layer, weight in [(layer, layer.weights["weight"]) for layer in products]:
            found = [self._filters.get(_fingerprint(row), (None, 0)) for row in weight]
            dtype, *others = {dtype for dtype, _ in found}
            if dtype is not None and not others:
                scales = np.array([scale for _, scale in found], np.float32)
                codes = (weight.T / scales).T
                codes = (codes if dtype.name == _FP8 else np.rint(codes)).astype(dtype)
                narrow: dict[str, Array] = {"weight": codes, "weight_scale": scales}
                layer.weights = layer.weights | stored.setdefault(repr(weight.__array_interface__), narrow)
        return graph
