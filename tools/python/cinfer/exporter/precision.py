"""Decides whether a model is fit for fp16."""

import numpy as np

from .graph import VIEW_TYPES, Array, Graph, Layer
from .samples import inputs_like
from .sizes import hint
from .tracing import FrontEnd
from .writer import FP16_MAX

# "Well inside fp16's range": other images may give values eight times as large, and no layer is all subnormal.
LARGEST, SMALLEST = FP16_MAX / 8, 2.0**-14


def _largest_weight(layer: Layer) -> float:
    weights = layer.weights
    if layer.type == "batch_norm":  # it is folded into the layer before
        scale = np.abs(weights.get("weight", 1)) / np.sqrt(weights["running_var"] + layer.attrs["eps"])
        kernels = layer.inputs[0].weights.get("weight") if layer.inputs[0].type in ("conv2d", "dense") else None
        rows = 1 if kernels is None or len(kernels) != len(scale) else np.abs(kernels).reshape(len(scale), -1).max(1)
        return float(np.max(scale * rows))
    return max((float(np.abs(values).max()) for values in weights.values()), default=0)


def _peak(layer: Layer, values: Array) -> float:
    """Padding with an infinity, as before a max pool, is the same in every precision."""
    if layer.type == "pad" and np.isinf(filler := float(layer.attrs["value"])):
        values = np.where(values == filler, 0, values)
    return float(np.abs(values).max())


def fp16_obstacle(source: FrontEnd, graph: Graph) -> str | None:
    """Why the model's default precision can't be fp16, if there is a reason."""
    masks = {layer.inputs[3] for layer in graph.layers if layer.type == "attention" and len(layer.inputs) > 3}
    for layer in graph.layers:
        if layer not in masks and not (largest := _largest_weight(layer)) <= LARGEST:
            return f'a weight of "{layer.name}" reaches {largest:.3g}'
    inputs = inputs_like(source.examples, [hint(layer.shape) for layer in graph.inputs])
    layers = {name: layer for name, layer in graph.witnessed().items() if layer not in masks}
    peaks = {layer: _peak(layer, x) for layer, x in zip(graph.inputs, inputs, strict=True)}
    source.observe(inputs, layers, lambda name, values: peaks.update({layers[name]: _peak(layers[name], values)}))
    for layer, peak in peaks.items():
        if not peak <= LARGEST or (0 < peak < SMALLEST and layer.type not in (*VIEW_TYPES, "activation", "softmax")):
            return f'the largest value of "{layer.name}" is {peak:.3g}'
    return None
