"""ATen's operations, by name. Each takes the graph and then ATen's own arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from math import floor, prod
from typing import Any

import numpy as np

from . import indexing, ops, torch_indexing, views
from .errors import Unsupported
from .graph import Graph
from .ops import activation, binary
from .shapes import broadcast, is_exact_scale
from .sizes import Dim, Number, compare, equal, is_whole
from .views import Value, reshape, take

Sizes = Sequence[Dim]


def _each(values: Sizes | Dim, count: int) -> list[Dim]:
    """ATen lets one number stand for every axis."""
    values = [values] if is_whole(values) else list(values)
    return values * count if len(values) == 1 else values


def _axes(dim: Sizes | int | None) -> Sizes | None:
    return [dim] if isinstance(dim, int) else dim


def _batched(graph: Graph, x: Value, rank: int, run: Callable[[Value], Value]) -> Value:
    """PyTorch's windows also take an image without a batch axis."""
    return run(x) if x.ndim == rank + 2 else views.squeeze(graph, run(views.unsqueeze(graph, x, [0])), [0])


def _conv(
    graph: Graph,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
    **transposed: Sizes,
) -> Value:
    kernel = weight.shape[2:]
    rank = len(kernel)
    dilation = _each(dilation, rank)
    if isinstance(padding, str):
        totals = [step * (size - 1) * (padding == "same") for step, size in zip(dilation, kernel, strict=True)]
        sides = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        sides = _each(padding, rank) * 2
    attrs = ops.window(kernel, _each(stride, rank), dilation, sides) | {
        k: _each(v, rank) for k, v in transposed.items()
    }
    return _batched(graph, x, rank, lambda x: ops.conv(graph, x, weight, bias, groups, **attrs))


def _conv_transpose(
    graph: Graph,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
) -> Value:
    return _conv(graph, x, weight, bias, stride, padding, dilation, groups, output_padding=output_padding)


def _pool(
    rank: int,
    graph: Graph,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
    mode: str = "max",
    **attrs: bool,
) -> Value:
    kernel, stride, dilation, padding = (_each(v, rank) for v in (kernel, stride or kernel, dilation, padding))
    window = ops.window(kernel, stride, dilation, [*padding, *padding])
    return _batched(graph, x, rank, lambda x: ops.pool(graph, x, mode, **window, ceil_mode=ceil_mode, **attrs))


def _average_pool(
    rank: int,
    graph: Graph,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if divisor and ceil_mode:
        raise Unsupported("divisor_override with ceil_mode")
    counted = count_padding or bool(divisor)
    mean = _pool(rank, graph, x, kernel, stride, padding, (1,), ceil_mode, "average", count_padding=counted)
    return ops.scaled(graph, mean, prod(_each(kernel, rank)) / divisor if divisor else 1)


def _window(kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> dict[str, Any]:
    return ops.window(_each(kernel, 2), _each(stride, 2), _each(dilation, 2), _each(padding, 2) * 2)


def _patches(graph: Graph, x: Value, *window: Sizes) -> Value:
    return _batched(graph, x, 2, lambda x: indexing.patches(graph, x, _window(*window)))


def _fold(graph: Graph, columns: Value, size: Sizes, *window: Sizes) -> Value:
    return _batched(graph, columns, 1, lambda x: indexing.fold(graph, x, _each(size, 2), _window(*window)))


def _local_average(graph: Graph, x: Value, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), *_: Any) -> Value:
    """The 3-D pool of local_response_norm, whose window lies along one axis."""
    if any(padding) or list(kernel[1:]) != [1, 1] or set(stride) != {1}:
        raise Unsupported("3-D")
    pooled = _average_pool(2, graph, reshape(graph, x, (*x.shape[:-2], -1)), [kernel[0], 1], [1])
    return reshape(graph, pooled, (*pooled.shape[:-1], *x.shape[-2:]))


def _adaptive_pool(mode: str, graph: Graph, x: Value, size: Sizes) -> Any:
    pooled = _batched(graph, x, len(size), lambda x: ops.adaptive_pool(graph, x, mode, size))
    return [pooled] if mode == "max" else pooled


def _step(mode: str, old: Dim, new: Dim, scale: Number, sides: Sizes) -> Number:
    """How far apart PyTorch takes its samples. Where a size is kept or doubled, some kernels ignore the scale."""
    shortcut = compare("==", new, old) if mode in ("nearest", "bilinear") else 0
    if mode == "nearest":
        small = compare(">=", 128, sum(sides)) if len(sides) == 2 else 0
        shortcut = (shortcut + compare("==", new, 2 * old)) * small
    return 1 / scale if shortcut == 0 else shortcut * (old / new) + (1 - shortcut) * (1 / scale)


def _resize(mode: str, graph: Graph, x: Value, size: Sizes | None, scale: Any, **attrs: Any) -> Value:
    """PyTorch applies a scale in doubles, which a layer's own "scale" doesn't."""
    if not size and not all(map(is_exact_scale, scale)):
        size = [floor(old * factor) for old, factor in zip(x.shape[2:], scale, strict=True)]
        if attrs["coordinates"] != "align_corners":
            steps = [_step(mode, *each, size) for each in zip(x.shape[2:], size, scale, strict=True)]
            attrs["step"] = [1, *steps][-2:]
    return ops.resize(graph, x, size, scale, mode=mode.removesuffix("-exact"), **attrs)


def _nearest(exact: bool, graph: Graph, x: Value, size: Sizes | None, scale: Any = None) -> Value:
    if exact:
        return _resize("nearest-exact", graph, x, size, scale, coordinates="half_pixel", rounding="half_up")
    return _resize("nearest", graph, x, size, scale, coordinates="asymmetric", rounding="floor")


def _interpolate(mode: str, graph: Graph, x: Value, size: Sizes | None, corners: bool, scale: Any = None) -> Value:
    return _resize(mode, graph, x, size, scale, coordinates="align_corners" if corners else "half_pixel")


def _pad(graph: Graph, x: Value, sides: Sizes, mode: str = "constant", value: float | None = None) -> Value:
    sides = [*sides, *[0] * (2 * x.ndim - len(sides))]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return ops.pad(graph, x, sides[-2::-2], sides[::-2], mode, value or 0)


def _batch_norm(graph: Graph, x: Value, weight: Any, bias: Any, mean: Any, var: Any, own: bool, *rest: Any) -> Value:
    if own:
        raise Unsupported("with the batch's own statistics")
    return ops.batch_norm(graph, x, rest[1], weight=weight, bias=bias, running_mean=mean, running_var=var)


def _instance_norm(graph: Graph, x: Value, weight: Any, bias: Any, mean: Any, var: Any, own: bool, *rest: Any) -> Value:
    if own:
        return ops.group_norm(graph, x, x.shape[1], rest[1], weight, bias)
    return _batch_norm(graph, x, weight, bias, mean, var, own, *rest)


def _norm(graph: Graph, x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    if ord not in (1, 2, None):
        raise Unsupported(f"order {ord}")
    return ops.reduce(graph, x, "l1" if ord == 1 else "l2", _axes(dim), keepdim)


def _reduce(function: str, graph: Graph, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    return indexing.reduce(graph, x, function, _axes(dim), keepdim)


def _extreme(function: str, graph: Graph, x: Value, other: Any = None, keepdim: bool = False) -> Any:
    if isinstance(other, int):
        return [
            _reduce(function, graph, x, other, keepdim),
            indexing.argmax(graph, x, other, keepdim, function == "min"),
        ]
    return _reduce(function, graph, x) if other is None else binary(graph, function, x, other)


def _variance(
    graph: Graph, x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Value:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return ops.variance(graph, x, _axes(dim), int(unbiased) if correction is None else correction, keepdim)


def _sum(kind: str, graph: Graph, a: Any, b: Any, alpha: float = 1) -> Value:
    return binary(graph, kind, a, ops.scaled(graph, b, alpha))


def _softplus(graph: Graph, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    if threshold < 15:  # from there on, float32 can't tell softplus from the line that replaces it
        raise Unsupported(f"a threshold of {threshold}")
    return activation(graph, x, "softplus", beta=beta)


def _round(graph: Graph, x: Value, decimals: int = 0) -> Value:
    return ops.scaled(graph, activation(graph, ops.scaled(graph, x, 10**decimals), "round"), 10**-decimals)


def _glu(graph: Graph, x: Value, dim: int = -1) -> Value:
    values, gates = ops.split(graph, x, dim, [x.shape[dim] // 2] * 2)
    return binary(graph, "mul", values, activation(graph, gates, "sigmoid"))


def _add_product(graph: Graph, base: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = ops.scaled(graph, ops.matmul(graph, a, b), alpha)
    return binary(graph, "add", product, ops.scaled(graph, base, beta)) if beta else product


def _attention(
    graph: Graph, q: Value, k: Value, v: Value, mask: Any = None, dropout: float = 0, causal: bool = False, **rest: Any
) -> Value:
    return _dropout(graph, ops.attention(graph, q, k, v, mask, rest.get("scale"), causal), dropout, True)


def _dropout(_: Graph, x: Value, probability: float, training: bool) -> Value:
    if training and probability:
        raise Unsupported("dropout that stays on in eval mode")
    return x


def _flatten(graph: Graph, x: Value, start: int = 0, end: int = -1) -> Value:
    return reshape(graph, x, (*x.shape[:start], -1, *x.shape[end:][1:]))


def _expand(graph: Graph, x: Value, shape: Sizes, **_: Any) -> Value:
    return ops.expand(graph, x, [1 if size == -1 else size for size in shape])


def _slice_scatter(
    graph: Graph, x: Value, part: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Value:
    if step != 1:
        raise Unsupported("a step")
    return ops.assigned(graph, x, dim, start or 0, part)


def _roll(graph: Graph, x: Value, shifts: Sizes, dims: Sizes = ()) -> Value:
    if not dims:
        return reshape(graph, _roll(graph, reshape(graph, x, [-1]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        cut = -shift if -size < shift < size else -shift % size
        x = (
            ops.concat(graph, [take(graph, x, dim, slice(cut, None)), take(graph, x, dim, slice(cut))], dim)
            if cut
            else x
        )
    return x


def _flip(graph: Graph, x: Value, dims: Sizes) -> Value:
    for dim in dims:
        x = take(graph, x, dim, slice(None, None, -1))
    return x


def _channel_shuffle(graph: Graph, x: Value, groups: int) -> Value:
    return reshape(graph, views.swap(reshape(graph, x, (x.shape[0], groups, -1, *x.shape[2:])), 1, 2), x.shape)


def _repeat_interleave(graph: Graph, x: Value, repeats: Any, dim: int | None = None, **_: Any) -> Value:
    if not is_whole(repeats) or dim is None:
        raise Unsupported("without one count and an axis")
    return ops.repeat_each(graph, x, dim, repeats)


def _filled(graph: Graph, shape: Sizes, value: Any = 0, **_: Any) -> Value:
    return (
        views.stand_in(tuple(shape))
        if 0 in shape
        else ops.expand(graph, np.asarray(value) if isinstance(value, int) else ops.operand(graph, value), shape)
    )


def _arange(graph: Graph, *ends: Number, **_: Any) -> Value:
    start, stop, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    return ops.count_up(graph, start, stop, step)


def _meshgrid(graph: Graph, lines: Sequence[Value], indexing: str = "ij") -> list[Value]:
    axes = [1, 0, *range(2, len(lines))] if indexing == "xy" and len(lines) > 1 else list(range(len(lines)))
    lines = [
        reshape(graph, x, [-1 if i == axis else 1 for i in range(len(axes))])
        for x, axis in zip(lines, axes, strict=True)
    ]
    return [ops.expand(graph, x, broadcast(*(x.shape for x in lines))) for x in lines]


def _layer_norm(
    graph: Graph, x: Value, shape: Sizes, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    all(map(equal, shape, x.shape[-len(shape) :]))  # PyTorch refuses any other sizes
    return ops.layer_norm(graph, x, len(shape), eps, weight, bias)


def _narrow(graph: Graph, x: Value, dim: int, start: Dim, length: Dim) -> Value:
    first = start if start >= 0 else x.shape[dim] + start
    return take(graph, x, dim, slice(first, first + length))


def _unary(function: str, graph: Graph, x: Value) -> Value:
    return activation(graph, x, function)


def _binary(kind: str, graph: Graph, a: Any, b: Any) -> Value:
    return binary(graph, kind, a, b)


_UNARY = """relu relu6 sigmoid log_sigmoid silu selu tanh mish exp expm1 log log1p sqrt rsqrt abs neg reciprocal erf
    floor ceil trunc sign sin cos tan asin acos atan sinh cosh asinh acosh atanh"""
UNCHANGED = ["alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "to", "_to_copy", "type_as"]

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_unary, name) for name in _UNARY.split()},
    "hardsigmoid": partial(_unary, "hard_sigmoid"),
    "hardswish": partial(_unary, "hard_swish"),
    "gelu": lambda g, x, approximate="none": activation(g, x, "gelu_tanh" if approximate == "tanh" else "gelu"),
    "leaky_relu": lambda g, x, slope=0.01: activation(g, x, "leaky_relu", alpha=slope),
    "elu": lambda g, x, alpha=1: activation(g, x, "elu", alpha=alpha),
    "celu": lambda g, x, alpha=1: activation(g, x, "celu", alpha=alpha),
    "threshold": lambda g, x, limit, value: activation(g, x, "threshold", alpha=limit, beta=value),
    "hardshrink": lambda g, x, limit=0.5: activation(g, x, "shrink", alpha=limit, beta=0),
    "softshrink": lambda g, x, limit=0.5: activation(g, x, "shrink", alpha=limit, beta=limit),
    "softplus": _softplus,
    "round": _round,
    "glu": _glu,
    "prelu": lambda g, x, slope: ops.prelu(g, x, reshape(g, slope, (-1,) + (1,) * (x.ndim - 2))),
    "hardtanh": lambda g, x, low=-1, high=1: ops.clip(g, x, low, high),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), lambda g, x, min=None, max=None: ops.clip(g, x, min, max)),
    "clamp_max": lambda g, x, high: ops.clip(g, x, None, high),
    "add": partial(_sum, "add"),
    "sub": partial(_sum, "sub"),
    "rsub": lambda g, a, b, alpha=1: _sum("sub", g, b, a, alpha),
    **dict.fromkeys(
        ("div", "true_divide"), lambda g, a, b, rounding_mode=None: indexing.divide(g, a, b, rounding_mode)
    ),
    **dict.fromkeys(("mul", "multiply"), partial(_binary, "mul")),
    "pow": partial(_binary, "pow"),
    "maximum": partial(_binary, "max"),
    "minimum": partial(_binary, "min"),
    "square": lambda g, x: binary(g, "mul", x, x),
    "addcmul": lambda g, base, a, b, value=1: _sum("add", g, base, binary(g, "mul", a, b), value),
    # Products and windows.
    "linear": lambda g, x, weight, bias=None: ops.dense(g, x, weight, bias),
    **dict.fromkeys(("matmul", "mm", "bmm"), ops.matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "outer": lambda g, a, b: binary(g, "mul", views.unsqueeze(g, a, [1]), b),
    "einsum": lambda g, equation, operands, path=None: ops.einsum(g, equation, operands),
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(("conv1d", "conv2d"), _conv),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), _conv_transpose),
    **{f"max_pool{rank}d": partial(_pool, rank) for rank in (1, 2)},
    **{f"avg_pool{rank}d": partial(_average_pool, rank) for rank in (1, 2)},
    "avg_pool3d": _local_average,
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive_pool, "average") for rank in (1, 2)},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive_pool, "max") for rank in (1, 2)},
    **{f"upsample_nearest{rank}d": partial(_nearest, False) for rank in (1, 2)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, True) for rank in (1, 2)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d"), partial(_interpolate, "bilinear")),
    "upsample_bicubic2d": partial(_interpolate, "bicubic"),
    # Statistics.
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "group_norm": lambda g, x, groups, w=None, b=None, eps=1e-5, *_: ops.group_norm(g, x, groups, eps, w, b),
    "rms_norm": lambda g, x, shape, w=None, eps=None: ops.rms_norm(g, x, len(shape), 2**-23 if eps is None else eps, w),
    "softmax": lambda g, x, dim, dtype=None: ops.softmax(g, x, dim, False),
    "log_softmax": lambda g, x, dim, dtype=None: ops.softmax(g, x, dim, True),
    **{name: partial(_reduce, name.removeprefix("a")) for name in ("sum", "mean", "prod", "amax", "amin")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    "logsumexp": partial(_reduce, "log_sum_exp"),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "var": _variance,
    "std": lambda g, *args, **kwargs: activation(g, _variance(g, *args, **kwargs), "sqrt"),
    # Tensors that are made from sizes.
    **dict.fromkeys(("empty", "zeros", "full"), _filled),
    **dict.fromkeys(("new_empty", "new_zeros", "new_full"), lambda g, x, *args, **_: _filled(g, *args)),
    **dict.fromkeys(
        ("empty_like", "zeros_like", "full_like", "zero", "fill"), lambda g, x, value=0, **_: _filled(g, x.shape, value)
    ),
    "ones": lambda g, shape, **_: _filled(g, shape, 1),
    "new_ones": lambda g, x, shape, **_: _filled(g, shape, 1),
    "ones_like": lambda g, x, **_: _filled(g, x.shape, 1),
    "scalar_tensor": lambda g, value, **_: _filled(g, (), value),
    "arange": _arange,
    "meshgrid": _meshgrid,
    # Moving elements.
    **dict.fromkeys(UNCHANGED, lambda g, x, *args, **kwargs: x),
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"), _dropout),
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda g, x, other: reshape(g, x, other.shape)),
    "flatten": _flatten,
    "unflatten": lambda g, x, dim, sizes: reshape(g, x, (*x.shape[:dim], *sizes, *x.shape[dim:][1:])),
    "squeeze": lambda g, x, dim=None: views.squeeze(g, x, _axes(dim)),
    "unsqueeze": lambda g, x, dim: views.unsqueeze(g, x, [dim]),
    "permute": lambda g, x, order: views.permute(x, order),
    **dict.fromkeys(("transpose", "swapaxes", "mT"), lambda g, x, first=-1, second=-2: views.swap(x, first, second)),
    **dict.fromkeys(("t", "numpy_T"), lambda g, x: views.permute(x, range(x.ndim)[::-1])),
    **dict.fromkeys(("movedim", "moveaxis"), lambda g, x, source, to: views.move(x, _each(source, 1), _each(to, 1))),
    **dict.fromkeys(("expand", "broadcast_to"), _expand),
    "expand_as": lambda g, x, other: ops.expand(g, x, other.shape),
    "copy": lambda g, x, source, non_blocking=False: ops.expand(g, source, x.shape),
    **dict.fromkeys(("repeat", "tile"), ops.tile),
    "repeat_interleave": _repeat_interleave,
    "slice": lambda g, x, dim=0, start=None, end=None, step=1: take(g, x, dim, slice(start, end, step)),
    "narrow": _narrow,
    "select": ops.select,
    **dict.fromkeys(("split", "split_with_sizes"), lambda g, x, sizes, dim=0: ops.split(g, x, dim, sizes)),
    "chunk": lambda g, x, count, dim=0: ops.split(g, x, dim, -(-x.shape[dim] // count)),
    "unbind": lambda g, x, dim=0: [ops.select(g, x, dim, index) for index in range(x.shape[dim])],
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda g, parts, dim=0: ops.concat(g, parts, dim)),
    "stack": lambda g, parts, dim=0: ops.concat(g, [views.unsqueeze(g, part, [dim]) for part in parts], dim),
    "slice_scatter": _slice_scatter,
    "select_scatter": lambda g, x, part, dim, index: ops.assigned(g, x, dim, index, views.unsqueeze(g, part, [dim])),
    "roll": _roll,
    "flip": _flip,
    "pad": _pad,
    "constant_pad_nd": lambda g, x, sides, value=0: _pad(g, x, sides, "constant", value),
    "pixel_shuffle": lambda g, x, factor: _batched(g, x, 2, lambda x: ops.apply(g, "pixel_shuffle", x, factor=factor)),
    "pixel_unshuffle": lambda g, x, factor: _batched(g, x, 2, lambda x: ops.space_to_depth(g, x, factor, True)),
    "channel_shuffle": _channel_shuffle,
    "im2col": _patches,
    "col2im": _fold,
    **torch_indexing.OPERATIONS,
}
