"""ATen's operations on integers, masks and grids."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from . import indexing, ops, whole
from .errors import DependsOnValues, Unsupported
from .graph import BOOL, Graph
from .sizes import Dim
from .views import Value, from_input, reshape

# The shapes of their results depend on the values of their inputs.
BY_VALUES = "nonzero nonzero_numpy argwhere masked_select unique_dim unique_consecutive _unique _unique2 bincount nms"


def _index(graph: Graph, x: Value, indices: Sequence[Value | None]) -> Value:
    spread: list[Value | None] = []
    for each in indices:
        if each is None or whole.type_of(each) != BOOL:
            spread.append(each)
        elif from_input(each):
            raise DependsOnValues("indexing by a mask", graph.origin.module)
        else:
            spread += np.nonzero(ops.fixed(each, "a mask"))
    return indexing.index(graph, x, spread)


def _index_put(graph: Graph, x: Value, indices: Sequence[Any], value: Value, accumulate: bool = False) -> Value:
    *skipped, mask = indices
    if (
        accumulate
        or any(each is not None for each in skipped)
        or whole.type_of(mask) != BOOL
        or any(n != 1 for n in value.shape)
    ):
        raise Unsupported("other than one value under a mask")
    mask = reshape(graph, mask, (*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)))
    return indexing.where(graph, mask, reshape(graph, value, ()), x)


def _where(graph: Graph, mask: Value, *sides: Any) -> Value:
    if not sides:
        raise DependsOnValues("where", graph.origin.module) if from_input(mask) else Unsupported()
    return indexing.where(graph, mask, *sides)


def _take_along(graph: Graph, x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return indexing.gather(graph, reshape(graph, x, [-1]), 0, reshape(graph, indices, [-1]))
    wide, wide_indices = (
        ops.expand(graph, a, [1 if axis == dim % x.ndim else size for axis, size in enumerate(b.shape)])
        for a, b in ((x, indices), (indices, x))
    )
    return indexing.gather_elements(graph, wide, dim, wide_indices, True)


def _top_k(graph: Graph, x: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    return indexing.top_k(graph, x, k, dim, not largest)


def _sort(graph: Graph, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Value]:
    return indexing.top_k(graph, x, x.shape[dim], dim, not descending)


def _argmax(smallest: bool, graph: Graph, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return indexing.argmax(graph, x, dim, keepdim, smallest)


def _any_or_all(function: str, graph: Graph, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return indexing.any_or_all(graph, x, function, [dim] if isinstance(dim, int) else dim, keepdim)


def _one_hot(graph: Graph, indices: Value, classes: int = -1) -> Value:
    if classes < 0:
        raise DependsOnValues("one_hot without num_classes", graph.origin.module)
    return indexing.one_hot(graph, indices, classes)


def _grid_sample(graph: Graph, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return indexing.grid_sample(graph, x, grid, modes[mode], paddings[padding], align_corners)


def _nan_to_num(graph: Graph, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    largest = float(np.finfo(np.float32).max)
    for infinity, value in (
        (np.inf, largest if posinf is None else posinf),
        (-np.inf, -largest if neginf is None else neginf),
    ):
        x = whole.choose(graph, whole.compare(graph, "equal", x, infinity), value, x)
    return whole.choose(graph, whole.compare(graph, "equal", x, x), x, nan or 0.0)


def _bind(operation: Callable[..., Value], function: str) -> Callable[..., Value]:
    return lambda graph, a, b: operation(graph, function, a, b)


_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_BITS = {"and": "and", "or": "or", "xor": "xor", "lshift": "shift_left", "rshift": "shift_right"}

# Where only sizes decide their operands, those sizes are fixed instead, so that masks and tables stay constants. A
# graph for many sizes computes them.
ON_INPUTS: dict[str, Callable[..., Any]] = {
    **{name: _bind(whole.compare, function) for pair in _COMPARISONS.items() for name in pair for function in pair[1:]},
    **{
        f"__{prefix}{name}__": _bind(whole.integer, function)
        for name, function in _BITS.items()
        for prefix in ("", "i")
    },
    **{f"bitwise_{name}": _bind(whole.integer, name) for name in ("and", "or", "xor")},
    **{f"bitwise_{side}_shift": _bind(whole.integer, f"shift_{side}") for side in ("left", "right")},
    **{f"logical_{name}": _bind(whole.logic, name) for name in ("and", "or", "xor")},
    "logical_not": whole.negate,
    "bitwise_not": whole.invert,
    "isnan": lambda g, x: whole.compare(g, "not_equal", x, x),
    "isinf": indexing.is_infinite,
    "isfinite": lambda g, x: whole.compare(g, "less", ops.activation(g, x, "abs"), np.inf),
    "nan_to_num": _nan_to_num,
    "floor_divide": lambda g, a, b: indexing.divide(g, a, b, "floor"),
    "remainder": lambda g, a, b: indexing.remainder(g, a, b, "floor"),
    "fmod": lambda g, a, b: indexing.remainder(g, a, b, "trunc"),
    **{name: partial(_any_or_all, name) for name in ("any", "all")},
    "tril": lambda g, x, diagonal=0: indexing.triangle(g, x, diagonal, False),
    "triu": lambda g, x, diagonal=0: indexing.triangle(g, x, diagonal, True),
    "argmax": partial(_argmax, False),
    "argmin": partial(_argmax, True),
    "topk": _top_k,
    "sort": _sort,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs)[1],
    "gather": lambda g, x, dim, indices, **_: indexing.gather_elements(g, x, dim, indices, False),
    "take_along_dim": _take_along,
    "take": lambda g, x, indices: indexing.gather(g, reshape(g, x, [-1]), 0, indices),
    "embedding": lambda g, table, indices, *_: indexing.gather(g, table, 0, indices, False),
    "index_put": _index_put,
    "one_hot": _one_hot,
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **ON_INPUTS,
    "where": _where,
    "masked_fill": lambda g, x, mask, value: indexing.where(g, mask, value, x),
    "cumsum": lambda g, x, dim, **_: indexing.cumsum(g, x, dim),
    "index": _index,
    "index_select": lambda g, x, dim, indices: indexing.gather(g, x, dim, indices, False),
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d"), _grid_sample),
    "affine_grid_generator": indexing.affine_grid,
    "unfold": indexing.unfold,
}
