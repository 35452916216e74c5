"""Rewrites gates into the forms that a product absorbs. The rules work as those in patterns.py."""

from functools import reduce

import numpy as np

from .graph import Array, Graph, Layer
from .sizes import names_in
from .views import Value, View


def _without_shift(layer: Layer) -> tuple[Layer, Array | None]:
    """x and the constant of `x + constant`, or else the layer itself."""
    for x, constant in (layer.inputs, layer.inputs[::-1]) if layer.type == "add" else ():
        if constant.type == "constant" and x.shape == layer.shape:
            return x, constant.weights["value"]
    return layer, None


def _factors(layer: Layer, x: Layer) -> list[Layer]:
    """The smaller tensors by which x was multiplied to give the layer. There are none if it is something else."""
    for inner, factor in (layer.inputs, layer.inputs[::-1]) if layer.type == "mul" else ():
        if inner.shape == x.shape != factor.shape and (inner is x or _factors(inner, x)):
            return [*([] if inner is x else _factors(inner, x)), factor]
    return []


def _one_gain(graph: Graph, layer: Layer) -> Value | None:
    """x + x * a * b + shift, as in a response norm, is x * (a * b + 1) + shift."""
    for x, rest in (layer.inputs, layer.inputs[::-1]) if layer.type == "add" else ():
        scaled, shift = _without_shift(rest)
        factors = _factors(scaled, x) if x.shape == layer.shape else []
        if any(factor.type != "constant" for factor in factors):
            product = reduce(lambda a, b: graph.emit("mul", [a, b]), factors)
            gain = graph.emit("add", [product, graph.constant(np.ones(()), layer.dtype)])
            gained = graph.emit("mul", [x, gain])
            return View.of(gained if shift is None else graph.emit("add", [gained, graph.constant(shift, layer.dtype)]))
    return None


def _feature_axis(layer: Layer) -> int | None:
    """That of a dense layer or an ungrouped convolution."""
    if layer.type not in ("dense", "conv2d") or layer.attrs.get("groups", 1) > 1:
        return None
    return 1 if layer.type == "conv2d" else len(layer.shape) - 1


def _remade(graph: Graph, product: Layer, source: Layer, weights: dict[str, Array]) -> Layer:
    width = {"out_features" if product.type == "dense" else "out_channels": len(weights["weight"])}
    layer = graph.emit(product.type, [source], {**weights}, **product.attrs | width)
    layer.origin, layer.in_fp32 = product.origin, product.in_fp32
    return layer


def _shift_after_gain(graph: Graph, layer: Layer) -> Value | None:
    """A constant for each channel, between a gain and a pointwise product, joins that product's bias."""
    if (axis := _feature_axis(layer)) is None or any(layer.attrs.get("padding", ())):
        return None
    (x, shift), weight = _without_shift(layer.inputs[0]), layer.weights["weight"]
    if shift is None or x.type != "mul" or any(source.type == "constant" for source in x.inputs):
        return None
    sizes = (1,) * (len(x.shape) - shift.ndim) + shift.shape
    if not shift.size == sizes[axis] == weight[0].size:
        return None
    bias = layer.weights.get("bias", 0) + weight.reshape(len(weight), -1).astype(np.float64) @ shift.reshape(-1)
    return View.of(_remade(graph, layer, x, {"weight": weight, "bias": bias}))


def _split_product(graph: Graph, layer: Layer) -> Value | None:
    """Where a product's features are cut in two and one part gates the other, each part is a product of its own."""
    if layer.type != "mul":
        return None
    plain, gate = sorted(layer.inputs, key=lambda side: side.type == "activation")
    parts = [plain, gate.inputs[0] if gate.type == "activation" else gate]
    if any(part.type != "slice" or part.inputs != plain.inputs for part in parts) or parts[0] is parts[1]:
        return None
    whole, made = plain.inputs[0], []
    cuts = [[part.attrs[key] for key in ("start", "stop", "step")] for part in parts]
    if any(part.attrs["axis"] != _feature_axis(whole) for part in parts) or names_in(cuts):
        return None
    if sum(part.shape[part.attrs["axis"]] for part in parts) != len(whole.weights["weight"]):
        return None
    for cut in cuts:
        weights = {name: values[slice(*cut)] for name, values in whole.weights.items()}
        made.append(_remade(graph, whole, whole.inputs[0], weights))
    if gate.type == "activation":
        made[1] = graph.emit("activation", made[1:], **gate.attrs)
    return View.of(graph.emit("mul", made))


RULES = (_one_gain, _shift_after_gain, _split_product)
