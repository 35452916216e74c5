"""What a front end provides, and the steps that both take after each operation and at the end."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from .errors import ExportError, Unsupported
from .graph import VIEW_TYPES, Array, Graph, Layer, Origin
from .patterns import recognise
from .shapes import Shape
from .sizes import Scope
from .views import Value, View
from .whole import typed_layer

BATCH = "batch"


class FrontEnd(Protocol):
    examples: list[Array]
    half: bool  # the source itself computes in fp16
    size_names: list[list[str | None]]  # for each input and axis, the name of a size that may be open
    output_names: list[str]  # the source's own, or empty strings; known after a trace

    def trace(self, scope: Scope, shapes: Sequence[Shape]) -> Graph:
        """Raises ShapeError if the source doesn't accept such inputs, or SizeNeeded."""

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The source's own outputs."""

    def observe(self, inputs: Sequence[Array], names: Collection[str], see: Callable[[str, Array], None]) -> None:
        """Shows the source's own values for those witnesses of the latest graph."""


def input_shapes(source: FrontEnd, scope: Scope, fixed: Collection[str], like: Sequence[Array] = ()) -> list[Shape]:
    """The shapes of the examples, or of other inputs, with a symbol for each size that is open."""
    return [
        tuple(
            scope.symbol(name, size) if name and name not in fixed else size
            for name, size in zip(names, x.shape, strict=True)
        )
        for names, x in zip(source.size_names, like or source.examples, strict=True)
    ]


def settle(graph: Graph, result: Any, name: str) -> Any:
    """Takes the result of the source's operation `name`."""
    if isinstance(result, View):
        result = recognise(graph, result)
    if isinstance(result, View):
        graph.witnesses.setdefault(result.base, (name, result))
        return replace(result, origin=result.origin or graph.origin)
    return result


def finish(graph: Graph, outputs: Sequence[Value]) -> Graph:
    graph.origin = Origin("", "output")
    for output in outputs:
        try:
            layer = typed_layer(graph, output)
        except Unsupported as error:
            raise ExportError(f"an output needs {error}") from None
        graph.outputs.append(graph.emit("copy", [layer]) if layer in graph.inputs + graph.outputs else layer)
    graph.prune()
    for layer in [layer for layer in graph.layers if layer.type == "attention"]:
        _pack_projections(graph, layer)
    return graph


def _pack_projections(graph: Graph, attention: Layer) -> None:
    """Makes one dense layer of those that compute q, k and v from the same input."""
    sharing: dict[Layer, list[Layer]] = defaultdict(list)
    for layer in attention.inputs[:3]:
        while layer.type in VIEW_TYPES:
            layer = layer.inputs[0]
        if layer.type == "dense" and layer not in sharing[layer.inputs[0]]:
            sharing[layer.inputs[0]].append(layer)
    for source, parts in sharing.items():
        if len(parts) < 2:
            continue
        weights = {"weight": np.concatenate([part.weights["weight"] for part in parts])}
        if any("bias" in part.weights for part in parts):
            biases = [part.weights.get("bias", np.zeros(part.shape[-1], np.float32)) for part in parts]
            weights["bias"] = np.concatenate(biases)
        parent = os.path.commonprefix([part.origin.module for part in parts]).rpartition(".")[0]
        features = len(weights["weight"])
        shape = (*source.shape[:-1], features)
        packed = Layer("dense", [source], {"out_features": features}, weights, shape, Origin(parent, "qkv"))
        packed.in_fp32 = any(part.in_fp32 for part in parts)
        graph.layers.insert(min(map(graph.layers.index, parts)), packed)
        start = 0
        for part in parts:
            part.type, part.inputs, part.weights = "slice", [packed], {}
            part.attrs = {"axis": len(shape) - 1, "start": start, "stop": start + part.shape[-1], "step": 1}
            start += part.shape[-1]


def name_layers(graph: Graph) -> None:
    """A module's one layer gets the module's path, and any other `module.operation`. Repeats get _1, _2."""
    helpers = (*VIEW_TYPES, "constant", "range")
    operations: dict[str, set[str]] = defaultdict(set)
    for layer in graph.layers:
        if layer.type not in helpers:
            operations[layer.origin.module].add(layer.origin.operation)
    taken = {layer.name for layer in graph.inputs}
    repeats: Counter[str] = Counter()
    for layer in graph.layers:
        module, operation, leaf = layer.origin.module, layer.origin.operation, layer.origin.leaf
        if layer.type in helpers:
            alone = leaf and not operations[module] and bool(layer.inputs)
            operation = "" if alone else layer.type
        elif leaf and len(operations[module]) == 1:
            operation = ""
        elif layer.type == "activation" and operation in ("mul", "div"):
            operation = layer.attrs["function"]
        stem = layer.name = ".".join(filter(None, (module, operation))) or layer.type
        while layer.name in taken:
            repeats[stem] += 1
            layer.name = f"{stem}_{repeats[stem]}"
        taken.add(layer.name)
