"""Moves batch norms, and constants for each channel, into the weights of the products before them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from .grids import Array, by_row
from .model import PRODUCTS, Layer, Model

Shapes = Mapping[str, Sequence[int]]


def _scale_and_shift(model: Model, product: Layer, reader: Layer, rank: int) -> tuple[Array, Array] | None:
    """What the reader does to each of the product's channels, if that is all it does."""
    axis, ones = 1 if product.type == "conv2d" else rank - 1, np.ones(len(product.weights["weight"]))
    if reader.type == "batch_norm" and axis == 1:
        norm = reader.weights
        scale = ones * norm.get("weight", 1) / np.sqrt(ones * norm["running_var"] + reader.attrs.get("eps", 1e-5))
        return scale, norm.get("bias", 0) - norm["running_mean"] * scale
    if reader.type not in ("add", "mul", "sub", "div"):
        return None
    constant = model.layers[reader.inputs[reader.type in ("sub", "div") or reader.inputs[0] == product.name]]
    values = constant.weights["value"] if constant.type == "constant" else None
    if values is None or values.ndim > rank or values.size not in (1, len(ones)):
        return None
    if values.size != ((1,) * (rank - values.ndim) + values.shape)[axis]:
        return None
    each = ones * values.reshape(-1)
    return {"add": (ones, each), "sub": (ones, -each), "mul": (each, 0 * ones), "div": (1 / each, 0 * ones)}[
        reader.type
    ]


def fold(original: Model, shapes: Shapes) -> Model:
    """A product keeps its name. An output keeps the name that callers see."""
    outputs = [dict(output) for output in original.document["outputs"]]
    model = Model(original.document | {"outputs": outputs}, dict(original.layers))
    readers = model.readers()
    for name in [name for name, layer in model.layers.items() if layer.type in PRODUCTS]:
        while len(readers[name]) == 1 and name not in model.outputs:
            product, reader = model.layers[name], model.layers[readers[name][0].name]
            with np.errstate(all="ignore"):
                change = _scale_and_shift(model, product, reader, len(shapes[name]))
            if not change or not np.isfinite(change).all() or "precision" in product.attrs | reader.attrs:
                break
            weight, bias = product.weights["weight"], product.weights.get("bias", 0)
            weights = {"weight": weight * by_row(change[0], weight), "bias": bias * change[0] + change[1]}
            model.layers[name] = replace(product, weights={key: x.astype(np.float32) for key, x in weights.items()})
            _bypass(model, reader.name, name)
            readers[name] = readers[reader.name]
    return model.pruned()


def _bypass(model: Model, old: str, new: str) -> None:
    for name, layer in model.layers.items():
        if old in layer.inputs:
            model.layers[name] = replace(layer, inputs=tuple(new if x == old else x for x in layer.inputs))
    for output in model.document["outputs"]:
        if output["layer"] == old:
            output.update(layer=new, name=output.get("name", old))
