"""A model's layers as a front end traces them. Their sizes may be formulas."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .errors import Unsupported
from .shapes import Shape, result_shape
from .sizes import Scope, hint, names_in, pinned

if TYPE_CHECKING:
    from .views import Value, View

Array = NDArray[Any]
DType = np.dtype[Any]

MAX_RANK = 8
REARRANGEMENTS = ("reshape", "flatten", "permute")
VIEW_TYPES = (*REARRANGEMENTS, "slice", "expand", "unfold")
PRODUCTS = ("conv2d", "conv_transpose2d", "dense")
FLOAT, BOOL, INDEX = np.dtype(np.float32), np.dtype(bool), np.dtype(np.int64)
# Their results have the type of the input that they move.
_MOVERS = (*VIEW_TYPES, "concat", "copy", "flip", "gather", "gather_elements")
# The other layers that can read integers or booleans, each with the type of its result.
_TYPE_RULES: dict[str, Callable[..., DType]] = {
    **dict.fromkeys(("argmax", "top_k"), lambda *_: INDEX),
    "cast": lambda attrs, _: FLOAT if attrs["to"] == "float" else np.dtype(attrs["to"]),
    "compare": lambda *_: BOOL,
    "cumsum": lambda _, x: FLOAT if x == FLOAT else INDEX,
    "integer": lambda _, a, b: np.promote_types(a, b),
    "where": lambda _, mask, a, b: a,
}
# The attributes that the model file lets be formulas.
_FORMULAS = {
    "affine_grid": ("size",),
    "conv2d": ("padding",),
    "expand": ("shape",),
    "pad": ("before", "after"),
    "pool2d": ("kernel", "stride", "padding", "output_size"),
    "range": ("shape", "start", "step"),
    "reshape": ("shape",),
    "resize": ("size", "step"),
    "slice": ("start", "stop", "step"),
    "top_k": ("k",),
}


def layer_type(dtype: DType) -> DType:
    """The type that layers give to a tensor of the source."""
    if dtype.kind != "f" and dtype.name not in ("bool", "uint8", "int32", "int64"):
        raise Unsupported(f"a tensor of {dtype}")
    return FLOAT if dtype.kind == "f" else dtype


@dataclass(frozen=True)
class Origin:
    """The operation of the source model that a layer comes from."""

    module: str = ""
    operation: str = ""  # empty if `module` is known to name this very operation
    leaf: bool = False  # the module holds no other modules


@dataclass(eq=False)
class Layer:
    type: str
    inputs: list[Layer]
    attrs: dict[str, Any]
    weights: dict[str, Array]
    shape: Shape
    origin: Origin
    name: str = ""
    follows: frozenset[str] | None = None  # the open sizes that decide its values, if no input's values do
    in_fp32: bool = False  # the source computes it in fp32 even when the rest is narrower
    dtype: DType = FLOAT  # which stands for floats of any precision


@dataclass
class Graph:
    scope: Scope
    inputs: list[Layer] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    outputs: list[Layer] = field(default_factory=list)
    origin: Origin = Origin()  # of the layers that are emitted next
    many_sizes: bool = False  # it is worth computing masks and grids in each run, to keep the sizes open
    # The view that each rearranging layer was made for.
    views: dict[Layer, View] = field(default_factory=dict)
    # The source's own name for a layer's values, and how the source arranges them.
    witnesses: dict[Layer, tuple[str, View]] = field(default_factory=dict)
    # For each boolean mask of attention, what it adds to the scores, and which queries see any key.
    masks: dict[View, tuple[Value, Value]] = field(default_factory=dict)
    _shared: dict[tuple[Layer, str, str], Layer] = field(default_factory=dict)

    @property
    def batch(self) -> Any:
        return self.inputs[0].shape[0] if self.inputs[0].shape else 1

    @property
    def quantized(self) -> str | None:
        """The precision of 8 bits that its quantize layers call for."""
        types = {layer.attrs["to"] for layer in self.layers if layer.type == "quantize"}
        return "fp8" if "fp8" in types else "int8" if types else None

    def add_input(self, name: str, shape: Shape, dtype: DType) -> Layer:
        self.many_sizes |= dtype.kind == "i" and not self.inputs  # tokens come in any number
        self.inputs.append(Layer("input", [], {}, {}, shape, Origin(name), name, dtype=layer_type(dtype)))
        return self.inputs[-1]

    def emit(
        self, kind: str, inputs: list[Layer], weights: dict[str, Array | None] | None = None, /, **attrs: Any
    ) -> Layer:
        """Appends a layer. Weights that are None are left out, and equal views of one layer are made once.

        A layer that takes only floats gets casts of its other inputs.
        """
        if kind not in (*_MOVERS, *_TYPE_RULES):
            inputs = [self.cast(source, FLOAT) for source in inputs]
        attrs = {key: value if key in _FORMULAS.get(kind, ()) else pinned(value) for key, value in attrs.items()}
        shape = result_shape(kind, attrs, [layer.shape for layer in inputs])
        if 0 in hint(shape):
            raise Unsupported("an empty tensor")
        if len(shape) > MAX_RANK:
            raise Unsupported(f"more than {MAX_RANK} axes")
        present = {key: np.asarray(value, np.float32) for key, value in (weights or {}).items() if value is not None}
        layer = Layer(kind, inputs, attrs, present, shape, self.origin)
        if kind in _TYPE_RULES:
            layer.dtype = _TYPE_RULES[kind](attrs, *(source.dtype for source in inputs))
        elif kind in _MOVERS:
            layer.dtype = inputs[0].dtype
        if all(source.follows is not None for source in inputs):
            layer.follows = names_in(attrs).union(*(source.follows or () for source in inputs))
        if kind in (*VIEW_TYPES, "cast"):
            shared = self._shared.setdefault((inputs[0], kind, repr(attrs)), layer)
            if shared is not layer:
                return shared
        self.layers.append(layer)
        return layer

    def constant(self, values: Array, dtype: DType) -> Layer:
        layer = self.emit("constant", [], shape=list(values.shape))
        layer.weights["value"], layer.dtype = np.asarray(values, dtype), dtype
        return layer

    def cast(self, layer: Layer, dtype: DType) -> Layer:
        """A constant stays one, as does a constant that is repeated."""
        if layer.dtype == dtype or layer.type == "missing":
            return layer
        if layer.type == "constant":
            return self.constant(layer.weights["value"], dtype)
        if layer.type == "expand":
            return self.emit("expand", [self.cast(layer.inputs[0], dtype)], **layer.attrs)
        return self.emit("cast", [layer], to="float" if dtype == FLOAT else dtype.name)

    def witnessed(self) -> dict[str, Layer]:
        return {self.witnesses[layer][0]: layer for layer in self.layers if layer in self.witnesses}

    def prune(self) -> None:
        """Drops the layers that no output needs."""
        needed = set(self.outputs)
        for layer in reversed(self.layers):
            if layer in needed:
                needed.update(layer.inputs)
        self.layers = [layer for layer in self.layers if layer in needed]
