"""ONNX's operators on integers, masks and grids."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import indexing, ops, whole
from .errors import DependsOnValues, Unsupported
from .graph import INDEX, Graph
from .ops import fixed, integers
from .views import Value, from_input, move, reshape, take, unsqueeze

# The shapes of their results depend on the values of their inputs.
BY_VALUES = ("NonZero", "NonMaxSuppression", "Compress", "Unique")


def _reversed(graph: Graph, x: Value, axis: int) -> Value:
    return take(graph, x, axis, slice(None, None, -1))


def _argmax(
    smallest: bool, graph: Graph, x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    if not select_last_index:
        return indexing.argmax(graph, x, axis, bool(keepdims), smallest)
    from_end = indexing.argmax(graph, _reversed(graph, x, axis), axis, bool(keepdims), smallest)
    return whole.integer(graph, "sub", x.shape[axis] - 1, from_end)


def _top_k(graph: Graph, x: Value, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    if from_input(k):
        raise DependsOnValues("TopK", graph.origin.module)
    return indexing.top_k(graph, x, integers(k)[0], axis, not largest)


def _gather_nd(graph: Graph, x: Value, indices: Value, batch_dims: int = 0) -> Value:
    rank = indices.ndim - 1
    batches = [
        reshape(graph, whole.as_type(graph, ops.count_up(graph, 0, size, 1), INDEX), (size, *[1] * (rank - axis - 1)))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    columns = [ops.select(graph, indices, rank, column) for column in range(indices.shape[-1])]
    return indexing.index(graph, x, [*batches, *columns])


def _cumsum(graph: Graph, x: Value, axis: Value, exclusive: int = 0, reverse: int = 0) -> Value:
    along = integers(axis)[0] % x.ndim
    sums = indexing.cumsum(graph, _reversed(graph, x, along) if reverse else x, along)
    if exclusive:
        shift = [int(i == along) for i in range(x.ndim)]
        sums = take(graph, ops.pad(graph, sums, shift, [0] * x.ndim, "constant"), along, slice(-1))
    return whole.as_type(graph, _reversed(graph, sums, along) if reverse else sums, whole.type_of(x))


def _one_hot(graph: Graph, indices: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    """ONNX gives a row of `off` for an index out of range."""
    classes, (off, on) = integers(depth)[0], fixed(values, "values")
    column = unsqueeze(graph, whole.as_type(graph, indices, INDEX), [-1])
    matches = (whole.compare(graph, "equal", column, np.arange(classes) - shift) for shift in (0, classes))
    return move(whole.choose(graph, whole.logic(graph, "or", *matches), on, off), [-1], [axis])


def _is_infinite(graph: Graph, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return indexing.is_infinite(graph, x)
    return whole.compare(graph, "equal", x, np.inf if detect_positive else -np.inf if detect_negative else np.nan)


def _grid_sample(
    graph: Graph, x: Value, grid: Value, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return indexing.grid_sample(graph, x, grid, mode, padding_mode, bool(align_corners))


def _fold(
    graph: Graph,
    x: Value,
    size: Value,
    kernel: Value,
    dilations: Any = (1, 1),
    pads: Any = (0,) * 4,
    strides: Any = (1, 1),
) -> Value:
    if len(integers(size)) != 2:
        raise Unsupported(f"{len(integers(size))}-D")
    return indexing.fold(graph, x, integers(size), ops.window(integers(kernel), strides, dilations, pads))


def _bind(operation: Callable[..., Value], function: str) -> Callable[..., Value]:
    return lambda graph, a, b: operation(graph, function, a, b)


_COMPARISONS = {
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
}

# Where only sizes decide their operands, those sizes are fixed instead, so that masks and tables stay constants.
ON_INPUTS: dict[str, Callable[..., Any]] = {
    **{name: _bind(whole.compare, function) for name, function in _COMPARISONS.items()},
    **{name: _bind(whole.logic, name.lower()) for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": _bind(whole.integer, name.lower()) for name in ("And", "Or", "Xor")},
    "BitShift": lambda g, a, b, direction: whole.integer(g, f"shift_{direction.lower()}", a, b),
    "Not": whole.negate,
    "BitwiseNot": whole.invert,
    "IsNaN": lambda g, x: whole.compare(g, "not_equal", x, x),
    "IsInf": _is_infinite,
    "Mod": lambda g, a, b, fmod=0: indexing.remainder(g, a, b, "trunc" if fmod else "floor"),
    "Trilu": lambda g, x, k=None, upper=1: indexing.triangle(g, x, sum(integers(k)), bool(upper)),
    "ArgMax": partial(_argmax, False),
    "ArgMin": partial(_argmax, True),
    "TopK": _top_k,
    "GatherElements": lambda g, x, indices, axis=0: indexing.gather_elements(g, x, axis, indices, True),
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **ON_INPUTS,
    "CumSum": _cumsum,
    "GridSample": _grid_sample,
    "AffineGrid": lambda g, x, size, align_corners=0: indexing.affine_grid(g, x, integers(size), bool(align_corners)),
    "Col2Im": _fold,
}
