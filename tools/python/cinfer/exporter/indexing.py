"""The operations on masks, indices and grids that both front ends share."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from . import ops, whole
from .errors import ShapeError, Unsupported
from .graph import BOOL, FLOAT, INDEX, Graph
from .ops import activation, binary, concat, expand, fixed, integers, operand, select
from .shapes import broadcast
from .sizes import Dim, hint, names_in
from .uniform import plain
from .views import Value, View, from_input, layer_of, move, permute, reshape, squeeze, take, unsqueeze
from .whole import as_type, type_of, typed_layer

_MOST_SLICES = 16

# ---------------------------------------------------------------- masks and arithmetic


def where(graph: Graph, condition: Value, a: Value, b: Value) -> Value:
    """Under a constant mask, the side that isn't chosen must be finite if it depends on the input."""
    computed = from_input(condition) or (graph.many_sizes and isinstance(plain(condition), View))
    if computed or whole.has_whole_view(a, b):
        return whole.choose(graph, condition, a, b)
    mask = fixed(plain(condition), "a condition").astype(bool)
    a, b = operand(graph, a), operand(graph, b)
    shape = broadcast(condition.shape, a.shape, b.shape)
    if mask.all() or not mask.any():
        return expand(graph, a if mask.all() else b, shape)
    a, b = plain(a), plain(b)
    if not isinstance(a, View):
        a, b, mask = b, a, ~mask
    if isinstance(b, View):
        return expand(graph, binary(graph, "add", binary(graph, "mul", a, mask), binary(graph, "mul", b, ~mask)), shape)
    # Adding a huge value hides a finite one as well as replacing it does, and attention takes that as its mask.
    kept = a if (np.abs(b) > 1e30).all() else binary(graph, "mul", a, mask)
    return expand(graph, binary(graph, "add", kept, np.where(mask, 0, b)), shape)


def triangle(graph: Graph, x: Value, diagonal: int, upper: bool) -> Value:
    mask = (np.triu if upper else np.tril)(np.ones([int(size) for size in x.shape[-2:]], bool), diagonal)
    return whole.choose(graph, mask, x, np.zeros((), type_of(x)))


def is_infinite(graph: Graph, x: Value) -> Value:
    return whole.compare(graph, "equal", activation(graph, x, "abs"), np.inf)


def divide(graph: Graph, a: Any, b: Any, rounding: str | None) -> Value:
    """`rounding` is "floor" or "trunc"."""
    if rounding and whole.has_whole_view(a, b) and whole.common_type(a, b) != FLOAT:
        return whole.integer(graph, f"{rounding}_div", a, b)
    quotient = binary(graph, "div", a, b)
    return activation(graph, quotient, rounding) if rounding else quotient


def remainder(graph: Graph, a: Any, b: Any, rounding: str) -> Value:
    if whole.has_whole_view(a, b) and whole.common_type(a, b) != FLOAT:
        return whole.integer(graph, f"{rounding}_mod", a, b)
    if isinstance(b, np.ndarray | float) and np.isinf(b).any():
        raise Unsupported("an infinite divisor")
    return binary(graph, "sub", a, binary(graph, "mul", divide(graph, a, b, rounding), b))


def cumsum(graph: Graph, x: Value, axis: int) -> Value:
    return View.of(graph.emit("cumsum", [typed_layer(graph, x)], axis=axis % x.ndim))


def reduce(graph: Graph, x: Value, function: str, axes: Sequence[int] | None, keep_dims: bool) -> Value:
    """As ops.reduce, and exact for integers."""
    if not whole.has_whole_view(x) or function not in ("sum", "max", "min"):
        return ops.reduce(graph, x, function, axes, keep_dims)
    if function != "sum" and type_of(x).itemsize == 1:
        return as_type(graph, ops.reduce(graph, x, function, axes, keep_dims), type_of(x))
    chosen = sorted({axis % x.ndim for axis in axes or range(x.ndim)})
    for axis in chosen:
        if function == "sum":
            x = take(graph, cumsum(graph, x, axis), axis, slice(-1, None))
        else:
            x = gather_elements(graph, x, axis, argmax(graph, x, axis, True, function == "min"), False)
    return x if keep_dims else squeeze(graph, x, chosen)


def any_or_all(graph: Graph, x: Value, function: str, axes: Sequence[int] | None, keep_dims: bool) -> Value:
    return reduce(graph, as_type(graph, x, BOOL), "max" if function == "any" else "min", axes, keep_dims)


# ---------------------------------------------------------------- finding indices


def argmax(graph: Graph, x: Value, axis: int | None, keep_dims: bool, smallest: bool) -> Value:
    if axis is None or x.ndim == 0:
        best = argmax(graph, reshape(graph, x, [-1]), 0, False, smallest)
        return reshape(graph, best, [1] * (x.ndim * keep_dims))
    attrs = {"axis": axis % x.ndim, "smallest": smallest, "keep_dims": keep_dims}
    return View.of(graph.emit("argmax", [typed_layer(graph, x)], **attrs))


def top_k(graph: Graph, x: Value, k: Dim, axis: int, smallest: bool) -> list[Value]:
    """The values and their indices."""
    if hint(k) > hint(x.shape[axis]):
        raise ShapeError(f"an axis of {hint(x.shape[axis])} has no top {hint(k)}")
    source = typed_layer(graph, x)
    indices = View.of(graph.emit("top_k", [source], k=k, axis=axis % x.ndim, smallest=smallest))
    return [gather_elements(graph, View.of(source), axis, indices, False), indices]


# ---------------------------------------------------------------- following indices


def _gathered(graph: Graph, kind: str, x: Value, axis: int, indices: Value, negative: bool) -> Value:
    inputs = [typed_layer(graph, x), typed_layer(graph, indices, None if whole.has_whole_view(indices) else INDEX)]
    return View.of(graph.emit(kind, inputs, axis=axis % x.ndim, negative=negative))


def gather(graph: Graph, x: Value, axis: int, indices: Value, negative: bool = True) -> Value:
    """Constant indices become slices, if they make a few evenly spaced runs."""
    axis %= x.ndim
    if isinstance(indices, View) and (from_input(x, indices) or graph.many_sizes):
        return _gathered(graph, "gather", x, axis, indices, negative)
    size, chosen = x.shape[axis], integers(fixed(indices, "indices"))
    if indices.ndim == 0:
        return select(graph, x, axis, chosen[0])
    chosen = [int(index) for index in chosen]
    if chosen and not (-size <= min(chosen) and max(chosen) < size):
        raise ShapeError(f"an index is outside an axis of {hint(size)}")
    runs: list[range] = []
    for index in chosen if names_in(size) else [index % size for index in chosen]:
        step = 0 if not runs else runs[-1].step if len(runs[-1]) > 1 else index - runs[-1][0]
        if step > 0 and index == runs[-1][-1] + step and (index < 0) == (runs[-1][0] < 0):
            runs[-1] = range(runs[-1][0], index + 1, step)
        else:
            runs.append(range(index, index + 1))
    if not runs:
        raise Unsupported("an empty tensor")
    if len(runs) > _MOST_SLICES:
        return _gathered(graph, "gather", x, axis, np.reshape(chosen, indices.shape), True)
    parts = [take(graph, x, axis, slice(run.start, run.stop or None, run.step)) for run in runs]
    return reshape(graph, concat(graph, parts, axis), (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def gather_elements(graph: Graph, x: Value, axis: int, indices: Value, negative: bool) -> Value:
    return _gathered(graph, "gather_elements", x, axis, indices, negative)


def _checked(graph: Graph, indices: Value, size: Dim, negative: bool = True) -> Value:
    """The indices, counted from the start. Looking them up in a range is what makes a bad one an error."""
    if not isinstance(indices, View) and not names_in(size):
        if indices.min() < -size or indices.max() >= size:
            raise ShapeError(f"an index is outside an axis of {size}")
        return indices.astype(INDEX) % size
    places = ops.count_up(graph, 0, size, 1) if names_in(size) else np.arange(size)
    return _gathered(graph, "gather", as_type(graph, places, INDEX), 0, indices, negative)


def index(graph: Graph, x: Value, indices: Sequence[Value | None]) -> Value:
    """NumPy's x[indices], for tensors of integers. None leaves an axis alone."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    (first, flat), *others = given.items()
    if not others:
        return gather(graph, x, first, flat)
    if not from_input(x, *given.values()) and not graph.many_sizes:
        raise Unsupported("indices on several axes")
    flat = _checked(graph, flat, x.shape[first])
    for axis, each in others:
        size, inner = x.shape[axis], _checked(graph, each, x.shape[axis])
        if isinstance(flat, View) or isinstance(inner, View) or names_in(size):
            flat = whole.integer(graph, "add", whole.integer(graph, "mul", flat, size), inner)
        else:
            flat = flat * size + inner
    # The indices' axes come first, unless the indexed ones are neighbours.
    start = first if max(given) - first < len(given) else 0
    x = move(x, list(given), range(start, start + len(given)))
    end = start + len(given)
    return gather(graph, reshape(graph, x, (*x.shape[:start], prod(x.shape[start:end]), *x.shape[end:])), start, flat)


def one_hot(graph: Graph, indices: Value, classes: int) -> Value:
    return whole.compare(
        graph, "equal", unsqueeze(graph, _checked(graph, indices, classes, False), [-1]), np.arange(classes)
    )


# ---------------------------------------------------------------- grids and patches


def grid_sample(graph: Graph, x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    if x.ndim != 4:
        raise Unsupported(f"{x.ndim - 2}-D")
    inputs = [layer_of(graph, x), layer_of(graph, grid)]
    return View.of(graph.emit("grid_sample", inputs, mode=mode, padding=padding, align_corners=align_corners))


def affine_grid(graph: Graph, matrices: Value, shape: Sequence[Dim], align_corners: bool) -> Value:
    if len(shape) != 4:
        raise Unsupported(f"{len(shape) - 2}-D")
    return ops.apply(graph, "affine_grid", matrices, size=list(shape[2:]), align_corners=align_corners)


def unfold(graph: Graph, x: Value, axis: int, size: int, step: int, dilation: int = 1) -> Value:
    attrs = {"axis": axis % x.ndim, "size": size, "step": step, "dilation": dilation}
    return View.of(graph.emit("unfold", [typed_layer(graph, x)], **attrs))


def patches(graph: Graph, x: Value, window: dict[str, Any]) -> Value:
    """An image's patches as columns, [batch, channels * kernel, places]."""
    x = ops.pad(graph, x, [0, 0, *window["padding"][:2]], [0, 0, *window["padding"][2:]], "constant")
    for axis in (0, 1):
        x = unfold(graph, x, 2 + axis, *(window[key][axis] for key in ("kernel", "stride", "dilation")))
    return reshape(graph, permute(x, [0, 1, 4, 5, 2, 3]), (x.shape[0], -1, x.shape[2] * x.shape[3]))


def fold(graph: Graph, columns: Value, size: Sequence[Dim], window: dict[str, Any]) -> Value:
    """Adds patches up into an image: a transposed convolution whose kernels each have one 1."""
    taps, counts, rests = prod(window["kernel"]), [], []
    for axis in (0, 1):
        padded = size[axis] + window["padding"][axis] + window["padding"][axis + 2]
        room = padded - window["dilation"][axis] * (window["kernel"][axis] - 1) - 1
        counts.append(room // window["stride"][axis] + 1)
        rests.append(room % window["stride"][axis])
    channels = int(columns.shape[1]) // taps
    kernels = np.tile(np.eye(taps, dtype=np.float32), (channels, 1)).reshape(-1, 1, *window["kernel"])
    image = reshape(graph, columns, (*columns.shape[:2], *counts))
    return ops.conv(graph, image, kernels, None, channels, **window, output_padding=rests)
