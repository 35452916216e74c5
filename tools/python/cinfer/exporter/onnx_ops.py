"""ONNX's operators. Each takes the graph, then the node's inputs in order and its attributes by name.

What an old opset gives as an attribute and a new one as an input is one parameter.
"""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from . import indexing, onnx_indexing, ops, views, whole
from . import onnx_windows as windows
from .errors import Unsupported
from .graph import Graph
from .onnx_attention import attention
from .onnx_sizes import box_of
from .ops import activation, binary, fixed, integers
from .sizes import equal, larger, pinned, smaller
from .views import Value, View, reshape, take

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def _where(graph: Graph, condition: Any, a: Value, b: Value) -> Value:
    """PyTorch guards attention with Where(IsNaN(p), 0, p), for rows that a mask hides entirely."""
    if isinstance(b, View) and b.base.type == "softmax" and isinstance(condition, View):
        test = condition.base
        if test.attrs == {"function": "not_equal"} and test.inputs == [views.layer_of(graph, b)] * 2:
            return b
    return indexing.where(graph, condition, a, b)


def _unary(function: str, graph: Graph, x: Value) -> Value:
    return activation(graph, x, function)


def _fold_inputs(kind: str, graph: Graph, *inputs: Value) -> Value:
    return reduce(partial(binary, graph, kind), inputs)


def _cast(graph: Graph, x: Value, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if to not in FLOAT_TYPES and dtype.name not in ("bool", "uint8", "int32", "int64"):
        raise Unsupported(f"to {TensorProto.DataType.Name(to).lower()}")
    return whole.as_type(graph, x, dtype)


def _divide(graph: Graph, a: Value, b: Value) -> Value:
    return indexing.divide(graph, a, b, "trunc" if whole.has_whole_view(a, b) else None)


def _dropout(graph: Graph, x: Value, ratio: Any = 0.5, training_mode: Any = False, seed: int = 0) -> list[Value]:
    if fixed(training_mode, "the mode") and (ratio is None or fixed(ratio, "the ratio")):
        raise Unsupported("training mode")
    return [x, ops.expand(graph, np.ones((), bool), x.shape)]


def _image_scaler(graph: Graph, x: Value, bias: Any = 0, scale: float = 1) -> Value:
    return binary(graph, "add", ops.scaled(graph, x, scale), np.reshape(bias, (-1, 1, 1)))


def _filled(graph: Graph, shape: Value, value: Any = 0) -> Value:
    return ops.expand(graph, np.asarray(value).reshape(()), integers(shape))


def _gemm(
    graph: Graph, a: Value, b: Value, c: Any = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    a, b = (views.swap(x, -1, -2) if transposed and x.ndim > 1 else x for x, transposed in ((a, transA), (b, transB)))
    product = ops.matmul(graph, a, ops.scaled(graph, b, alpha))
    return product if c is None or beta == 0 else binary(graph, "add", product, ops.scaled(graph, c, beta))


# ---------------------------------------------------------------- statistics


def _batch_norm(
    graph: Graph,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Value:
    if training_mode:
        raise Unsupported("training mode")
    if not spatial and statistics[0].ndim > 1:  # before opset 9, each position could have its own statistics
        weight, bias, mean, variance = (fixed(values, "a statistic") for values in statistics)
        scale = weight / np.sqrt(variance + epsilon)
        return binary(graph, "add", binary(graph, "mul", x, scale), bias - mean * scale)
    names = ("weight", "bias", "running_mean", "running_var")
    return ops.batch_norm(graph, x, epsilon, **dict(zip(names, statistics, strict=True)))


def _layer_norm(
    graph: Graph, x: Value, scale: Value, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    axes = range(axis % x.ndim, x.ndim)
    spread = activation(graph, binary(graph, "add", ops.variance(graph, x, axes, 0, True), epsilon), "rsqrt")
    mean = ops.reduce(graph, x, "mean", axes, True)
    return [ops.layer_norm(graph, x, len(axes), epsilon, scale, bias), mean, spread]


def _group_norm(
    graph: Graph, x: Value, scale: Value, bias: Value, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    # Before opset 21 there was one value for each group.
    scale, bias = (np.repeat(fixed(v, "a weight"), x.shape[1] // v.shape[0]) for v in (scale, bias))
    return ops.group_norm(graph, x, num_groups, epsilon, scale, bias)


def _lrn(graph: Graph, x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Value:
    if size % 2 == 0:
        raise Unsupported("an even size")
    return ops.apply(graph, "lrn", x, size=size, alpha=alpha, beta=beta, k=bias)


def _unit_norm(graph: Graph, x: Value, axis: int = -1, p: int = 2) -> Value:
    length = ops.reduce(graph, x, f"l{p}", [axis], True)
    return binary(graph, "div", x, ops.clip(graph, length, float(np.finfo(np.float32).tiny), None))


def _standardise(graph: Graph, x: Value, axes: Any = (0, 2, 3)) -> Value:
    deviation = binary(graph, "add", activation(graph, ops.variance(graph, x, axes, 0, True), "sqrt"), 1e-9)
    return binary(graph, "div", binary(graph, "sub", x, ops.reduce(graph, x, "mean", axes, True)), deviation)


def _reduce(
    function: str, graph: Graph, x: Value, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    if noop_with_empty_axes and not integers(axes):
        return ops.reduce(graph, views.unsqueeze(graph, x, [0]), function, [0], False)
    return indexing.reduce(graph, x, function, integers(axes), bool(keepdims))


def _softmax(log: bool, graph: Graph, x: Value, axis: int = -1) -> Value:
    return ops.softmax(graph, x, axis, log)


def _old_softmax(log: bool, graph: Graph, x: Value, axis: int = 1) -> Value:
    """Before opset 13, it took all the axes from `axis` on as one."""
    return reshape(graph, ops.softmax(graph, reshape(graph, x, (*x.shape[:axis], -1)), -1, log), x.shape)


# ---------------------------------------------------------------- moving elements


def _reshape(graph: Graph, x: Value, shape: Value, allowzero: int = 0) -> Value:
    return reshape(
        graph, x, [x.shape[i] if not allowzero and equal(n, 0) else n for i, n in enumerate(integers(shape))]
    )


def _slice(graph: Graph, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    starts, ends = integers(starts), integers(ends)
    axes, steps = integers(axes) or range(len(starts)), integers(steps) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = take(graph, x, axis, slice(start if step > 0 else larger(start, -x.shape[axis]), end, step))
    return x


def _split(graph: Graph, x: Value, split: Any = None, axis: int = 0, num_outputs: int = 1) -> list[Value]:
    each = -(-x.shape[axis] // num_outputs)
    return ops.split(
        graph, x, axis, integers(split) or [*[each] * (num_outputs - 1), x.shape[axis] - each * (num_outputs - 1)]
    )


def _pad(graph: Graph, x: Value, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Value:
    sides = np.zeros((2, x.ndim), object)
    sides[:, integers(axes) or slice(None)] = np.array(integers(pads), object).reshape(2, -1)
    filler = 0 if value is None else np.asarray(fixed(value, "a value")).item()
    cuts, additions = (np.frompyfunc(limit, 2, 1)(sides, 0).tolist() for limit in (smaller, larger))
    return ops.pad(graph, ops.pad(graph, x, cuts[0], cuts[1], mode), additions[0], additions[1], mode, filler)


def _scatter(graph: Graph, x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    """Only as PyTorch writes an assignment to a slice."""
    if isinstance(indices, View):
        corner, box = box_of(graph, indices)
    else:
        places = indices.reshape(-1, indices.shape[-1])
        places = places % pinned(x.shape[: places.shape[1]]) if (places < 0).any() else places
        corner, box = places[0].tolist(), (places[-1] - places[0] + 1).clip(0).tolist()
        if not np.array_equal(places - places[0], np.argwhere(np.ones(box))):
            raise Unsupported("other than an assignment to a slice")
    if reduction != "none":
        raise Unsupported("other than an assignment to a slice")
    return ops.overwritten(graph, x, corner, reshape(graph, updates, (*box, *x.shape[len(box) :])))


def _depth_to_space(graph: Graph, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    if mode == "DCR":
        x = reshape(graph, views.swap(reshape(graph, x, (x.shape[0], blocksize**2, -1, *x.shape[2:])), 1, 2), x.shape)
    return ops.apply(graph, "pixel_shuffle", x, factor=blocksize)


_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Mish Neg Reciprocal Relu
    Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"""
_REDUCTIONS = "l1 l2 log_sum log_sum_exp max mean min prod sum sum_square"

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_unary, name.lower()) for name in _UNARY.split()},
    "HardSwish": partial(_unary, "hard_swish"),
    "Celu": lambda g, x, alpha=1: activation(g, x, "celu", alpha=alpha),
    "Elu": lambda g, x, alpha=1: activation(g, x, "elu", alpha=alpha),
    "Gelu": lambda g, x, approximate="none": activation(g, x, "gelu_tanh" if approximate == "tanh" else "gelu"),
    "HardSigmoid": lambda g, x, alpha=0.2, beta=0.5: activation(g, x, "hard_sigmoid", alpha=alpha, beta=beta),
    "LeakyRelu": lambda g, x, alpha=0.01: activation(g, x, "leaky_relu", alpha=alpha),
    "Selu": lambda g, x, alpha=1.67326324, gamma=1.05070099: activation(g, x, "selu", alpha=alpha, beta=gamma),
    "Shrink": lambda g, x, lambd=0.5, bias=0: activation(g, x, "shrink", alpha=lambd, beta=bias),
    "Swish": lambda g, x, alpha=1: binary(g, "mul", x, activation(g, ops.scaled(g, x, alpha), "sigmoid")),
    "ThresholdedRelu": lambda g, x, alpha=1: activation(g, x, "threshold", alpha=alpha, beta=0),
    "Clip": lambda g, x, min=None, max=None: ops.clip(g, x, min, max),
    "PRelu": ops.prelu,
    **{name: partial(_fold_inputs, name.lower()) for name in ("Add", "Sub", "Mul", "Pow", "Min", "Max")},
    "Div": _divide,
    "Sum": partial(_fold_inputs, "add"),
    "Mean": lambda g, *inputs: ops.scaled(g, _fold_inputs("add", g, *inputs), 1 / len(inputs)),
    "Affine": lambda g, x, alpha=1, beta=0: binary(g, "add", ops.scaled(g, x, alpha), beta),
    "ImageScaler": _image_scaler,
    "Where": _where,
    # Products and windows.
    "Gemm": _gemm,
    "MatMul": ops.matmul,
    "Einsum": lambda g, *inputs, equation: ops.einsum(g, equation, inputs),
    "Attention": attention,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "MaxPool": partial(windows.pool, "max"),
    "AveragePool": partial(windows.pool, "average"),
    "LpPool": windows.norm_pool,
    "GlobalAveragePool": lambda g, x: ops.reduce(g, x, "mean", range(2, x.ndim), True),
    "GlobalMaxPool": lambda g, x: ops.reduce(g, x, "max", range(2, x.ndim), True),
    "GlobalLpPool": windows.global_norm_pool,
    "Resize": windows.resize,
    "Upsample": windows.upsample,
    # Statistics.
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda g, x, scale, bias, epsilon=1e-5: _group_norm(
        g, x, scale, bias, x.shape[1], epsilon
    ),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": lambda g, x, scale, axis=-1, epsilon=1e-5, stash_type=1: ops.rms_norm(
        g, x, x.ndim - axis % x.ndim, epsilon, scale
    ),
    "LRN": _lrn,
    "LpNormalization": _unit_norm,
    "MeanVarianceNormalization": _standardise,
    "Softmax": partial(_softmax, False),
    "LogSoftmax": partial(_softmax, True),
    **{"Reduce" + name.title().replace("_", ""): partial(_reduce, name) for name in _REDUCTIONS.split()},
    # Moving elements.
    "Identity": lambda g, x: x,
    "Dropout": _dropout,
    "Cast": _cast,
    "CastLike": lambda g, x, like, **_: whole.as_type(g, x, whole.type_of(like)),
    "Reshape": _reshape,
    "Flatten": lambda g, x, axis=1: reshape(g, x, (prod(x.shape[:axis]), -1)),
    "Squeeze": lambda g, x, axes=None: views.squeeze(g, x, integers(axes) or None),
    "Unsqueeze": lambda g, x, axes: views.unsqueeze(g, x, integers(axes)),
    "Transpose": lambda g, x, perm=None: views.permute(x, perm or range(x.ndim)[::-1]),
    "Expand": lambda g, x, shape: ops.expand(g, x, integers(shape)),
    "Tile": lambda g, x, repeats: ops.tile(g, x, integers(repeats)),
    "Slice": _slice,
    "Split": _split,
    "Gather": lambda g, x, indices, axis=0: indexing.gather(g, x, axis, indices),
    "Concat": lambda g, *inputs, axis: ops.concat(g, inputs, axis),
    "ScatterND": _scatter,
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": lambda g, x, blocksize, mode="DCR": ops.space_to_depth(g, x, blocksize, mode == "CRD"),
    **onnx_indexing.OPERATIONS,
}

# Operators whose inputs must all be constants or sizes.
_FROM_SIZES: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": _filled,
    "Range": lambda g, *ends: ops.count_up(g, *(fixed(x, "an end").item() for x in ends)),
}
# The inputs that an operator takes as formulas, where they depend on open sizes.
SIZE_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "Gather", "Pad", "Upsample"), (1,)),
    **dict.fromkeys(("TopK", "AffineGrid", "Col2Im"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}

# Operators whose meaning changed: the opset that changed it, and what they meant before.
_EARLIER: dict[str, tuple[int, Callable[..., Any]]] = {
    "Softmax": (13, partial(_old_softmax, False)),
    "LogSoftmax": (13, partial(_old_softmax, True)),
    "Resize": (11, windows.upsample),
}


def operation_for(name: str, opset: int) -> Callable[..., Any]:
    if name in _FROM_SIZES:
        return _FROM_SIZES[name]
    if name not in OPERATIONS:
        raise Unsupported
    return _EARLIER[name][1] if name in _EARLIER and opset < _EARLIER[name][0] else OPERATIONS[name]
