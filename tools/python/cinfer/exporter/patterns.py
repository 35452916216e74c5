"""Recognises layers that the source spells out in smaller operations.

Each rule looks back from the newest layer and returns its replacement, or None. What it replaces is pruned later.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from . import gates, ops
from .graph import Array, Graph, Layer
from .shapes import Shape, same_padding
from .sizes import bounds, content, names_in, quotient
from .views import Value, View, rearranged, reshape, swap, view_of


def _scalar(layer: Layer) -> float | None:
    return float(layer.weights["value"].item()) if layer.type == "constant" and math.prod(layer.shape) == 1 else None


def _with_constant(layer: Layer, kind: str) -> tuple[Layer, Array] | None:
    """The two sides of `x + constant` or `x * constant`, in either order, where the result has x's shape."""
    if layer.type == kind:
        for x, constant in (layer.inputs, layer.inputs[::-1]):
            if constant.type == "constant" and x.shape == layer.shape:
                return x, constant.weights["value"]
    return None


def _along(values: Array, rank: int, axis: int) -> bool:
    """Do the values, broadcast to that rank, differ along no other axis?"""
    return bool(values.size == ((1,) * (rank - values.ndim) + values.shape)[axis])


def _amended(graph: Graph, layer: Layer, source: Layer, weights: dict[str, Array], **attrs: Any) -> View:
    amended = graph.emit(layer.type, [source], {**layer.weights, **weights}, **{**layer.attrs, **attrs})
    amended.origin = layer.origin
    return View.of(amended)


# ---------------------------------------------------------------- activations

# Exporters write one function in many ways. All of them give the same values, so it is values that are compared.
_POINTS = np.concatenate([np.linspace(-8, 8, 129) + 0.01, [-1e4, -100, -20, 20, 100, 1e4]])
_BINARY: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
}
_erf = np.vectorize(math.erf)
_PARTS: dict[str, Callable[..., Array]] = {
    "clip": lambda x, min=-np.inf, max=np.inf: np.clip(x, min, max),
    "erf": _erf,
    "exp": np.exp,
    "hard_sigmoid": lambda x, alpha=1 / 6, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "neg": np.negative,
    "reciprocal": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "softplus": lambda x, beta=1: np.logaddexp(beta * x, 0) / beta,
    "tanh": np.tanh,
}
_WHOLES = {
    "gelu": _POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2))),
    "gelu_tanh": _POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))),
    "hard_sigmoid": _PARTS["hard_sigmoid"](_POINTS),
    "hard_swish": _POINTS * _PARTS["hard_sigmoid"](_POINTS),
    "mish": _POINTS * np.tanh(_PARTS["softplus"](_POINTS)),
    "sigmoid": _PARTS["sigmoid"](_POINTS),
    "silu": _POINTS * _PARTS["sigmoid"](_POINTS),
}


def _curves(layer: Layer, depth: int = 10) -> dict[Layer, Array]:
    """The layer's value at _POINTS, as a function of each earlier layer that alone decides it."""
    curves = {layer: _POINTS}
    attrs = dict(layer.attrs)
    function = _PARTS.get(attrs.pop("function")) if layer.type == "activation" else _BINARY.get(layer.type)
    if function and depth:
        sides = {source: _curves(source, depth - 1) for source in layer.inputs if _scalar(source) is None}
        for root in next(iter(sides.values()), ()):
            if all(root in side for side in sides.values()):
                curves[root] = function(*(sides[x][root] if x in sides else _scalar(x) for x in layer.inputs), **attrs)
    return curves


def _activation(graph: Graph, layer: Layer) -> Value | None:
    if layer.type not in ("mul", "div", "add"):
        return None
    with np.errstate(all="ignore"):
        for root, curve in _curves(layer).items():
            for function, values in _WHOLES.items():
                if root.shape == layer.shape and np.allclose(curve, values, rtol=2e-6, atol=2e-6):
                    return ops.activation(graph, View.of(root), function)
    return None


# ---------------------------------------------------------------- norms and biases


def _is(layer: Layer, kind: str, function: str) -> bool:
    return layer.type == kind and layer.attrs["function"] == function


def _square_root_of(layer: Layer) -> Layer | None:
    """x, if the layer is its square."""
    if layer.type == "mul" and layer.inputs[0] is layer.inputs[1]:
        return layer.inputs[0]
    return layer.inputs[0] if layer.type == "pow" and _scalar(layer.inputs[1]) == 2 else None


def _vector_norm(graph: Graph, layer: Layer) -> Value | None:
    """A sum of squares or of magnitudes, or the root of the first, is one reduction."""
    if _is(layer, "reduce", "sum"):
        if x := _square_root_of(terms := layer.inputs[0]):
            return _amended(graph, layer, x, {}, function="sum_square")
        if _is(terms, "activation", "abs"):
            return _amended(graph, layer, terms.inputs[0], {}, function="l1")
    if _is(layer, "activation", "sqrt") and _is(total := layer.inputs[0], "reduce", "sum_square"):
        return _amended(graph, total, total.inputs[0], {}, function="l2")
    return None


def _centred(layer: Layer | None) -> tuple[Layer, list[int]] | None:
    """x and the axes of `x - x.mean(axes, keepdim=True)`."""
    if layer and layer.type == "sub":
        x, mean = layer.inputs
        if _is(mean, "reduce", "mean") and mean.inputs[0] is x and mean.attrs["keep_dims"]:
            return x, mean.attrs["axes"]
    return None


def _layer_norm(graph: Graph, layer: Layer) -> Value | None:
    root = {"div": "sqrt", "mul": "rsqrt"}.get(layer.type)
    if not root or not _is(layer.inputs[1], "activation", root) or not (centred := _centred(layer.inputs[0])):
        return None
    x, axes = centred
    variance, eps = _with_constant(layer.inputs[1].inputs[0], "add") or (layer, _POINTS)
    if eps.size != 1 or not _is(variance, "reduce", "mean") or not variance.attrs["keep_dims"]:
        return None
    if variance.attrs["axes"] != axes or _centred(_square_root_of(variance.inputs[0])) != centred:
        return None

    def normalise(rows: Value) -> Value:
        return ops.layer_norm(graph, rows, len(axes), eps.item(), None, None)

    if len(axes) == 1:
        return ops.on_last_axis(view_of(graph, x), axes[0], normalise)
    return normalise(view_of(graph, x)) if axes[0] == len(x.shape) - len(axes) else None


def _for_features(view: View, values: Array, axis: int) -> Array | None:
    """Values along one axis of the view, as one for each index on that axis of its base, if they follow it alone."""
    features = view.base.shape[axis]
    if names_in(features):
        return None
    if values.size == 1:
        return np.broadcast_to(values.reshape(-1), features)
    factors = view.axes[values.shape.index(values.size) - values.ndim]
    if list(factors) != list(range(factors[0], factors[-1] + 1)):
        return None
    each = quotient(math.prod(view.sizes[factors[-1] + 1 :]), math.prod(view.base.shape[axis + 1 :]))
    if not isinstance(each, int) or features % (values.size * each):
        return None
    return np.resize(values.reshape(-1).repeat(each), features)


def _affine(graph: Graph, layer: Layer) -> Value | None:
    """A constant for each feature becomes the weight or bias that the layer before lacks."""
    sides = _with_constant(layer, "add") or _with_constant(layer, "mul")
    view = sides and view_of(graph, sides[0])
    if not sides or not isinstance(view, View):
        return None
    base, name = view.base, "bias" if layer.type == "add" else "weight"
    takes = base.type in ("dense", "conv2d", "layer_norm") and base.attrs.get("axes", 1) == 1
    # A constant as large as one image's result is something else, such as a position embedding.
    if not takes or "bias" in base.weights or name in base.weights or sides[1].size != max(sides[1].shape, default=1):
        return None
    axis = 1 if base.type == "conv2d" else len(base.shape) - 1
    if (values := _for_features(view, sides[1], axis)) is None:
        return None
    amended = _amended(graph, base, base.inputs[0], {name: values})
    return replace(view, base=amended.base)


def _frozen_batch_norm(graph: Graph, layer: Layer) -> Value | None:
    shifted = _with_constant(layer, "add")
    scaled = shifted and _with_constant(shifted[0], "mul")
    if not shifted or not scaled or scaled[0].type != "conv2d":
        return None
    if not _along(scaled[1], 4, 1) or not _along(shifted[1], 4, 1):
        return None
    eps, zeros = 1e-5, np.zeros(layer.shape[1], np.float32)
    affine = {"weight": zeros + scaled[1].reshape(-1), "bias": zeros + shifted[1].reshape(-1)}
    return ops.batch_norm(graph, View.of(scaled[0]), eps, **affine, running_mean=zeros, running_var=zeros + 1 - eps)


def _padded_window(graph: Graph, layer: Layer) -> Value | None:
    """A convolution pads with zeros by itself, and a max pool with values that never win."""
    attrs = layer.attrs
    pools = layer.type == "pool2d" and attrs["mode"] == "max" and "kernel" in attrs
    pools = pools and (not attrs["ceil_mode"] or attrs["stride"] == [1, 1])
    if not (pools or layer.type == "conv2d") or layer.inputs[0].type != "pad" or attrs.get("same", "none") != "none":
        return None
    pad, source = layer.inputs[0].attrs, layer.inputs[0].inputs[0]
    neutral = pad["value"] <= np.finfo(np.float32).min if pools else pad["value"] == 0
    if pad["mode"] != "constant" or not neutral or any(pad["before"][:2] + pad["after"][:2]):
        return None
    padding = [a + b for a, b in zip(attrs["padding"], pad["before"][2:] + pad["after"][2:], strict=True)]
    if pools and any(
        bounds(size - kernel)[1] >= 0 or step > 1
        for size, kernel, step in zip(padding, attrs["kernel"] * 2, attrs["dilation"] * 2, strict=True)
    ):
        return None
    if names_in(padding) and padding == same_padding(attrs, source.shape[2:]):
        return _amended(graph, layer, source, {}, padding=[0] * 4, same="upper")
    return _amended(graph, layer, source, {}, padding=padding)


# ---------------------------------------------------------------- attention


def _unscaled(graph: Graph, x: Value) -> tuple[Value, float]:
    """Takes the scalar factors off `x`."""
    if isinstance(x, View) and x.base.type in ("mul", "div"):
        for inner, other in [x.base.inputs, x.base.inputs[::-1]][: 2 if x.base.type == "mul" else 1]:
            if (factor := _scalar(other)) and inner.shape == x.base.shape:
                plain, scale = _unscaled(graph, rearranged(graph, view_of(graph, inner), x))
                return plain, scale * factor if x.base.type == "mul" else scale / factor
    return x, 1.0


def _rows_of(x: Value, kind: str) -> Layer | None:
    """The layer of that type which `x` shows, if it regroups nothing but the axes before the last two."""
    if isinstance(x, View) and x.base.type == kind and x.row_major and x.shape[-2:] == x.base.shape[-2:]:
        return x.base
    return None


def _without_temperatures(graph: Graph, scores: Value, values: Value) -> tuple[Value, Array | None]:
    """Takes off a constant factor for each head, as cosine attention has.

    Attention across channels has one too. Its values lie transposed, and it is faster as two products.
    """
    scaled = _rows_of(scores, "mul")
    sides = scaled and _with_constant(scaled, "mul")
    if not sides or sides[0].shape != scores.shape or math.prod(sides[1].shape[-2:]) > 1:
        return scores, None
    if not isinstance(values, View) or values.axes[-1] != (len(values.sizes) - 1,):
        return scores, None
    return view_of(graph, sides[0]), sides[1]


def _one_period(mask: Array, added_to: Shape, scores: Shape) -> Array | None:
    """A mask that is added to the scores in another shape, for as much of their first axis as doesn't repeat."""
    if added_to == scores:
        return mask
    periods = [(content(shape[0]), *shape[1:]) for shape in (added_to, scores)]
    if names_in(periods) or math.prod(periods[0]) != math.prod(periods[1]):
        return None
    return np.broadcast_to(mask, periods[0]).reshape(periods[1])


def _attention(graph: Graph, layer: Layer) -> Value | None:
    """The softmax times the values, or the transpose of that product, which suits channels-first tensors."""
    if layer.type != "matmul" or min(len(source.shape) for source in layer.inputs) < 2:
        return None
    left, right = (view_of(graph, source) for source in layer.inputs)
    if (direct := _weighted_values(graph, left, right, layer.shape[:-2])) is not None:
        return direct
    transposed = _weighted_values(graph, swap(right, -1, -2), swap(left, -1, -2), layer.shape[:-2])
    return None if transposed is None else swap(transposed, -1, -2)


def _weighted_values(graph: Graph, weights: Value, values: Value, leading: Shape) -> Value | None:
    softmax = _rows_of(weights, "softmax")
    if not softmax or softmax.attrs != {"axis": -1, "log": False}:
        return None
    scores, masks = view_of(graph, softmax.inputs[0]), []
    while (added := _rows_of(scores, "add")) and added.inputs[0].shape == added.shape:
        scores, mask = (view_of(graph, source) for source in added.inputs)
        masks.append((mask, added.shape))
    scores, scale = _unscaled(graph, scores)
    scores, temperatures = _without_temperatures(graph, scores, values)
    product = _rows_of(scores, "matmul")
    if not product or not leading or weights.shape[:-2] != leading:
        return None
    if any(source.shape[:-2] != product.shape[:-2] for source in product.inputs):
        return None
    shape, constants = weights.shape, [(mask, to) for mask, to in masks if not isinstance(mask, View)]
    if len(constants) == len(masks):
        parts: list[Any] = [_one_period(mask, to, shape) for mask, to in constants]
        if any(part is None for part in parts):
            return None
        total: Any = sum(parts) if masks else None
    elif len(masks) == 1 and masks[0][1] == shape:
        total = masks[0][0]
    else:
        return None
    (q, q_scale), (k, k_scale) = (_unscaled(graph, view_of(graph, source)) for source in product.inputs)
    q, k = (reshape(graph, x, (*leading, *x.shape[-2:])) for x in (q, swap(k, -1, -2)))
    q = q if temperatures is None else ops.binary(graph, "mul", q, temperatures)
    return ops.attention(graph, q, k, values, total, scale * q_scale * k_scale)


_RULES = (_activation, _vector_norm, _layer_norm, _affine, _frozen_batch_norm, _padded_window, _attention, *gates.RULES)


def recognise(graph: Graph, x: View) -> Value:
    for rule in _RULES:
        if (simpler := rule(graph, x.base)) is not None:
            return rearranged(graph, simpler, x)
    return x
