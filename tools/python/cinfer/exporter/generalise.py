"""Makes one graph that serves many input shapes.

A front end traces at concrete shapes, where all arithmetic on sizes is constant. Two such traces have the same layers
if the model is general, and differ only in attributes such as a reshape's sizes. Those are rewritten here in terms of
the sizes of other tensors.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .errors import ExportError, ShapeError
from .graph import Graph, Layer
from .shapes import BINARY_TYPES, Shape, same_padding
from .tracing import FrontEnd

# A batch of 1 is no good for tracing: its axis can't be told from any other of size 1.
FIRST_BATCH, SECOND_BATCH = 2, 3
# What is added to the height and width. The first leaves an odd size after each halving, for one side at least.
ODD_GROWTH, EVEN_GROWTH = (33, 63), (64, 128)


class _Specific(ExportError):
    """The traces differ in a way that no attribute can express."""


class _Differs(_Specific):
    """They have the same layers, but other constants."""


@dataclass
class General:
    graph: Graph
    open_batch: bool = False
    other_size: list[Shape] | None = None  # input shapes of another image size that the graph serves
    notice: str = ""  # why the batch is fixed


def _describe(layer: Layer) -> str:
    return ".".join(filter(None, (layer.origin.module, layer.origin.operation)))


class _Merger:
    def __init__(self, first: Graph, second: Graph) -> None:
        self.first, self.second = first, second
        self.graph = Graph(inputs=first.inputs)
        self.merged = dict(zip(first.inputs, first.inputs, strict=True))
        # The sizes of each merged layer's axes, in the two traces.
        self.sizes = {a: self._sizes(a, b) for a, b in zip(first.inputs, second.inputs, strict=True)}

    @staticmethod
    def _sizes(a: Layer, b: Layer) -> list[tuple[int, int]]:
        return list(zip(a.shape, b.shape, strict=True))

    def merge(self) -> Graph:
        twins = dict(zip(self.first.inputs + self.first.layers, self.second.inputs + self.second.layers, strict=False))
        for a in self.first.layers:
            b = twins.get(a)
            if not b or (a.type, len(a.shape), [twins[x] for x in a.inputs]) != (b.type, len(b.shape), b.inputs):
                raise _Specific(f'its operations change with it, at "{_describe(a)}"')
            layer = replace(a, inputs=[self.merged[source] for source in a.inputs], attrs=dict(a.attrs))
            if a.type == "constant":
                layer = self._constant(layer, a, b)
            elif not self._attributes(layer, a, b) or not _same_weights(a, b):
                raise _Specific(f'"{_describe(a)}" depends on it')
            self.merged[a] = self._append(layer, self._sizes(a, b))
        if [twins[layer] for layer in self.first.outputs] != self.second.outputs:
            raise _Specific("its outputs change with it")
        self.graph.outputs = [self.merged[layer] for layer in self.first.outputs]
        self.graph.witnesses = {
            new: self.first.witnesses[a] for a, new in self.merged.items() if a in self.first.witnesses
        }
        self._drop_needless_expands()
        return self.graph

    def _append(self, layer: Layer, sizes: list[tuple[int, int]]) -> Layer:
        self.graph.layers.append(layer)
        self.sizes[layer] = sizes
        return layer

    def _attributes(self, layer: Layer, a: Layer, b: Layer) -> bool:
        if _pools_whole_image(a) and _pools_whole_image(b):
            layer.attrs = {"mode": a.attrs["mode"], "output_size": [1, 1]}
            return True
        changed = {key for key in a.attrs.keys() | b.attrs.keys() if a.attrs.get(key) != b.attrs.get(key)}
        if not changed:
            return True
        if changed == {"shape"}:
            return self._copy_sizes(layer, self._sizes(a, b))
        if changed == {"size"}:
            return self._resize(layer, self._sizes(a, b)[2:])
        if changed <= {"start", "stop"} and None not in [x.attrs[key] for x in (a, b) for key in changed]:
            from_end = [{key: x.attrs[key] - x.inputs[0].shape[x.attrs["axis"]] for key in changed} for x in (a, b)]
            layer.attrs.update(from_end[0])
            return from_end[0] == from_end[1] and max(from_end[0].values()) < 0
        if changed == {"padding"} and layer.type == "conv2d":
            layer.attrs.update(padding=[0] * 4, same="upper")
            return all(x.attrs["padding"] == same_padding(x.attrs, x.inputs[0].shape[2:]) for x in (a, b))
        return False

    def _lenders(self) -> Iterator[Layer]:
        """Tensors to take sizes from. An input or the latest result costs least to keep alive."""
        yield from self.graph.inputs
        yield from reversed(self.graph.layers)

    def _copy_sizes(self, layer: Layer, sizes: list[tuple[int, int]]) -> bool:
        varying = [axis for axis, (first, second) in enumerate(sizes) if first != second]
        for lender in (layer.inputs[0], *self._lenders()):
            offered = self.sizes[lender]
            copies = {
                axis: axis if offered[axis : axis + 1] == [sizes[axis]] else offered.index(sizes[axis])
                for axis in varying
                if sizes[axis] in offered
            }
            if len(varying) - len(copies) <= (layer.type == "reshape"):
                layer.attrs["shape"] = [
                    0 if i in copies else -1 if i in varying else n for i, (n, _) in enumerate(sizes)
                ]
                if list(copies) != list(copies.values()):
                    layer.attrs["copy_axes"] = list(copies.values())
                if lender is not layer.inputs[0] or (layer.type == "expand" and copies):
                    layer.inputs.append(lender)
                return True
        return False

    def _resize(self, layer: Layer, sizes: list[tuple[int, int]]) -> bool:
        del layer.attrs["size"]
        if like := next((x for x in self._lenders() if len(x.shape) == 4 and self.sizes[x][2:] == sizes), None):
            layer.inputs.append(like)
            return True
        scales = np.divide(sizes, self.sizes[layer.inputs[0]][2:])
        layer.attrs["scale"] = scales[:, 0].tolist()
        return bool((scales == np.floor(scales[:, :1])).all())

    def _constant(self, layer: Layer, a: Layer, b: Layer) -> Layer:
        """A constant that repeats along the axes that vary is stored once, and expanded."""
        sizes = self._sizes(a, b)
        kept = tuple(slice(None) if first == second else slice(1) for first, second in sizes)
        values = a.weights["value"][(*kept, ...)]
        # Rows that were folded separately may differ by rounding.
        tolerance = 1e-5 * np.abs(values[np.isfinite(values)]).clip(max=1e4).max(initial=0)
        if not all(np.allclose(x.weights["value"], values, rtol=1e-5, atol=tolerance, equal_nan=True) for x in (a, b)):
            raise _Differs(f'a constant of "{_describe(a)}" depends on it')
        if a.shape == b.shape:
            return layer
        stored = replace(layer, attrs={"shape": list(values.shape)}, weights={"value": values}, shape=values.shape)
        expand = replace(layer, type="expand", inputs=[self._append(stored, self._sizes(stored, stored))], weights={})
        if not self._copy_sizes(expand, sizes):
            raise _Specific(f'the shape of a constant of "{_describe(a)}" depends on it')
        return expand

    def _drop_needless_expands(self) -> None:
        for layer in self.graph.layers:
            for side, source in enumerate(layer.inputs if layer.type in BINARY_TYPES else ()):
                other = layer.inputs[1 - side]
                if source.type == "expand" and self.sizes[other] == self.sizes[layer]:
                    layer.inputs[side] = source.inputs[0]
        self.graph.prune()


def _pools_whole_image(layer: Layer) -> bool:
    covers = layer.type == "pool2d" and tuple(layer.attrs.get("kernel", ())) == layer.inputs[0].shape[2:]
    return covers and not any(layer.attrs["padding"]) and "same" not in layer.attrs


def _same_weights(a: Layer, b: Layer) -> bool:
    return a.weights.keys() == b.weights.keys() and all(
        values.__array_interface__ == b.weights[key].__array_interface__
        or np.array_equal(values, b.weights[key], equal_nan=True)
        for key, values in a.weights.items()
    )


def shapes_for(source: FrontEnd, batch: int | None, growth: tuple[int, int] = (0, 0)) -> list[Shape]:
    shapes = []
    for example, open_batch, open_size in zip(source.examples, source.open_batch, source.open_size, strict=True):
        shape = (batch, *example.shape[1:]) if batch and open_batch else example.shape
        shapes.append((*shape[:2], shape[2] + growth[0], shape[3] + growth[1]) if open_size else shape)
    return shapes


def _accepts(graph: Graph, shapes: list[Shape]) -> bool:
    try:
        graph.shapes_at(shapes)
    except ShapeError:
        return False
    return True


def _open_size(source: FrontEnd, first: Graph) -> General | None:
    odd, even = (shapes_for(source, SECOND_BATCH, growth) for growth in (ODD_GROWTH, EVEN_GROWTH))
    source_accepts_odd = False
    for shapes in (odd, even):
        try:
            second = source.trace(shapes)
            source_accepts_odd |= shapes is odd
            graph = _Merger(first, second).merge()
        except _Differs:
            break
        except ExportError:
            continue
        # If the source treats odd sizes in a way of its own, as a U-Net that pads does, ours must refuse them.
        if shapes is odd or not (source_accepts_odd and _accepts(graph, odd)):
            return General(graph, True, shapes)
    return None


def generalise(source: FrontEnd) -> General:
    """The graph for every batch and image size, failing that for every batch, and failing that for the example."""
    notice = ""
    if any(source.open_batch):
        try:
            first = source.trace(shapes_for(source, FIRST_BATCH))
            if any(source.open_size) and (general := _open_size(source, first)):
                return general
            return General(_Merger(first, source.trace(shapes_for(source, SECOND_BATCH))).merge(), True)
        except (_Specific, ShapeError) as error:
            notice = f"the batch size is fixed, because {str(error).splitlines()[0]}"
    return General(source.trace(shapes_for(source, None)), notice=notice)
