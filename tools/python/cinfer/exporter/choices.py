"""Checks a model that ranks or rounds, where a near tie may go the other way and change all that follows."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cinfer

from .graph import FLOAT, Array, Graph, Layer
from .tracing import FrontEnd
from .writer import write_model

_RANKINGS = ("argmax", "top_k")


def _chooses(layer: Layer) -> bool:
    return layer.type in _RANKINGS or (
        layer.type in ("compare", "cast") and layer.dtype != FLOAT and any(x.dtype == FLOAT for x in layer.inputs)
    )


def _as_good(layer: Layer, scores: Array, ours: Array, theirs: Array, tolerance: float) -> bool:
    """Do the two choices differ only where rounding can explain it?"""
    if layer.type not in _RANKINGS:
        return bool(np.count_nonzero(ours != theirs) <= 1 + 10 * tolerance * ours.size)
    axis = layer.attrs["axis"]
    a, b = (
        np.take_along_axis(scores, x if x.ndim == scores.ndim else np.expand_dims(x, axis), axis)
        for x in (ours, theirs)
    )
    if scores.dtype != FLOAT:
        return np.array_equal(a, b)
    size = np.sqrt(np.mean(np.nan_to_num(a, posinf=0, neginf=0).astype(np.float64) ** 2))
    return np.allclose(a, b, 10 * tolerance, 10 * tolerance * size, equal_nan=True)


def with_the_sources_choices(
    source: FrontEnd, graph: Graph, path: Path, inputs: Sequence[Array], size_of: Callable[[Any], int], tolerance: float
) -> list[Array] | None:
    """The model's outputs when it goes on from the source's choices. None if it has none, or its own are worse."""
    layers = {name: layer for name, layer in graph.witnessed().items() if _chooses(layer) and layer.follows is None}
    theirs: dict[Layer, Array] = {}

    def see(name: str, values: Array) -> None:
        view = graph.witnesses[layers[name]][1]
        factors = values.reshape([size_of(view.sizes[factor]) for factor in view.order]).transpose(
            np.argsort(view.order)
        )
        theirs[view.base] = factors.reshape([size_of(size) for size in view.base.shape]).astype(view.base.dtype)

    if not layers:
        return None
    source.observe(inputs, layers, see)
    # Each choice becomes an input under the layer's name, and the layer an output beside its scores.
    model = json.loads(path.read_text(encoding="utf-8"))
    entries = {entry["name"]: entry for entry in model["layers"]}
    for layer in graph.layers:
        entries[layer.name]["inputs"] = [x.name for x in layer.inputs]
    model["outputs"] = [{"layer": layer.name} for layer in graph.outputs]
    for layer, values in theirs.items():
        entries[layer.name]["name"] += " (own)"
        model["inputs"].append({"name": layer.name, "shape": list(values.shape), "dtype": values.dtype.name})
        model["outputs"] += [{"layer": layer.inputs[0].name}, {"layer": entries[layer.name]["name"]}]
    write_model(guided := path.with_suffix(".guided"), model)
    results = cinfer.load(guided, device="cpu")(*inputs, *theirs.values())
    outputs, own = results[: len(graph.outputs)], results[len(graph.outputs) :]
    pairs = zip(theirs.items(), own[::2], own[1::2], strict=True)
    fair = all(_as_good(layer, scores, ours, values, tolerance) for (layer, values), scores, ours in pairs)
    return list(outputs) if fair else None
