"""Makes the model in which some products multiply in 8 bits."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from .calibration import Statistics
from .grids import LARGEST, Array, best_step, by_row, decoded, encoded
from .model import Layer, Model
from .scheme import Scheme


def _weight_scales(products: Sequence[Layer], steps: Sequence[float], precision: str) -> list[Array]:
    """A scale for each filter. Products that are added get sums of one unit: the input's step times that scale."""
    peaks = [np.abs(x.weights["weight"]).reshape(len(x.weights["weight"]), -1).max(1) for x in products]
    peaks = [np.maximum(peak.astype(np.float64), 1e-12 * peak.max() or 1) for peak in peaks]
    units = np.max([peak * step for peak, step in zip(peaks, steps, strict=True)], 0) / LARGEST[precision]
    return [(units / step).astype(np.float32) for step in steps]


def _in_8_bits(product: Layer, scales: Array, mean: Array, precision: str) -> Layer:
    """The bias makes up for what the weights' rounding does to the mean input."""
    weight = product.weights["weight"]
    codes = encoded(weight / by_row(scales, weight), precision)
    lost = (weight - decoded(codes, scales)).reshape(*weight.shape[:2], -1).sum(2)
    bias = (product.weights.get("bias", 0) + lost @ mean).astype(np.float32)
    attrs = {key: value for key, value in product.attrs.items() if key != "backend"}  # the libraries get no 8 bits
    return replace(product, attrs=attrs, weights={"weight": codes, "weight_scale": scales, "bias": bias})


def quantized(scheme: Scheme, statistics: Statistics, chosen: Collection[str]) -> Model:
    layers = dict(scheme.model.layers)
    roundings: dict[str, Layer] = {}
    for group, kind in scheme.groups(chosen).items():
        step = best_step(np.sum([statistics.histograms[name] for name in group], 0), kind)
        for source in group:
            name = f"{source}.{kind}"
            while name in layers:
                name += "_"
            roundings[source] = Layer(name, "quantize", (source,), {"to": kind, "step": step})

    pairs = list(scheme.pairs(chosen))
    for names in [*pairs, *((name,) for name in chosen if not any(name in pair for pair in pairs))]:
        products = [layers[name] for name in names]
        steps = [roundings[min(scheme.sources(name))].attrs["step"] if len(names) > 1 else 1 for name in names]
        for product, scales in zip(products, _weight_scales(products, steps, scheme.precision), strict=True):
            # Layers that share weights go on sharing them, if they get one bias.
            sharers = [name for name in chosen if scheme.model.layers[name].weights is product.weights]
            mean = np.mean([statistics.means[name] for name in sharers], 0)
            layers[product.name] = _in_8_bits(product, scales, mean, scheme.precision)

    readers, result = scheme.rounded_readers(chosen), {}
    for name, layer in layers.items():
        inputs = tuple(roundings[x].name if x in roundings and name in readers else x for x in layer.inputs)
        result[name] = replace(layer, inputs=inputs)
        if name in roundings:
            result[roundings[name].name] = roundings[name]
    return Model(scheme.model.document | {"precision": scheme.precision}, result).in_fp16()
