"""Constants that repeat along open axes, such as a class token or a mask of ones for each image.

An operation that treats each repeat alike is worked out once, on the constant itself.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from .graph import VIEW_TYPES, Array, Graph, Layer
from .shapes import Shape, broadcast
from .sizes import Size, bounds
from .views import Value, View, layer_of


def repeated(graph: Graph, values: Array, shape: Shape) -> Value:
    """The constant, broadcast to a shape that may have open sizes."""
    if not any(isinstance(size, Size) for size in shape):
        return np.broadcast_to(values, shape)
    stored = layer_of(graph, values.reshape((1,) * (len(shape) - values.ndim) + values.shape))
    return View.of(graph.emit("expand", [stored], shape=list(shape)))


def _closed(shape: Shape, size: int = 1) -> Shape:
    return tuple(size if isinstance(each, Size) else each for each in shape)


def _runs(shape: Shape) -> list[Any]:
    """The products of neighbouring sizes that are all open or all fixed."""
    return [prod(run) for _, run in groupby((size for size in shape if size != 1), lambda size: isinstance(size, Size))]


def core(x: Any) -> Array | None:
    """The constant that `x` repeats, with a size of 1 on each open axis."""
    if not isinstance(x, View) or x.base.type not in VIEW_TYPES:
        return None
    stored = x.base
    while stored.type in VIEW_TYPES:
        stored = stored.inputs[0]
    if stored.type != "constant":
        return None
    values = stored.weights["value"]
    if (values == values.flat[0]).all():
        return np.broadcast_to(values.flat[0], _closed(x.shape))
    if x.base.type != "expand" or x.base.inputs[0] is not stored:
        return None
    mixed = any(len(_runs(tuple(x.sizes[factor] for factor in axis))) > 1 for axis in x.axes)
    if mixed or _runs(x.base.shape) != _runs(x.sizes):
        return None
    factors = np.broadcast_to(values, _closed(x.base.shape)).reshape(_closed(x.sizes))
    return factors.transpose(x.order).reshape(_closed(x.shape))


def sole_value(*tensors: Value) -> Array | None:
    """The value of every element, if the tensors repeat just one."""
    cores = [core(x) for x in tensors]
    found = np.unique(np.concatenate([[] if values is None else np.unique(values) for values in cores]))
    return found.reshape(()) if len(found) == 1 and all(values is not None for values in cores) else None


def _least(layer: Layer) -> float:
    """A number that none of its elements is below, at any size."""
    if layer.type == "constant":
        return float(layer.weights["value"].min())
    if layer.type == "range" and bounds(layer.attrs["step"])[0] >= 0:
        return bounds(layer.attrs["start"])[0]
    return sum(map(_least, layer.inputs)) if layer.type in (*VIEW_TYPES, "add") else -np.inf


def at_least(graph: Graph, x: Value, limit: Any) -> Value | None:
    """x >= limit, if it holds at any size. A mask that lets every token see every other is often written so."""
    holds = isinstance(x, View) and isinstance(limit, int | float) and _least(x.base) >= limit
    return repeated(graph, np.ones((), bool), x.shape) if holds else None


def plain(x: Value) -> Value:
    """What broadcasts as `x` does, given another operand with its open sizes."""
    values = core(x)
    return x if values is None else values


def fold(
    graph: Graph, operands: Sequence[Value], touched: Collection[int] | None, run: Callable[[list[Array]], Array]
) -> Value | None:
    """The result of `run`, if each operand is constant or uniform and no open axis is among those that it mixes.

    With `touched` None it works element by element.
    """
    cores: list[Any] = [plain(x) for x in operands]
    if any(isinstance(x, View) for x in cores):
        return None
    if touched is None:
        return repeated(graph, run(cores), broadcast(*(x.shape for x in operands)))
    views = [x for x in operands if isinstance(x, View)]
    opened = {(axis, size) for x in views for axis, size in enumerate(x.shape) if isinstance(size, Size)}
    if len(opened) > 1 or any(axis in touched or axis - x.ndim in touched for axis, _ in opened for x in views):
        return None
    # Where the open axis ends up shows in the shape of the result for two repeats.
    once = run(cores)
    twice = run([np.broadcast_to(values, _closed(x.shape, 2)) for values, x in zip(cores, operands, strict=True)])
    sizes = (a if a == b else next(iter(opened))[1] * a for a, b in zip(once.shape, twice.shape, strict=True))
    return repeated(graph, once, tuple(sizes))


def indexed(graph: Graph, x: Value, indices: Sequence[Value | None]) -> Value | None:
    """x[indices], where it doesn't matter which repeat an index picks."""
    given = [index for index in indices if index is not None]
    if (values := core(x)) is None or len(given) < len(indices):
        return None
    chosen = [
        np.zeros((1,) * i.ndim) if isinstance(n, Size) else plain(i) for i, n in zip(given, x.shape, strict=False)
    ]
    if any(isinstance(index, View) for index in chosen):
        return None
    shape = (*broadcast(*(index.shape for index in given)), *x.shape[len(given) :])
    return repeated(graph, np.asarray(values[tuple(np.asarray(index, int) for index in chosen)]), shape)
