"""ONNX's arithmetic on shapes, evaluated on symbols."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper

from . import ops, sizes
from .errors import Unsupported
from .graph import Array, Graph, Layer
from .shapes import Shape, slice_ends
from .sizes import Dim, Number, equal, larger, names_in, pinned, real, smaller
from .views import Value, View, reshape


@dataclass
class Numbers:
    """A small tensor with formulas among its elements."""

    elements: Array
    dtype: np.dtype[Any]

    def as_layers(self, graph: Graph) -> Value:
        parts = [reshape(graph, ops.operand(graph, x), [1]) for x in self.elements.flat]
        return reshape(graph, ops.concat(graph, parts, 0), self.elements.shape)


def numbers(elements: Any, dtype: Any = np.int64) -> Numbers | Array:
    elements = np.array(elements, object)
    return Numbers(elements, np.dtype(dtype)) if names_in(list(elements.flat)) else elements.astype(dtype)


def elements_of(x: Any) -> Any:
    return x.elements if isinstance(x, Numbers) else x


def _stored(x: Number, dtype: np.dtype[Any]) -> Number:
    if dtype.kind == "b":
        return not equal(x, 0)
    if dtype.kind != "f":
        return math.trunc(x)
    return {8: real("float", x), 4: real("float32", x)}.get(dtype.itemsize) or float(dtype.type(pinned(x)))


def _divide(a: Number, b: Number) -> Number:
    if not sizes.is_whole(a):
        return a / b
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ARITHMETIC: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "Neg", "Abs")},
    "Div": _divide,
    "Mod": lambda a, b, fmod=0: a % b if not fmod or (a >= 0 and b > 0) else math.fmod(a, b),
    "Pow": operator.pow,
    "Sqrt": lambda x: real("sqrt", x),
    "Reciprocal": lambda x: 1 / x,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Round": round,
    "Sum": lambda *terms: sum(terms),
    "Min": lambda *values: reduce(smaller, values),
    "Max": lambda *values: reduce(larger, values),
    "Clip": lambda x, min=None, max=None: smaller(x := x if min is None else larger(x, min), x if max is None else max),
    "Cast": lambda x, **_: x,
    "CastLike": lambda x, like, **_: x,
}
_COMPARISONS = {
    "Equal": equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_REDUCTIONS = {"ReduceProd": operator.mul, "ReduceSum": operator.add, "ReduceMin": smaller, "ReduceMax": larger}
# Operators that only move elements, and which of their inputs hold those.
_MOVES = {
    **dict.fromkeys(("Identity", "Gather", "Slice", "Split", "Transpose", "Expand", "Tile"), slice(1)),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), slice(1)),
    **{"Concat": slice(None), "Where": slice(1, None), "ScatterND": slice(0, 3, 2)},
}


def evaluate(
    name: str, args: list[Any], attrs: dict[str, Any], fold: Callable[[list[Any]], list[Any]]
) -> list[Any] | None:
    """A node's results from constants and Numbers, or None if they must be layers. `fold` runs it on constants."""
    given: list[Any] = [x if x is None else np.asarray(elements_of(x), object) for x in args]
    if name in _MOVES:
        moved = range(len(args))[_MOVES[name]]
        if any(isinstance(x, Numbers) for index, x in enumerate(args) if index not in moved):
            return None
        pool, places = np.concatenate([given[index].reshape(-1) for index in moved]), list(args)
        start = 0
        for index in moved:
            places[index] = start + np.arange(given[index].size).reshape(given[index].shape)
            start += given[index].size
        return [numbers(pool[chosen], args[moved[0]].dtype) for chosen in fold(places)]
    dtype = args[1 if name == "CastLike" else 0].dtype
    if name in _COMPARISONS:
        return [np.array(np.frompyfunc(_COMPARISONS[name], 2, 1)(*given), bool)]
    if name in _REDUCTIONS and given[0].ndim <= 1:
        total = reduce(lambda a, b: _stored(_REDUCTIONS[name](a, b), dtype), given[0].flat)
        return [numbers([total] if attrs.get("keepdims", 1) and given[0].ndim else total, dtype)]
    if name not in _ARITHMETIC or max(np.size(x) for x in given) > 64:
        return None
    dtype = helper.tensor_dtype_to_np_dtype(attrs["to"]) if name == "Cast" else dtype
    each = np.frompyfunc(lambda *values: _stored(_ARITHMETIC[name](*values, **attrs), dtype), len(given), 1)
    return [numbers(each(*given), dtype)]


# ---------------------------------------------------------------- the indices of an assignment to a slice

# A tensor whose elements are an offset plus a step for each move along each axis.
Ramp = tuple[Dim, list[Dim]]


def _on_axes(ramp: Ramp, old: Shape, new: Shape) -> Ramp:
    """The same, with axes of size 1 added or dropped."""
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        raise Unsupported
    steps = (step for step, size in zip(ramp[1], old, strict=True) if size != 1)
    return ramp[0], [0 if size == 1 else next(steps) for size in new]


def _ramp(layer: Layer) -> Ramp:
    rank, attrs = len(layer.shape), layer.attrs
    if layer.type == "constant":
        values = layer.weights["value"].astype(np.int64)
        steps = [int(np.diff(values, axis=i).flat[0]) if size > 1 else 0 for i, size in enumerate(values.shape)]
        if not np.array_equal(values, values.flat[0] + np.tensordot(steps, np.indices(values.shape), 1)):
            raise Unsupported
        return int(values.flat[0]), steps
    if layer.type == "range":
        return attrs["start"], [attrs["step"]] * rank
    if layer.type not in ("reshape", "flatten", "permute", "slice", "expand", "add", "cast"):
        raise Unsupported
    ramps = [_ramp(source) for source in layer.inputs]
    offset, steps = ramps[0]
    if layer.type == "cast":
        return ramps[0]
    if layer.type == "permute":
        return offset, [steps[axis] for axis in attrs["order"]]
    if layer.type == "slice":
        axis = attrs["axis"]
        first = slice_ends(layer.inputs[0].shape[axis], attrs["start"], None)[0]
        return offset + first * steps[axis], [n * attrs["step"] if i == axis else n for i, n in enumerate(steps)]
    if layer.type in ("reshape", "flatten"):
        return _on_axes(ramps[0], layer.inputs[0].shape, layer.shape)
    spread = [
        [0] * (rank - len(steps)) + [0 if size == 1 else step for step, size in zip(steps, source.shape, strict=True)]
        for (_, steps), source in zip(ramps, layer.inputs, strict=True)
    ]
    return sum(ramp[0] for ramp in ramps), list(map(sum, zip(*spread, strict=True)))


def box_of(graph: Graph, indices: View) -> tuple[Sequence[Dim], Sequence[Dim]]:
    """The corner and the sizes of the box that ScatterND's indices count through, if they depend on open sizes."""
    layer = ops.layer_of(
        graph, replace(indices, base=indices.base.inputs[0]) if indices.base.type == "cast" else indices
    )
    columns = layer.inputs if layer.type == "concat" and layer.attrs["axis"] == indices.ndim - 1 else [layer]
    box = indices.shape[:-1]
    if len(columns) != indices.shape[-1] or len(box) != len(columns):
        raise Unsupported("other than an assignment to a slice")
    corner = []
    for axis, column in enumerate(columns):
        offset, steps = _ramp(column)
        if offset < 0 or any(step != (i == axis) for i, step in enumerate(steps[:-1]) if box[i] != 1):
            raise Unsupported("other than an assignment to a slice")
        corner.append(offset)
    return corner, box
