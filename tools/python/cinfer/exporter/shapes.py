"""The shape of each layer type's result, for the attributes as the exporter writes them."""

from collections.abc import Callable
from math import floor, log2, prod
from typing import Any

from .errors import ShapeError
from .sizes import Dim, Size, equal, hint, larger, quotient, real, smaller

Shape = tuple[Dim, ...]
Attrs = dict[str, Any]

BINARY_TYPES = ("add", "sub", "mul", "div", "pow", "min", "max")


def _agreed(sizes: Shape) -> Dim | None:
    """The simplest of sizes that must be equal."""
    simplest = min(sizes, key=lambda size: size.serial if isinstance(size, Size) else -1)
    return simplest if all(equal(size, simplest) for size in sizes) else None


def broadcast(*shapes: Shape) -> Shape:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = tuple(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1)
        if any(hint(size) != 1 for size in sizes):
            sizes = tuple(size for size in sizes if hint(size) != 1 or not equal(size, 1))
        result.append(_agreed(sizes or (1,)))
    if None in result:
        raise ShapeError(f"the shapes {[list(hint(shape)) for shape in shapes]} don't broadcast")
    return tuple(result)


def replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def resolve(shape: Shape, source: Shape) -> Shape:
    """Fills in the -1 of a reshape."""
    old, new = list(source), []
    for size in shape:  # what both have is left out of the condition
        if size in old and size != 0:
            old.remove(size)
        elif size != -1 and size >= 0:
            new.append(size)
    rest = 1
    if -1 in shape:
        rest = quotient(prod(old), prod(new)) or prod(old) // (prod(new) or 1)
    if not equal(prod(old), rest * prod(new)) or sum(hint(size) < 0 for size in shape) > (-1 in shape):
        raise ShapeError(f"{list(hint(source))} can't be reshaped to {list(hint(shape))}")
    return tuple(rest if size == -1 else size for size in shape)


def _reach(attrs: Attrs, axis: int) -> Dim:
    return attrs["dilation"][axis] * (attrs["kernel"][axis] - 1) + 1


def same_padding(attrs: Attrs, image: Shape) -> list[Dim]:
    """The padding that "same": "upper" stands for."""
    totals = [
        larger(_reach(attrs, axis) - 1 - (size - 1) % attrs["stride"][axis], 0) for axis, size in enumerate(image)
    ]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _windows(attrs: Attrs, image: Shape) -> Shape:
    counts = []
    for axis, size in enumerate(image):
        stride = attrs["stride"][axis]
        padding = same_padding(attrs, image) if attrs.get("same", "none") != "none" else attrs["padding"]
        room = size + padding[axis] + padding[axis + 2] - _reach(attrs, axis)
        count = room // stride + 1
        if attrs.get("ceil_mode"):
            count = smaller(-(-room // stride), (size + padding[axis] - 1) // stride) + 1
        if hint(count) < 1:
            raise ShapeError(f"a window of {attrs['kernel']} doesn't fit in {list(hint(image))}")
        counts.append(count)
    return tuple(counts)


def _conv_transpose(attrs: Attrs, x: Shape) -> Shape:
    full = [(size - 1) * attrs["stride"][axis] + _reach(attrs, axis) for axis, size in enumerate(x[2:])]
    cut = [attrs["padding"][axis] + attrs["padding"][axis + 2] - attrs["output_padding"][axis] for axis in (0, 1)]
    return (x[0], attrs["out_channels"], full[0] - cut[0], full[1] - cut[1])


def slice_ends(size: Dim, start: Dim, stop: Dim | None) -> tuple[Dim, Dim]:
    """Where a slice with a positive step begins and ends, provided that it isn't empty."""
    first = start if start >= 0 else larger(size + start, 0)
    return first, size if stop is None else smaller(stop, size) if stop >= 0 else size + stop


def _slice(attrs: Attrs, x: Shape) -> Shape:
    first, end = slice_ends(x[attrs["axis"]], attrs["start"], attrs["stop"])
    return replaced(x, attrs["axis"], -((first - end) // attrs["step"]))


def _unfold(attrs: Attrs, x: Shape) -> Shape:
    room = x[attrs["axis"]] - (attrs["size"] - 1) * attrs["dilation"] - 1
    if hint(room) < 0:
        raise ShapeError(f"a window of {attrs['size']} doesn't fit in {list(hint(x))}")
    return (*replaced(x, attrs["axis"], room // attrs["step"] + 1), attrs["size"])


def _concat(attrs: Attrs, *parts: Shape) -> Shape:
    axis = attrs["axis"]
    shape = tuple(sum(sizes) if i == axis else _agreed(sizes) for i, sizes in enumerate(zip(*parts, strict=False)))
    if None in shape or len(set(map(len, parts))) > 1:
        raise ShapeError(f"the shapes {[list(hint(part)) for part in parts]} can't be joined on axis {axis}")
    return shape


def _reduce(attrs: Attrs, x: Shape) -> Shape:
    if attrs["keep_dims"]:
        return tuple(1 if axis in attrs["axes"] else size for axis, size in enumerate(x))
    return tuple(size for axis, size in enumerate(x) if axis not in attrs["axes"])


def is_exact_scale(scale: Any) -> bool:
    """Is it the same in every precision, as is the size that it gives?"""
    return isinstance(scale, int | float) and scale > 0 and (scale == floor(scale) or log2(scale).is_integer())


def scaled_size(size: Dim, scale: float) -> Dim:
    if is_exact_scale(scale):
        return size * int(scale) if scale >= 1 else size // round(1 / scale)
    return floor(real("float32", size * real("float32", scale)))


def _resize(attrs: Attrs, x: Shape) -> Shape:
    return (*x[:2], *(attrs.get("size") or map(scaled_size, x[2:], attrs["scale"])))


def _matmul(_: Attrs, a: Shape, b: Shape) -> Shape:
    if not equal(a[-1], b[-2]):
        raise ShapeError(f"{list(hint(a))} can't be multiplied by {list(hint(b))}")
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


_RULES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(BINARY_TYPES, lambda _, a, b: broadcast(a, b)),
    **dict.fromkeys(("compare", "integer", "where"), lambda _, *shapes: broadcast(*shapes)),
    "affine_grid": lambda attrs, x: (x[0], *attrs["size"], 2),
    "argmax": lambda attrs, x: _reduce(attrs | {"axes": [attrs["axis"]]}, x),
    "attention": lambda _, q, k, v, *mask: (*q[:-1], v[-1]),
    "concat": _concat,
    **dict.fromkeys(("constant", "expand", "range", "reshape"), lambda attrs, *_: tuple(attrs["shape"])),
    "conv2d": lambda attrs, x: (x[0], attrs["out_channels"], *_windows(attrs, x[2:])),
    "conv_transpose2d": _conv_transpose,
    "dense": lambda attrs, x: (*x[:-1], attrs["out_features"]),
    "flatten": lambda _, x: (x[0], prod(x[1:])),
    "gather": lambda attrs, x, indices: (*x[: attrs["axis"]], *indices, *x[attrs["axis"] + 1 :]),
    "gather_elements": lambda _, x, indices: indices,
    "grid_sample": lambda _, x, grid: (*broadcast(x[:1], grid[:1]), x[1], *grid[1:3]),
    "matmul": _matmul,
    "pad": lambda attrs, x: tuple(map(sum, zip(x, attrs["before"], attrs["after"], strict=True))),
    "permute": lambda attrs, x: tuple(x[axis] for axis in attrs["order"]),
    "pixel_shuffle": lambda attrs, x: (x[0], x[1] // attrs["factor"] ** 2, *(n * attrs["factor"] for n in x[2:])),
    "pool2d": lambda attrs, x: (*x[:2], *(attrs.get("output_size") or _windows(attrs, x[2:]))),
    "reduce": _reduce,
    "resize": _resize,
    "slice": _slice,
    "top_k": lambda attrs, x: replaced(x, attrs["axis"], attrs["k"]),
    "unfold": _unfold,
}


def result_shape(kind: str, attrs: Attrs, inputs: list[Shape]) -> Shape:
    return _RULES[kind](attrs, *inputs) if kind in _RULES else inputs[0]
