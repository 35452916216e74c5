"""Which products can multiply in 8 bits, and where their inputs are rounded.

A tensor is rounded where it is made, so that the kernel which makes it can write 8 bits. Layers that only move values
then carry the rounded ones to the products.
"""

from collections.abc import Collection, Iterator
from math import prod

from .folding import Shapes
from .model import PRODUCTS, VIEWS, Layer, Model

FEWEST_INPUTS, FEWEST_OUTPUTS = 16, 8
_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hard_sigmoid", "softplus", "abs", "exp", "sqrt")


def usual_precision(model: Model, shapes: Shapes) -> str:
    """FP8 if dense layers over tokens do most of the work. Their inputs have outliers, which INT8 serves badly."""
    batch, work = prod(shapes[model.document["inputs"][0]["name"]][:1]), {"int8": 0, "fp8": 0}
    for name, layer in model.layers.items():
        if layer.type in PRODUCTS:
            on_tokens = layer.type == "dense" and prod(shapes[name][:-1]) > batch
            work["fp8" if on_tokens else "int8"] += prod(shapes[name]) * layer.weights["weight"][0].size
    return max(work, key=work.__getitem__)


def _only_moves(layer: Layer) -> bool:
    """Is each of its values one of its inputs'?"""
    if layer.type in ("pool2d", "resize"):
        return layer.attrs.get("mode", "nearest") in ("max", "nearest")
    return layer.type in (*VIEWS, "concat")


def _never_negative(layer: Layer, inputs_never_are: bool) -> bool:
    if layer.type == "activation":
        function = layer.attrs["function"]
        limits = (float(layer.attrs.get(key, default)) for key, default in (("min", "-inf"), ("max", "inf")))
        return function in _NEVER_NEGATIVE or (function == "clip" and min(limits) >= 0)
    if layer.type == "softmax":
        return not layer.attrs.get("log")
    mixes = layer.type in ("pool2d", "resize", "reduce", "pad", "add", "mul", "max", "min", "copy", "pixel_shuffle")
    signs = layer.attrs.get("mode") == "bicubic" or "log" in layer.attrs.get("function", "")
    return inputs_never_are and (mixes or _only_moves(layer)) and not signs and float(layer.attrs.get("value", 0)) >= 0


class Scheme:
    def __init__(self, model: Model, shapes: Shapes, whole: set[str], precision: str) -> None:
        """`whole` are the tensors that hold integers or truths."""
        self.model, self.shapes, self.precision, self.readers = model, shapes, precision, model.readers()
        layers = model.layers.values()
        self.unsigned: set[str] = set()
        self.given = model.constants() | whole  # never rounded, like the model's inputs in any arrangement
        for layer in layers:
            if _never_negative(layer, self.unsigned.issuperset(layer.data)):
                self.unsigned.add(layer.name)
            if layer.type in (*VIEWS, "copy", "input") and self.given.issuperset(layer.data):
                self.given.add(layer.name)
        self.products = [layer.name for layer in layers if self._suits(layer)]

        # These read no rounded tensor: they have a precision of their own, or move values into an output.
        self.exact = {layer.name for layer in layers if "precision" in layer.attrs}
        shown = set(model.outputs)
        self.carriers: set[str] = set()
        for layer in reversed(layers):
            if layer.name in shown and (_only_moves(layer) or layer.type == "copy"):
                self.exact.add(layer.name)
                shown.update(layer.data)
            if self._carries(layer):
                self.carriers.add(layer.name)

    def _suits(self, layer: Layer) -> bool:
        if layer.type not in (PRODUCTS if self.precision == "int8" else ["dense"]) or "precision" in layer.attrs:
            return False
        outputs, inputs = layer.weights["weight"].shape[:2]
        narrow = inputs < FEWEST_INPUTS or outputs < FEWEST_OUTPUTS or layer.attrs.get("groups", 1) > 1
        return not narrow and layer.inputs[0] not in self.given and not self._gates(layer)

    def _gates(self, layer: Layer) -> bool:
        """Does it turn one pooled pixel into factors for a larger tensor, as in squeeze-and-excite?"""
        shape = self.shapes[layer.name]
        if prod(shape[2:]) > 1:
            return False
        while len(self.readers[layer.name]) == 1 and layer.type in (*PRODUCTS, *VIEWS, "activation"):
            layer = self.readers[layer.name][0]
        return layer.type == "mul" and prod(self.shapes[layer.name][2:]) > 1

    def _carries(self, layer: Layer) -> bool:
        """Does it take values that are rounded already to its readers? They have been asked before it."""
        if not _only_moves(layer) or layer.name in self.exact or self.given.intersection(layer.data):
            return False
        if self.precision == "fp8":
            onward = all(x.name in self.products or x.name in self.carriers for x in self.readers[layer.name])
            return layer.type in ("reshape", "flatten", "permute") and onward
        maker = source = self.model.layers[layer.data[0]]
        while maker.type == "activation":
            maker = self.model.layers[maker.inputs[0]]
        ends_stem = layer.type == "pool2d" and maker.type == "conv2d" and maker.name not in self.products
        return not (ends_stem and len(self.readers[source.name]) == 1)

    def path(self, product: str) -> set[str]:
        """The tensors that are rounded for a product, and the layers that carry them to it."""
        found, waiting = set(), list(self.model.layers[product].inputs)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self.model.layers[name].data if name in self.carriers else ()
        return found

    def sources(self, product: str) -> set[str]:
        return self.path(product) - self.carriers

    def pairs(self, chosen: Collection[str]) -> Iterator[tuple[str, ...]]:
        """Convolutions that are added, as a block's last and its shortcut are. They can share one integer sum."""
        for layer in self.model.layers.values():
            sides = [x for x in layer.inputs if x in chosen and self.model.layers[x].type == "conv2d"]
            alone = [x for x in sides if len(self.readers[x]) == 1 and x not in self.model.outputs]
            if layer.type == "add" and len(alone) == 2 and self.shapes[alone[0]] == self.shapes[alone[1]]:
                yield layer.inputs

    def groups(self, chosen: Collection[str]) -> dict[frozenset[str], str]:
        """The tensors that must share a step, since a concat joins them, and the type of each such group."""
        group_of: dict[str, frozenset[str]] = {}
        for product in chosen:
            joined = frozenset[str]().union(*(group_of.get(name, {name}) for name in self.sources(product)))
            group_of |= dict.fromkeys(joined, joined)
        unsigned = {group for group in group_of.values() if self.precision == "int8" and group <= self.unsigned}
        alike = [{group_of[min(self.sources(product))] for product in pair} for pair in self.pairs(chosen)]
        while mixed := next((groups for groups in alike if groups & unsigned and groups - unsigned), None):
            unsigned -= mixed
        return {group: "uint8" if group in unsigned else self.precision for group in group_of.values()}

    def rounded_readers(self, chosen: Collection[str]) -> set[str]:
        """The layers that read a tensor's rounded form, where it has one. FP8 is too coarse for a residual stream."""
        if self.precision == "int8":
            return self.model.layers.keys() - self.exact
        return {*chosen, *(name for product in chosen for name in self.path(product) & self.carriers)}
