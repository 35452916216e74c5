"""The operations that both front ends share, each written in terms of cinfer's layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from math import ceil, prod
from typing import Any

import numpy as np

from . import whole
from .errors import ShapeError, Unsupported
from .graph import BOOL, FLOAT, Array, Graph
from .shapes import broadcast, replaced, slice_ends
from .sizes import Dim, Formula, Number, equal, hint, larger, names_in, quotient, smaller
from .uniform import plain, repeated, sole_value
from .views import (
    Value,
    View,
    along_rows,
    from_input,
    layer_of,
    move,
    permute,
    reshape,
    squeeze,
    stand_in,
    swap,
    take,
    unsqueeze,
)


def apply(graph: Graph, kind: str, x: Value, weights: dict[str, Array | None] | None = None, /, **attrs: Any) -> View:
    return View.of(graph.emit(kind, [layer_of(graph, x)], weights, **attrs))


def fixed(x: Any, what: str) -> Any:
    """A parameter, which a layer needs to know before it runs."""
    if isinstance(x, View):
        raise Unsupported(f"{what} computed from the input")
    return x


def integers(x: Value | Sequence[int] | None) -> list[Dim]:
    return [] if x is None else [n if isinstance(n, Formula) else int(n) for n in np.ravel(fixed(x, "sizes or axes"))]


def operand(graph: Graph, x: Value | Number) -> Value:
    if isinstance(x, Formula):
        return View.of(graph.emit("range", [], shape=[], start=x, step=0))
    return x if isinstance(x, View) else np.asarray(x, np.float32)


def count_up(graph: Graph, start: Number, stop: Number, step: Number) -> Value:
    count = ceil((stop - start) / step) if any(isinstance(x, float) for x in hint([start, stop, step])) else None
    count = -((start - stop) // step) if count is None else count
    if hint(count) <= 0 and count <= 0:
        return stand_in((0,))
    return View.of(graph.emit("range", [], shape=[count], start=start, step=step))


def _vector(x: Value | None, what: str) -> Array | None:
    return None if x is None else fixed(x, what).reshape(-1)


# ---------------------------------------------------------------- element by element


def activation(graph: Graph, x: Value, function: str, **attrs: float) -> Value:
    if not isinstance(x, View):
        return apply(graph, "activation", x, function=function, **attrs)
    if whole.has_whole_view(x) and (exact := whole.unary(graph, function, x)) is not None:
        return exact
    return View(graph.emit("activation", [x.base], function=function, **attrs), x.sizes, x.axes)


def _aligned(*shapes: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
    return zip_longest(*map(reversed, shapes), fillvalue=1)


def binary(graph: Graph, kind: str, a: Value | float, b: Value | float) -> Value:
    if kind != "div" and whole.has_whole_view(a, b) and whole.common_type(a, b) != FLOAT:
        return whole.integer(graph, kind, a, b)
    operands = [operand(graph, x) for x in (a, b)]
    shape = broadcast(*(x.shape for x in operands))
    for side in (0, 1):
        bare = plain(operands[side])
        if all(a != 1 or b != 1 or size == 1 for size, a, b in _aligned(shape, bare.shape, operands[1 - side].shape)):
            operands[side] = bare
    views = [x for x in operands if isinstance(x, View)]
    alike = all(x.arranged_as(views[0]) if isinstance(x, View) else x.size == 1 for x in operands)
    if views and alike and shape == views[0].shape:
        bases = [x.base if isinstance(x, View) else layer_of(graph, x.reshape(())) for x in operands]
        return replace(views[0], base=graph.emit(kind, bases), origin=None)
    return View.of(graph.emit(kind, [layer_of(graph, x) for x in operands]))


def scaled(graph: Graph, x: Value, factor: Number) -> Value:
    if factor == 1:
        return x
    if isinstance(x, View | Formula) or isinstance(factor, Formula):
        return binary(graph, "mul", x, factor)
    return x * (factor if whole.common_type(x, factor) != FLOAT else np.float32(factor))


def clip(graph: Graph, x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    bounds = [bound for bound in (low, high) if bound is not None]
    if whole.has_whole_view(x) or any(isinstance(bound, View | Formula) or np.size(bound) > 1 for bound in bounds):
        x = x if low is None else binary(graph, "max", x, low)
        return x if high is None else binary(graph, "min", x, high)
    limit = float(np.finfo(np.float32).max)
    given = {key: float(np.asarray(bound).item()) for key, bound in (("min", low), ("max", high)) if bound is not None}
    ends = {key: bound for key, bound in given.items() if abs(bound) < limit}
    if ends.get("min", -limit) > ends.get("max", limit):
        ends["min"] = ends["max"]
    if ends in ({"min": 0}, {"min": 0, "max": 6}):
        return activation(graph, x, "relu6" if "max" in ends else "relu")
    return activation(graph, x, "clip", **ends) if ends else x


def prelu(graph: Graph, x: Value, slope: Value) -> Value:
    """`slope` broadcasts against `x`."""
    slopes = fixed(slope, "a slope")
    slopes = slopes.reshape((1,) * (x.ndim - slopes.ndim) + slopes.shape)
    if slopes.size == 1:
        return activation(graph, x, "leaky_relu", alpha=float(slopes.item()))
    if x.ndim > 1 and slopes.size == slopes.shape[1]:
        return apply(graph, "prelu", x, {"weight": slopes.reshape(-1)})
    return binary(graph, "add", clip(graph, x, 0, None), binary(graph, "mul", clip(graph, x, None, 0), slopes))


# ---------------------------------------------------------------- windows


def _as_image(graph: Graph, x: Value, run: Callable[[Value], Value]) -> Value:
    """Runs a 2-D layer on an image, or on a sequence as an image of one row."""
    if x.ndim not in (3, 4):
        raise Unsupported(f"{x.ndim - 2}-D")
    return run(x) if x.ndim == 4 else squeeze(graph, run(unsqueeze(graph, x, [2])), [2])


def _pair(values: Sequence[Any], neutral: float) -> list[Any]:
    return [neutral, *values][-2:]


def window(
    kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int], padding: Sequence[int]
) -> dict[str, Any]:
    """The attributes of a 1-D or 2-D window. `padding` lists every axis's start, then every axis's end."""
    before, after = padding[: len(kernel)], padding[len(kernel) :]
    sizes = {"kernel": _pair(kernel, 1), "stride": _pair(stride, 1), "dilation": _pair(dilation, 1)}
    return {**sizes, "padding": _pair(before, 0) + _pair(after, 0)}


def conv(graph: Graph, x: Value, weight: Value, bias: Value | None, groups: int, **attrs: Any) -> Value:
    """With `output_padding` among the attributes, it is transposed."""
    kernels = fixed(weight, "a kernel")
    weights = {"weight": kernels[:, :, None] if kernels.ndim == 3 else kernels, "bias": _vector(bias, "a bias")}
    kind, channels = "conv2d", kernels.shape[0]
    if not equal(x.shape[1], kernels.shape[0] if "output_padding" in attrs else kernels.shape[1] * groups):
        raise ShapeError(f"{list(hint(x.shape))} doesn't fit a kernel of {list(kernels.shape)}")
    if "output_padding" in attrs:
        kind, channels = "conv_transpose2d", kernels.shape[1] * groups
        attrs["output_padding"] = _pair(attrs["output_padding"], 0)
    return _as_image(graph, x, lambda x: apply(graph, kind, x, weights, out_channels=channels, **attrs, groups=groups))


def pool(graph: Graph, x: Value, mode: str, **attrs: Any) -> Value:
    entire = attrs["kernel"] == _pair(x.shape[2:], 1) and attrs["dilation"] == [1, 1]
    if entire and not any(attrs["padding"]) and "same" not in attrs:
        return adaptive_pool(graph, x, mode, [1, 1])
    return _as_image(graph, x, lambda x: apply(graph, "pool2d", x, mode=mode, **attrs))


def adaptive_pool(graph: Graph, x: Value, mode: str, size: Sequence[int]) -> Value:
    return _as_image(graph, x, lambda x: apply(graph, "pool2d", x, mode=mode, output_size=_pair(size, 1)))


def resize(graph: Graph, x: Value, size: Sequence[int] | None, scale: Sequence[float] | None, **attrs: Any) -> Value:
    target = {"size": _pair(size, 1)} if size else {"scale": _pair(scale or (), 1)}
    resized = _as_image(graph, x, lambda x: apply(graph, "resize", x, **target, **attrs))
    value = sole_value(x) if attrs.get("mode") == "nearest" else None
    return resized if value is None else repeated(graph, value, resized.shape)


def _padded_integers(graph: Graph, x: Value, axis: int, sides: Sequence[Dim], mode: Any, value: float) -> Value:
    if mode != "constant":
        places = np.pad(np.arange(int(x.shape[axis])), [int(size) for size in sides], mode)
        return View.of(graph.emit("gather", [whole.typed_layer(graph, each) for each in (x, places)], axis=axis))
    ends = [expand(graph, np.asarray(value), replaced(x.shape, axis, size)) if size else None for size in sides]
    return concat(graph, [part for part in (ends[0], x, ends[1]) if part is not None], axis)


def pad(graph: Graph, x: Value, before: Sequence[Dim], after: Sequence[Dim], mode: str, value: float = 0) -> Value:
    """A negative amount crops. As in PyTorch, a reflection or an edge is that of the uncropped tensor."""

    def cropped(x: Value) -> Value:
        for axis, (first, last) in enumerate(zip(before, after, strict=True)):
            cut = smaller(last, 0)
            x = take(graph, x, axis, slice(larger(-first, 0), x.shape[axis] + cut if names_in(cut) else cut or None))
        return x

    added = [[larger(size, 0) for size in side] for side in (before, after)]
    if crops_first := mode in ("constant", "wrap"):
        x = cropped(x)
    if whole.has_whole_view(x):
        for axis, sides in enumerate(zip(*added, strict=True)):
            x = _padded_integers(graph, x, axis, sides, mode, value) if any(sides) else x
    elif any(added[0] + added[1]):
        x = apply(graph, "pad", x, before=added[0], after=added[1], mode=mode, value=float(value))
    return x if crops_first else cropped(x)


def space_to_depth(graph: Graph, x: Value, factor: int, channels_first: bool) -> Value:
    batch, channels, height, width = x.shape
    if not equal(height % factor, 0) or not equal(width % factor, 0):
        raise ShapeError(f"the sides of {list(hint(x.shape))} aren't multiples of {factor}")
    blocks = reshape(graph, x, (batch, channels, height // factor, factor, width // factor, factor))
    order = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
    return reshape(graph, permute(blocks, order), (batch, -1, height // factor, width // factor))


# ---------------------------------------------------------------- products


def dense(graph: Graph, x: Value, weight: Value, bias: Value | None) -> Value:
    if isinstance(weight, View) or isinstance(bias, View) or weight.ndim != 2:
        product = matmul(graph, x, swap(weight, 0, -1))
        return product if bias is None else binary(graph, "add", product, bias)
    if not equal(x.shape[-1], weight.shape[1]):
        raise ShapeError(f"{list(hint(x.shape))} doesn't fit a weight of {list(weight.shape)}")
    weights = {"weight": weight, "bias": bias}
    return along_rows(graph, x, lambda rows: graph.emit("dense", [rows], weights, out_features=weight.shape[0]))


def matmul(graph: Graph, a: Value, b: Value) -> Value:
    if b.ndim == 1:
        return squeeze(graph, matmul(graph, a, unsqueeze(graph, b, [1])), [-1])
    if a.ndim == 1:
        return squeeze(graph, matmul(graph, unsqueeze(graph, a, [0]), b), [-2])
    if b.ndim == 2 and not isinstance(b, View):
        return dense(graph, a, b.T, None)
    return View.of(graph.emit("matmul", [layer_of(graph, a), layer_of(graph, b)]))


def _arranged(graph: Graph, x: Value, letters: str, *groups: Sequence[str]) -> Value:
    """Gives `x` one axis for each group of letters, and sums over the letters that no group has."""
    kept = [letter for group in groups for letter in group]
    sizes = dict(zip(letters, x.shape, strict=True))
    if summed := [axis for axis, letter in enumerate(letters) if letter not in kept]:
        x = reduce(graph, x, "sum", summed, False)
    left = [letter for letter in letters if letter in kept]
    ordered = permute(x, [left.index(letter) for letter in kept])
    return reshape(graph, ordered, [prod(sizes[letter] for letter in group) for group in groups])


def einsum(graph: Graph, equation: str, operands: Sequence[Value]) -> Value:
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        result = "..." * ("..." in left) + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    # Digits stand for the axes of an ellipsis, counted from the last.
    spans = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    terms = [term.replace("...", "76543210"[8 - span :]) for term, span in zip(terms, spans, strict=True)]
    result = result.replace("...", "76543210"[8 - max(spans) :])
    if len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        raise Unsupported(f"the equation {equation}")
    if len(terms) == 1:
        return _arranged(graph, operands[0], terms[0], *result)
    (a, b), (first, second) = operands, terms
    shared = [letter for letter in result if letter in first and letter in second]
    rows = [letter for letter in result if letter not in second]
    columns = [letter for letter in result if letter not in first]
    inner = [letter for letter in first if letter in second and letter not in result]
    product = matmul(
        graph, _arranged(graph, a, first, *shared, rows, inner), _arranged(graph, b, second, *shared, inner, columns)
    )
    sizes = [a.shape[first.index(letter)] for letter in rows] + [b.shape[second.index(letter)] for letter in columns]
    unfolded = reshape(graph, product, [*product.shape[:-2], *sizes])
    return permute(unfolded, [(shared + rows + columns).index(letter) for letter in result])


def collapsed(values: Array, axes: Sequence[int] | None = None) -> Array:
    """Cuts to size 1 those axes along which nothing changes."""
    for axis in range(values.ndim) if axes is None else axes:
        first = values[(slice(None),) * axis + (slice(1),)]
        if values.strides[axis] == 0 or (values == first).all():
            values = first
    return values


def blind_rows(mask: Value) -> tuple[Value, Array | None]:
    """A query that may see no key gives zeros. Returns a mask without such rows, and the factor that clears them."""
    if isinstance(mask, View) or (seeing := (mask > -np.inf).any(-1, keepdims=True)).all():
        return mask, None
    return np.where(seeing, mask, 0), np.asarray(seeing)


def _batch_and_heads(graph: Graph, q: Value, leading: Sequence[Dim]) -> tuple[Dim, Dim]:
    """Two axes for the leading ones. Where the source merged its heads into the batch, parting them saves copies."""
    if len(leading) > 1:
        return prod(leading[:-1]), leading[-1]
    if isinstance(q, View) and q.ndim == 3 and len(q.axes[0]) > 1:
        heads = q.sizes[q.axes[0][-1]]
        return prod(leading) // heads, heads
    batch = 1 if quotient(prod(leading), graph.batch) is None else graph.batch
    return batch, prod(leading) // batch


def _grouped(mask: Array, leading: Sequence[Dim], groups: tuple[Dim, Dim]) -> tuple[Array, tuple[Dim, Dim]]:
    """A constant mask with two leading axes, and the batch and heads that suit it.

    Its first axis may be a period of the scores' first axis: a mask for each window repeats with each image.
    """
    mask = mask.reshape((1,) * (len(leading) + 2 - mask.ndim) + mask.shape)
    varying = [axis for axis in range(len(leading)) if mask.shape[axis] > 1]
    if not varying or (varying == [len(leading) - 1] and len(leading) > 1 and equal(leading[-1], mask.shape[-3])):
        return mask.reshape(1, -1, *mask.shape[-2:]), groups
    period = (len(mask), *map(int, leading[1:]))
    if not equal(leading[0] % len(mask), 0):
        raise ShapeError(f"a mask of {list(mask.shape)} doesn't fit {list(hint(leading))}")
    if names_in(groups[1]) or prod(period) % groups[1]:
        groups = leading[0] // len(mask), prod(period)
    full = np.broadcast_to(mask, (*period, *mask.shape[-2:])).reshape(-1, groups[1], *mask.shape[-2:])
    return collapsed(full, [0, 1]), groups


def attention(
    graph: Graph, q: Value, k: Value, v: Value, mask: Value | None, scale: float | None, causal: bool = False
) -> Value:
    """Takes any number of leading axes, fewer heads in k and v than in q, and an additive or boolean mask."""
    if q.ndim > 2 and q.ndim == k.ndim and 1 < hint(k.shape[-3]) < hint(q.shape[-3]):
        k, v = (repeat_each(graph, x, -3, q.shape[-3] // x.shape[-3]) for x in (k, v))
    leading = broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    scores = (*leading, q.shape[-2], k.shape[-2])
    groups = _batch_and_heads(graph, q, leading)
    seeing: Value | None = None
    if mask is not None:
        broadcast(mask.shape[-2:], scores[-2:])
        mask = plain(mask)
    if isinstance(mask, View) and whole.type_of(mask) == BOOL:
        if mask not in graph.masks:
            rows = reduce(graph, mask, "max", [-1], True)
            graph.masks[mask] = whole.choose(graph, whole.compare(graph, "equal", mask, rows), 0.0, -np.inf), rows
        mask, seeing = graph.masks[mask]
    if isinstance(mask, View) and len(leading) != 2:
        mask = reshape(graph, expand(graph, mask, scores), (*groups, *scores[-2:]))
    elif mask is not None and not isinstance(mask, View):
        mask, groups = _grouped(collapsed(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask), leading, groups)
        mask, seeing = blind_rows(mask) if mask.any() else (None, None)
    heads = [reshape(graph, expand(graph, x, (*leading, *x.shape[-2:])), (*groups, *x.shape[-2:])) for x in (q, k, v)]
    inputs = [layer_of(graph, x) for x in (*heads, mask) if x is not None]
    usual = not names_in([scale, q.shape[-1]]) and np.isclose(scale or 0, q.shape[-1] ** -0.5, rtol=1e-6, atol=0)
    attrs = {} if scale is None or usual else {"scale": scale}
    result: Value = View.of(graph.emit("attention", inputs, **attrs, causal=causal))
    result = result if seeing is None else binary(graph, "mul", result, seeing)
    return reshape(graph, result, (*scores[:-1], v.shape[-1]))


# ---------------------------------------------------------------- statistics


def batch_norm(graph: Graph, x: Value, eps: float, **parameters: Value | None) -> Value:
    weights = {name: _vector(values, "a statistic") for name, values in parameters.items()}
    if x.ndim == 3:
        return _as_image(graph, x, lambda x: apply(graph, "batch_norm", x, weights, eps=eps))
    return apply(graph, "batch_norm", x, weights, eps=eps)


def layer_norm(graph: Graph, x: Value, axes: int, eps: float, weight: Value | None, bias: Value | None) -> Value:
    weights = {
        name: np.broadcast_to(fixed(values, f"a {name}"), x.shape[-axes:])
        for name, values in (("weight", weight), ("bias", bias))
        if values is not None
    }
    if axes > 1:
        return apply(graph, "layer_norm", x, {**weights}, axes=axes, eps=eps)
    return along_rows(graph, x, lambda rows: graph.emit("layer_norm", [rows], {**weights}, eps=eps))


def group_norm(graph: Graph, x: Value, groups: int, eps: float, weight: Value | None, bias: Value | None) -> Value:
    weights = {"weight": _vector(weight, "a weight"), "bias": _vector(bias, "a bias")}
    image = x if x.ndim == 4 else reshape(graph, x, (*x.shape[:2], 1, -1))
    if groups == x.shape[1]:
        return reshape(graph, apply(graph, "instance_norm", image, weights, eps=eps), x.shape)
    return reshape(graph, apply(graph, "group_norm", image, weights, groups=groups, eps=eps), x.shape)


def rms_norm(graph: Graph, x: Value, axes: int, eps: float, weight: Value | None) -> Value:
    mean = reduce(graph, binary(graph, "mul", x, x), "mean", range(-axes, 0), True)
    unit = binary(graph, "mul", x, activation(graph, binary(graph, "add", mean, eps), "rsqrt"))
    return unit if weight is None else binary(graph, "mul", unit, weight)


def reduce(graph: Graph, x: Value, function: str, axes: Sequence[int] | None, keep_dims: bool) -> Value:
    """No axes means all."""
    if x.ndim == 0:
        return squeeze(graph, reduce(graph, unsqueeze(graph, x, [0]), function, None, True), None)
    chosen = sorted({axis % x.ndim for axis in axes or range(x.ndim)})
    if function in ("mean", "max") and x.ndim == 4 and chosen == [2, 3]:
        pooled = adaptive_pool(graph, x, "average" if function == "mean" else "max", [1, 1])
        return pooled if keep_dims else squeeze(graph, pooled, chosen)
    return apply(graph, "reduce", x, function=function, axes=chosen, keep_dims=keep_dims)


def variance(graph: Graph, x: Value, axes: Sequence[int] | None, correction: float, keep_dims: bool) -> Value:
    mean = reduce(graph, x, "mean", axes, True)
    centred = binary(graph, "sub", x, mean)
    count = prod(size for size, kept in zip(x.shape, mean.shape, strict=True) if kept == 1)
    squares = reduce(graph, binary(graph, "mul", centred, centred), "mean", axes, keep_dims)
    return scaled(graph, squares, count / larger(count - correction, 0)) if correction else squares


def softmax(graph: Graph, x: Value, axis: int, log: bool) -> Value:
    return apply(graph, "softmax", x, axis=axis % x.ndim - x.ndim, log=log)


# ---------------------------------------------------------------- moving elements


def expand(graph: Graph, x: Value, shape: Sequence[int]) -> Value:
    target = broadcast(x.shape, tuple(shape))
    if not isinstance(x := plain(x), View):
        return repeated(graph, x, target)
    x = unsqueeze(graph, x, range(len(target) - x.ndim))
    return x if x.shape == target else apply(graph, "expand", x, shape=list(target))


def concat(graph: Graph, parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if 0 not in part.shape] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if (value := sole_value(*parts)) is not None:
        return repeated(graph, value, replaced(parts[0].shape, axis % parts[0].ndim, sum(x.shape[axis] for x in parts)))
    deciding = [part for part in parts if from_input(part) or whole.has_whole_view(part)]
    dtype = whole.common_type(*deciding) if deciding else FLOAT
    layers = [whole.typed_layer(graph, part, dtype) for part in parts]
    return View.of(graph.emit("concat", layers, axis=axis % parts[0].ndim))


def split(graph: Graph, x: Value, axis: int, sizes: Sequence[Dim] | Dim) -> list[Value]:
    """One size means parts of that size, the last perhaps smaller."""
    total = x.shape[axis]
    if isinstance(sizes, Sequence):
        stops = list(accumulate(sizes))
        if not equal(stops[-1], total):
            raise ShapeError(f"parts of {hint(sizes)} don't add up to {hint(total)}")
    else:
        stops = [sizes]
        while stops[-1] < total:
            stops.append(stops[-1] + sizes)
        stops[-1] = total
    return [take(graph, x, axis, slice(start, stop)) for start, stop in zip([0, *stops], stops, strict=False)]


def select(graph: Graph, x: Value, axis: int, index: Dim) -> Value:
    size = x.shape[axis]
    if not -size <= index < size:
        raise ShapeError(f"index {hint(index)} is outside an axis of {hint(size)}")
    place = index if index >= 0 else size + index
    part = take(graph, x, axis, slice(place, place + 1))
    return reshape(graph, part, (*x.shape[:axis], *x.shape[axis:][1:]))


def overwritten(graph: Graph, x: Value, corner: Sequence[Dim], part: Value) -> Value:
    """`x` with `part`, of the same rank, in place of the box that starts at `corner`."""
    axis = next((axis for axis in range(x.ndim) if part.shape[axis] != x.shape[axis]), None)
    if axis is None or 0 in part.shape:
        return part if axis is None else x
    start, stop = corner[axis], corner[axis] + part.shape[axis]
    before, inside, after = (take(graph, x, axis, slice(*ends)) for ends in ((0, start), (start, stop), (stop, None)))
    inside = reshape(graph, inside, replaced(x.shape, axis, part.shape[axis]))
    return concat(graph, [before, overwritten(graph, inside, corner, part), after], axis)


def assigned(graph: Graph, x: Value, axis: int, start: Dim, part: Value) -> Value:
    """As x[start:start + n] = part, along one axis."""
    corner = replaced((0,) * x.ndim, axis % x.ndim, slice_ends(x.shape[axis], start, None)[0])
    return overwritten(graph, x, corner, reshape(graph, part, replaced(x.shape, axis % x.ndim, part.shape[axis])))


def repeat_each(graph: Graph, x: Value, axis: int, count: int) -> Value:
    axis %= x.ndim
    spread = unsqueeze(graph, x, [axis + 1])
    return reshape(graph, expand(graph, spread, replaced(spread.shape, axis + 1, count)), replaced(x.shape, axis, -1))


def tile(graph: Graph, x: Value, counts: Sequence[int]) -> Value:
    x = unsqueeze(graph, x, range(len(counts) - x.ndim))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if count != 1:
            copies = expand(graph, unsqueeze(graph, x, [axis]), (*x.shape[:axis], count, *x.shape[axis:]))
            x = reshape(graph, copies, replaced(x.shape, axis, -1))
    return x


def on_last_axis(x: Value, axis: int, run: Callable[[Value], Value]) -> Value:
    return move(run(move(x, [axis], [-1])), [-1], [axis])
