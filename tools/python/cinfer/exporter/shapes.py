"""The shape of each layer type's result, for the attributes as the exporter writes them."""

from collections.abc import Callable
from math import floor, prod
from typing import Any

import numpy as np

from .errors import ShapeError

Shape = tuple[int, ...]
Attrs = dict[str, Any]

BINARY_TYPES = ("add", "sub", "mul", "div", "pow", "min", "max")


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"the shapes {[list(shape) for shape in shapes]} don't broadcast") from None


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def resolve(shape: Shape, source: Shape) -> Shape:
    """Fills in the -1 of a reshape."""
    known = prod(size for size in shape if size != -1)
    result = tuple(prod(source) // max(known, 1) if size == -1 else size for size in shape)
    if prod(result) != prod(source):
        raise ShapeError(f"{list(source)} can't be reshaped to {list(shape)}")
    return result


def _reach(attrs: Attrs, axis: int) -> int:
    return int(attrs["dilation"][axis] * (attrs["kernel"][axis] - 1) + 1)


def same_padding(attrs: Attrs, image: Shape) -> list[int]:
    """The padding that "same": "upper" stands for."""
    totals = [max(_reach(attrs, axis) - 1 - (size - 1) % attrs["stride"][axis], 0) for axis, size in enumerate(image)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _windows(attrs: Attrs, image: Shape) -> Shape:
    counts = []
    for axis, size in enumerate(image):
        stride = attrs["stride"][axis]
        padding = same_padding(attrs, image) if attrs.get("same", "none") != "none" else attrs["padding"]
        room = size + padding[axis] + padding[axis + 2] - _reach(attrs, axis)
        count = room // stride + 1
        if attrs.get("ceil_mode") and room % stride and count * stride < size + padding[axis]:
            count += 1
        if count < 1:
            raise ShapeError(f"a window of {attrs['kernel']} doesn't fit in {list(image)}")
        counts.append(count)
    return tuple(counts)


def _conv_transpose(attrs: Attrs, x: Shape) -> Shape:
    full = [(size - 1) * attrs["stride"][axis] + _reach(attrs, axis) for axis, size in enumerate(x[2:])]
    cut = [attrs["padding"][axis] + attrs["padding"][axis + 2] - attrs["output_padding"][axis] for axis in (0, 1)]
    return (x[0], attrs["out_channels"], full[0] - cut[0], full[1] - cut[1])


def _copied(attrs: Attrs, source: Shape) -> Shape:
    """The `shape` attribute with each 0 replaced by the size that it copies."""
    zeros = [axis for axis, size in enumerate(attrs["shape"]) if size == 0]
    copies = dict(zip(zeros, attrs.get("copy_axes", zeros), strict=True))
    return tuple(size or source[copies[axis]] for axis, size in enumerate(attrs["shape"]))


def _slice(attrs: Attrs, x: Shape) -> Shape:
    kept = range(x[attrs["axis"]])[attrs["start"] : attrs["stop"] : attrs["step"]]
    return replaced(x, attrs["axis"], len(kept))


def _concat(attrs: Attrs, *parts: Shape) -> Shape:
    axis = attrs["axis"]
    if len({replaced(part, axis, 0) for part in parts}) > 1:
        raise ShapeError(f"the shapes {[list(part) for part in parts]} can't be joined on axis {axis}")
    return replaced(parts[0], axis, sum(part[axis] for part in parts))


def _reduce(attrs: Attrs, x: Shape) -> Shape:
    if attrs["keep_dims"]:
        return tuple(1 if axis in attrs["axes"] else size for axis, size in enumerate(x))
    return tuple(size for axis, size in enumerate(x) if axis not in attrs["axes"])


def _resize(attrs: Attrs, x: Shape, like: Shape = ()) -> Shape:
    if "scale" in attrs:
        return (*x[:2], *(floor(size * scale) for size, scale in zip(x[2:], attrs["scale"], strict=True)))
    return (*x[:2], *(like[-2:] or attrs["size"]))


def _matmul(_: Attrs, a: Shape, b: Shape) -> Shape:
    if a[-1] != b[-2]:
        raise ShapeError(f"{list(a)} can't be multiplied by {list(b)}")
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


_RULES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(BINARY_TYPES, lambda _, a, b: broadcast(a, b)),
    "attention": lambda _, q, k, v, *mask: (*q[:-1], v[-1]),
    "concat": _concat,
    "constant": lambda attrs: tuple(attrs["shape"]),
    "conv2d": lambda attrs, x: (x[0], attrs["out_channels"], *_windows(attrs, x[2:])),
    "conv_transpose2d": _conv_transpose,
    "dense": lambda attrs, x: (*x[:-1], attrs["out_features"]),
    "expand": lambda attrs, *inputs: broadcast(inputs[0], _copied(attrs, inputs[-1])),
    "flatten": lambda _, x: (x[0], prod(x[1:])),
    "matmul": _matmul,
    "pad": lambda attrs, x: tuple(map(sum, zip(x, attrs["before"], attrs["after"], strict=True))),
    "permute": lambda attrs, x: tuple(x[axis] for axis in attrs["order"]),
    "pixel_shuffle": lambda attrs, x: (x[0], x[1] // attrs["factor"] ** 2, *(n * attrs["factor"] for n in x[2:])),
    "pool2d": lambda attrs, x: (*x[:2], *(attrs.get("output_size") or _windows(attrs, x[2:]))),
    "reduce": _reduce,
    "reshape": lambda attrs, *inputs: resolve(_copied(attrs, inputs[-1]), inputs[0]),
    "resize": _resize,
    "slice": _slice,
}


def result_shape(kind: str, attrs: Attrs, inputs: list[Shape]) -> Shape:
    return _RULES[kind](attrs, *inputs) if kind in _RULES else inputs[0]
