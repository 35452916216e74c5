"""Reshapes and permutes, put off until a layer reads them.

Any chain of them then costs at most a reshape, a permute and a reshape, and a chain that cancels costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod
from typing import Any

from .errors import Unsupported
from .graph import Array, Graph, Layer, Origin
from .shapes import Shape, replaced, resolve, slice_ends
from .sizes import Dim, equal, hint, names_in, quotient

_FAR = 2**31 - 1  # an index that stands for the end of any axis


@dataclass(frozen=True)
class View:
    """A layer's result, read as a row-major array of shape `sizes` whose axes, the factors, are then regrouped."""

    base: Layer
    sizes: Shape  # none is 1
    axes: tuple[tuple[int, ...], ...]  # the factors of each of the view's axes, outermost first
    origin: Origin | None = field(default=None, compare=False)  # the operation that rearranged it last

    @staticmethod
    def of(base: Layer, shape: Shape | None = None) -> View:
        shape = base.shape if shape is None else shape
        factors = iter(range(len(shape)))
        axes = tuple((next(factors),) if size != 1 else () for size in shape)
        return View(base, tuple(size for size in shape if size != 1), axes)

    @property
    def shape(self) -> Shape:
        return tuple(prod(self.sizes[factor] for factor in axis) for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def order(self) -> list[int]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def row_major(self) -> bool:
        return self.order == sorted(self.order)

    def regrouped(self, shape: Shape) -> View | None:
        """The view reshaped, or None if its factors don't divide that way."""
        if self.row_major or 0 in shape:
            return View.of(self.base, shape)
        # A factor is keyed by its place in the base; splitting one extends its key.
        waiting: list[tuple[tuple[int, ...], Dim]] = [((factor,), self.sizes[factor]) for factor in self.order]
        groups = []
        for wanted in shape:
            group = []
            while wanted != 1:
                if not waiting:
                    return None
                key, size = waiting.pop(0)
                if quotient(wanted, size) is None:
                    if quotient(size, wanted) is None:
                        return None
                    waiting.insert(0, ((*key, 1), size // wanted))
                    key, size = (*key, 0), wanted
                group.append((key, size))
                wanted //= size
            groups.append(group)
        if waiting:
            return None
        # Factors that are neighbours in the base and in one axis become one.
        ordered = sorted(factor for group in groups for factor in group)
        joined = {pair for group in groups for pair in pairwise(group)}
        sizes: list[Dim] = []
        numbers = {}
        for index, factor in enumerate(ordered):
            if index and (ordered[index - 1], factor) in joined:
                sizes[-1] *= factor[1]
            else:
                numbers[factor] = len(sizes)
                sizes.append(factor[1])
        return View(
            self.base, tuple(sizes), tuple(tuple(numbers[f] for f in group if f in numbers) for group in groups)
        )

    def arranged_as(self, other: View) -> bool:
        return (self.base.shape, self.sizes, self.axes) == (other.base.shape, other.sizes, other.axes)

    def apply(self, values: Array, size_of: Callable[[Dim], Any]) -> Array:
        """Rearranges an array of the base's shape."""
        sizes, shape = ([int(size_of(size)) for size in each] for each in (self.sizes, self.shape))
        return values.reshape(sizes).transpose(self.order).reshape(shape)


# What the source's tensors become: a view if they depend on an input, else their values.
Value = View | Array


def stand_in(shape: Shape) -> View:
    """A tensor that no layer computes: an empty one, or the result of a missing operation."""
    return View.of(Layer("missing", [], {}, {}, shape, Origin()))


def from_input(*values: Any) -> bool:
    """Do an input's values decide any of these?"""
    return any(isinstance(x, View) and x.base.follows is None for x in values)


def sizes_behind(values: Sequence[Any]) -> frozenset[str]:
    """The open sizes on which those values depend that would be constants otherwise."""
    return names_in(values).union(*(x.base.follows or () for x in values if isinstance(x, View)))


def layer_of(graph: Graph, x: Value) -> Layer:
    """Emits what it takes for a layer to read `x`."""
    if not isinstance(x, View):
        return graph.emit("constant", [], {"value": x}, shape=list(x.shape))
    if 0 in x.shape:
        raise Unsupported("an empty tensor")
    layer = x.base
    if not x.row_major:
        layer = graph.emit("permute", [_reshaped(graph, layer, x.sizes)], order=x.order)
    layer = _reshaped(graph, layer, x.shape)
    if layer is not x.base and graph.views.setdefault(layer, x) is x and x.origin:
        layer.origin = x.origin
    return layer


def view_of(graph: Graph, layer: Layer) -> Value:
    """The inverse of layer_of."""
    return layer.weights["value"] if layer.type == "constant" else graph.views.get(layer) or View.of(layer)


def _reshaped(graph: Graph, layer: Layer, shape: Shape) -> Layer:
    if shape == layer.shape:
        return layer
    if len(layer.shape) > 2 and shape == (layer.shape[0], prod(layer.shape[1:])):
        return graph.emit("flatten", [layer])
    return graph.emit("reshape", [layer], shape=list(shape))


def reshape(graph: Graph, x: Value, shape: Sequence[Dim]) -> Value:
    target = resolve(tuple(shape), x.shape)
    if not isinstance(x, View):
        return x.reshape(target)
    return x.regrouped(target) or View.of(layer_of(graph, x), target)


def permute(x: Value, order: Sequence[int]) -> Value:
    if not isinstance(x, View):
        return x.transpose(order)
    return View(x.base, x.sizes, tuple(x.axes[axis] for axis in order))


def swap(x: Value, first: int, second: int) -> Value:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


def move(x: Value, source: Sequence[int], destination: Sequence[int]) -> Value:
    moved = {to % x.ndim: axis % x.ndim for axis, to in zip(source, destination, strict=True)}
    others = iter(axis for axis in range(x.ndim) if axis not in moved.values())
    return permute(x, [moved[to] if to in moved else next(others) for to in range(x.ndim)])


def unsqueeze(graph: Graph, x: Value, axes: Sequence[int]) -> Value:
    rank = x.ndim + len(axes)
    added, sizes = {axis % rank for axis in axes}, iter(x.shape)
    return reshape(graph, x, [1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(graph: Graph, x: Value, axes: Sequence[int] | None) -> Value:
    chosen = range(x.ndim) if axes is None else {axis % max(x.ndim, 1) for axis in axes}
    return reshape(graph, x, [size for axis, size in enumerate(x.shape) if axis not in chosen or not equal(size, 1)])


def rearranged(graph: Graph, x: Value, like: View) -> Value:
    """Rearranges `x`, which has the shape of the base of `like`, in the same way."""
    return reshape(graph, permute(reshape(graph, x, like.sizes), like.order), like.shape)


def _mirrored(index: Dim | None) -> Dim | None:
    return None if index is None else -1 - index


def _plainest(place: Dim, given: Dim, size: Dim) -> Dim:
    """An end of a slice as a plain number if it can be one, counted from either end of the axis."""
    if not names_in(place):
        return place
    return place - size if not names_in(place - size) and place - size < 0 and names_in(given) and place >= 0 else given


def take(graph: Graph, x: Value, axis: int, part: slice) -> Value:
    """Slices one axis, by Python's rules."""
    axis %= x.ndim
    start, stop, step = part.start, part.stop, 1 if part.step is None else part.step
    if not isinstance(x, View):
        if not names_in([start, stop, step]):
            return x[(slice(None),) * axis + (part,)]
        x = View.of(layer_of(graph, x))
    size = x.shape[axis]
    if step < 0:
        flipped = View.of(graph.emit("flip", [layer_of(graph, x)], axes=[axis]))
        return take(graph, flipped, axis, slice(_mirrored(start), _mirrored(stop), -step))
    start, stop = (
        index if index is None or names_in(index) else min(max(index, -_FAR), _FAR) for index in (start or 0, stop)
    )
    start, stop = 0 if start == -_FAR else start, None if stop == _FAR else stop
    first, end = slice_ends(size, start, stop)
    if hint(end) <= hint(first) and end <= first:
        return stand_in(replaced(x.shape, axis, 0))
    if (first, end, step) == (0, size, 1):
        return x
    start, stop = (_plainest(at, given, size) for at, given in ((first, start), (end, stop)))
    attrs = {"start": start, "stop": None if end == size else stop, "step": step}
    if x.row_major or len(x.axes[axis]) != 1:
        return View.of(graph.emit("slice", [layer_of(graph, x)], axis=axis, **attrs))
    factor = x.axes[axis][0]
    part_of_base = graph.emit("slice", [_reshaped(graph, x.base, x.sizes)], axis=factor, **attrs)
    return reshape(graph, permute(View.of(part_of_base), x.order), replaced(x.shape, axis, part_of_base.shape[factor]))


def along_rows(graph: Graph, x: Value, emit: Callable[[Layer], Layer]) -> Value:
    """Applies a layer that acts on the last axis alone.

    The batch stays outermost for it, even where the source has moved the tokens in front or has merged the two.
    """
    merged = isinstance(x, View) and x.row_major and len(x.sizes) < len(View.of(x.base).sizes)
    if isinstance(x, View) and merged and x.base.shape[-1] == x.shape[-1]:
        result = emit(x.base)
        return View.of(result, (*x.shape[:-1], result.shape[-1]))
    rows = [factor for axis in x.axes[:-1] for factor in axis] if isinstance(x, View) else []
    if not isinstance(x, View) or 0 not in rows[1:]:
        return View.of(emit(layer_of(graph, x)))
    moved = sorted(rows, key=bool)
    result = emit(layer_of(graph, replace(x, axes=(*((factor,) for factor in moved), x.axes[-1]), origin=None)))
    restored = permute(View.of(result), [*map(moved.index, rows), len(rows)])
    return reshape(graph, restored, (*x.shape[:-1], result.shape[-1]))
