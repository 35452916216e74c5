"""Compares a written model with its source, and decides whether it is fit for fp16."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

import cinfer

from .errors import ExportError
from .generalise import General, shapes_for
from .graph import VIEW_TYPES, Array, Graph, Layer
from .shapes import Shape
from .tracing import FrontEnd
from .writer import FP16_MAX

# Relative L2 error of one image's output. Rounding stays far below these, and a wrong layer far above.
TOLERANCE, TOLERANCE_WITH_FP16 = 1e-3, 2e-2
# "Well inside fp16's range": other images may give values eight times as large, and no layer is all subnormal.
LARGEST, SMALLEST = FP16_MAX / 8, 2.0**-14
_ELEMENTS_A_RUN = 1 << 27


def _input_like(example: Array, shape: Shape) -> Array:
    """The example, repeated to fill the shape. Added rows are mirrored and fainter: different, yet still typical."""
    x = example[np.ix_(*(np.arange(size) % given for size, given in zip(shape, example.shape, strict=True)))]
    if x.ndim > 1:
        x[len(example) :] = 0.75 * x[len(example) :, ..., ::-1]
    if example.size > 1 and example.min() == example.max():  # a blank example would hide most faults
        x += np.random.default_rng(0).random(shape, np.float32)
    return np.asarray(x)


def inputs_like(examples: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    return list(map(_input_like, examples, shapes))


def _error(got: Array, expected: Array, batch: int) -> float:
    """The worst relative error of an image. A NaN on either side is an infinite error."""
    if got.shape != expected.shape:
        return np.inf
    rows = batch if expected.shape[:1] == (batch,) else 1
    agreed = np.isinf(expected) & (got == expected)
    got, expected = (np.where(agreed, 0, x).reshape(rows, -1).astype(np.float64) for x in (got, expected))
    errors = np.linalg.norm(got - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1e-30)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def _run(net: Any, inputs: Sequence[Array]) -> list[Array]:
    outputs = net(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _witnessed(graph: Graph) -> dict[str, Layer]:
    return {graph.witnesses[layer][0]: layer for layer in graph.layers if layer in graph.witnesses}


def _first_difference(source: FrontEnd, graph: Graph, path: Path, tolerance: float) -> str:
    inputs = inputs_like(source.examples, [layer.shape for layer in graph.inputs])
    waiting = list(_witnessed(graph).items())
    while waiting:
        sizes = np.cumsum([prod(layer.shape) for _, layer in waiting])
        count = max(int(np.searchsorted(sizes, _ELEMENTS_A_RUN)), 1)
        layers, waiting = dict(waiting[:count]), waiting[count:]
        net = cinfer.load(path, device="cpu", outputs=[layer.name for layer in layers.values()])
        ours = dict(zip(layers, _run(net, inputs), strict=True))
        errors = {
            name: _error(graph.witnesses[layers[name]][1].apply(ours[name]), values, graph.batch)
            for name, values in source.observe(inputs, layers)
        }
        for name, layer in layers.items():
            if errors[name] > tolerance:
                return f'; the first layer that differs is "{layer.name}" ({layer.type}), by {errors[name]:.2g}'
    return f"; no layer differs from the traced operations at {list(graph.inputs[0].shape)}"


def self_check(source: FrontEnd, general: General, path: Path, half: bool) -> None:
    """Runs the model at `path` on the CPU: at two batch sizes and another image size, as far as it allows them."""
    graph, tolerance = general.graph, TOLERANCE_WITH_FP16 if half or source.half else TOLERANCE
    trials = [[layer.shape for layer in graph.inputs]]
    if general.open_batch:
        trials.append(shapes_for(source, 1))
    if general.other_size:
        trials.append([(single[0], *shape[1:]) for single, shape in zip(trials[1], general.other_size, strict=True)])
    net = cinfer.load(path, device="cpu")
    for shapes in trials:
        inputs = inputs_like(source.examples, shapes)
        where = "for an input of " + " and ".join(str(list(shape)) for shape in shapes)
        for layer, got, expected in zip(graph.outputs, _run(net, inputs), source.run(inputs), strict=True):
            if np.isnan(expected).any():
                raise ExportError(f'the original model gives NaN in output "{layer.name}" {where}')
            if got.shape != expected.shape:
                raise ExportError(f'output "{layer.name}" is {list(got.shape)}, not {list(expected.shape)}, {where}')
            if (error := _error(got, expected, shapes[0][0] if shapes[0] else 1)) > tolerance:
                culprit = _first_difference(source, graph, path, tolerance)
                raise ExportError(f'output "{layer.name}" differs from the original by {error:.2g} {where}{culprit}')


def _largest_weight(layer: Layer) -> float:
    weights = layer.weights
    if layer.type == "batch_norm":  # it is folded into the layer before
        scale = np.abs(weights.get("weight", 1)) / np.sqrt(weights["running_var"] + layer.attrs["eps"])
        kernels = layer.inputs[0].weights.get("weight") if layer.inputs[0].type in ("conv2d", "dense") else None
        rows = 1 if kernels is None or len(kernels) != len(scale) else np.abs(kernels).reshape(len(scale), -1).max(1)
        return float(np.max(scale * rows))
    return max((float(np.abs(values).max()) for values in weights.values()), default=0)


def fp16_obstacle(source: FrontEnd, graph: Graph) -> str | None:
    """Why the model's default precision can't be fp16, if there is a reason."""
    masks = {layer.inputs[3] for layer in graph.layers if layer.type == "attention" and len(layer.inputs) > 3}
    for layer in graph.layers:
        if layer not in masks and not (largest := _largest_weight(layer)) <= LARGEST:
            return f'a weight of "{layer.name}" reaches {largest:.3g}'
    inputs = inputs_like(source.examples, [layer.shape for layer in graph.inputs])
    layers = {name: layer for name, layer in _witnessed(graph).items() if layer not in masks}
    peaks = [(layer, np.abs(x).max()) for layer, x in zip(graph.inputs, inputs, strict=True)]
    peaks += [(layers[name], np.abs(values).max()) for name, values in source.observe(inputs, layers)]
    for layer, peak in peaks:
        if not peak <= LARGEST or (0 < peak < SMALLEST and layer.type not in (*VIEW_TYPES, "activation", "softmax")):
            return f'the largest value of "{layer.name}" is {peak:.3g}'
    return None
