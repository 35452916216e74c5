"""Gives a wider precision to the layers that 16 bits don't suit.

A layer reads and writes the type of its precision, and a view has its source's. So a tensor is wide only if the layer
that makes it is, and it stays so only for the readers that are wide too. The planner converts at the borders.
"""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from .graph import FLOAT, PRODUCTS, VIEW_TYPES, Array, Graph, Layer
from .samples import inputs_like
from .shapes import BINARY_TYPES
from .sizes import hint
from .tracing import FrontEnd
from .writer import FP16_MAX

# "Well inside fp16's range": other images may give values eight times as large, and no layer is all subnormal.
LARGEST, SMALLEST = FP16_MAX / 8, 2.0**-14


def _maker(layer: Layer) -> Layer:
    """The layer that stores what this one shows."""
    while layer.type in VIEW_TYPES:
        layer = layer.inputs[0]
    return layer


def _operands(layer: Layer) -> list[Layer]:
    """An attention mask is left out: any value far below zero serves it as well as another. So are integers."""
    return [x for x in (layer.inputs[:3] if layer.type == "attention" else layer.inputs) if x.dtype == FLOAT]


def _largest_weight(layer: Layer) -> float:
    weights = layer.weights if layer.dtype == FLOAT else {}
    if layer.type == "batch_norm":  # it is folded into the layer before
        scale = np.abs(weights.get("weight", 1)) / np.sqrt(weights["running_var"] + layer.attrs["eps"])
        kernels = layer.inputs[0].weights.get("weight") if layer.inputs[0].type in ("conv2d", "dense") else None
        rows = 1 if kernels is None or len(kernels) != len(scale) else np.abs(kernels).reshape(len(scale), -1).max(1)
        return float(np.max(scale * rows))
    return max((float(np.abs(values).max()) for values in weights.values()), default=0)


def _peak(layer: Layer, values: Array) -> float:
    """Padding with an infinity, as before a max pool, is the same in every precision."""
    if layer.dtype != FLOAT:
        return 0
    if layer.type == "pad" and np.isinf(filler := float(layer.attrs["value"])):
        values = np.where(values == filler, 0, values)
    return float(np.abs(values).max())


def _peaks(source: FrontEnd, graph: Graph) -> dict[Layer, float]:
    """Each layer's largest value on the example. The source doesn't show the steps within one of its operations."""
    inputs = inputs_like(source.examples, [hint(layer.shape) for layer in graph.inputs])
    layers = graph.witnessed()
    peaks = {layer: _peak(layer, x) for layer, x in zip(graph.inputs, inputs, strict=True)}
    source.observe(inputs, layers, lambda name, values: peaks.update({layers[name]: _peak(layers[name], values)}))
    for layer in graph.layers:
        if layer.type == "constant":
            peaks[layer] = _largest_weight(layer)
        elif layer not in peaks:
            peak = max((peaks[x] for x in _operands(layer)), default=0)
            peaks[layer] = peak * peak if layer.type == "mul" and layer.inputs[0] is layer.inputs[1] else peak
    return peaks


def _out_of_range(source: FrontEnd, graph: Graph) -> dict[Layer, str]:
    """The layers that hold, make or read values which fp16 can't, each with the reason."""
    peaks = _peaks(source, graph)
    unfit: dict[Layer, str] = {}  # the tensors
    reasons: dict[Layer, str] = {}
    operands = set(graph.outputs)
    for layer in reversed(graph.layers):
        if layer in operands or layer.type not in (*VIEW_TYPES, "where"):  # which may only pass a mask on
            operands.update(_operands(layer))
    for layer in graph.inputs + graph.layers:
        inherited = next((unfit[x] for x in _operands(layer) if x in unfit), None)
        # These are often faint where nothing is lost by it.
        may_be_faint = layer.type in (*VIEW_TYPES, "activation", "softmax", "constant") and not inherited
        peak = peaks[layer]
        if layer in operands and (not peak <= LARGEST or (0 < peak < SMALLEST and not may_be_faint)):
            unfit[layer] = f'the largest value of "{layer.name}" is {peak:.3g}'
            reasons.setdefault(_maker(layer), unfit[layer])
        if layer.type != "constant" and not (largest := _largest_weight(layer)) <= LARGEST:
            reasons[layer] = f'a weight of "{layer.name}" reaches {largest:.3g}'
        if inherited and layer.type not in VIEW_TYPES and layer.dtype == FLOAT:
            reasons.setdefault(layer, inherited)
    return reasons


def _with_their_chains(graph: Graph, layers: Collection[Layer]) -> set[Layer]:
    """A product, its batch norm and its activation run as one step only if they have one precision."""
    readers = defaultdict(list)
    for layer in graph.layers:
        for x in layer.inputs:
            readers[x].append(layer)
    chains = {layer: [layer] for layer in layers}
    for layer in graph.layers:
        if layer.type in (*PRODUCTS, "batch_norm") and len(chains.get(layer, ())) < 2:
            chain = [layer]
            for kind in ("batch_norm", "activation"):
                if [reader.type for reader in readers[chain[-1]]] == [kind]:
                    chain += readers[chain[-1]]
            chains.update(dict.fromkeys(chain, chain))
    return {member for layer in layers for member in chains[layer]}


def _kept_by_the_source(graph: Graph) -> set[Layer]:
    """Every layer computes in fp32, so one whose operands and result the source rounds needs nothing."""
    kept = {_maker(layer) for layer in graph.outputs if _maker(layer).in_fp32}
    for layer in graph.layers:
        if layer.in_fp32 and layer.type not in VIEW_TYPES:
            makers = [x for x in map(_maker, layer.inputs) if x.in_fp32 and x.type != "constant"]
            kept.update(makers and [layer, *makers])
    return kept


def _with_coordinates(graph: Graph) -> set[Layer]:
    """The layers that work out a grid or an index element by element, and those that pass an index on as a float."""
    moving = (*VIEW_TYPES, "concat", "copy", "flip", "gather", "gather_elements", "where")
    pointwise = (*moving, *BINARY_TYPES, "activation", "cast", "constant", "cumsum")
    leading: set[Layer] = set()
    for layer in reversed(graph.layers):
        if layer.type == "grid_sample":
            leading.add(layer.inputs[1])
        elif layer.type == "compare":
            leading.update(x for x in layer.inputs if _maker(x).type == "constant")
        elif (
            layer.type == "affine_grid"
            or (layer.type == "cast" and layer.dtype.kind in "iu")
            or (layer in leading and layer.type in pointwise)
        ):
            leading.update(_operands(layer))
    found = {layer for layer in leading if layer.type in pointwise}
    passing: set[Layer] = set()  # they hold nothing but such numbers, or move them
    for layer in graph.layers:
        computed = [x for x in _operands(layer) if x.follows is None]
        if layer.type == "affine_grid" or (layer.type == "cast" and layer.inputs[0].dtype.kind == "i"):
            passing.add(layer)
        elif layer.type in pointwise and passing.intersection(computed):
            (passing if layer.type in moving or passing.issuperset(computed) else found).add(layer)
    return {layer for layer in found | passing if layer.dtype == FLOAT and layer.type not in VIEW_TYPES}


def _assign(graph: Graph, layers: Collection[Layer], precision: str) -> list[Layer]:
    """Returns those that had no precision yet. Their constants get it too, as do the views that convert an input."""
    wide = [layer for layer in graph.layers if layer in layers and "precision" not in layer.attrs]
    for layer in wide:
        layer.attrs["precision"] = precision
        for x in layer.inputs:
            while x.type in VIEW_TYPES and x.inputs[0].type != "input":
                x = x.inputs[0]
            if x.type in (*VIEW_TYPES, "constant") and x.dtype == FLOAT:
                x.attrs.setdefault("precision", precision)
    return wide


def _share(graph: Graph, layers: Collection[Layer]) -> str:
    return f"{len(layers)} of {len(graph.layers)} layers {'is' if len(layers) == 1 else 'are'}"


def widen(source: FrontEnd, graph: Graph, by_range: bool) -> list[str]:
    """Sets the precision of the layers that the source keeps in fp32, of coordinates, and of those at risk.

    Returns the notices.
    """
    notices = []
    if kept := _assign(graph, _kept_by_the_source(graph), "fp32"):
        notices.append(f'{_share(graph, kept)} in fp32, as in the original; the first is "{kept[0].name}"')
    _assign(graph, _with_coordinates(graph), "fp32")
    reasons = _out_of_range(source, graph) if by_range else {}
    # tf32 has the range of fp32, and its products run on tensor cores.
    if wide := _assign(graph, _with_their_chains(graph, reasons), "tf32"):
        reason = next((reasons[layer] for layer in wide if layer in reasons), next(iter(reasons.values())))
        notices.append(f"{_share(graph, wide)} in tf32, because {reason}")
    return notices
