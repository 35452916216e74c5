"""Integers and booleans.

Those that only sizes decide are floats in the graph, until they meet one that depends on an input.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from .graph import BOOL, FLOAT, INDEX, DType, Graph, Layer, layer_type
from .sizes import Formula, is_whole
from .views import Value, View, layer_of


def type_of(x: Any) -> DType:
    """Of a value or a number."""
    if isinstance(x, View):
        return x.base.dtype
    if isinstance(x, Formula):
        return INDEX if is_whole(x) else FLOAT
    dtype = np.asarray(x).dtype
    return FLOAT if dtype.kind not in "biu" else dtype if dtype.name in ("bool", "uint8", "int32") else INDEX


def has_whole_view(*values: Any) -> bool:
    return any(isinstance(x, View) and x.base.dtype != FLOAT for x in values)


def common_type(*values: Any) -> DType:
    """As in PyTorch, a number takes the type of the tensors beside it if that can hold it."""
    if any(type_of(x) == FLOAT for x in values):
        return FLOAT
    common = np.result_type(BOOL, *(type_of(x) for x in values if not isinstance(x, int)))
    numbers = [x for x in values if isinstance(x, int) and not isinstance(x, bool)]
    fits = not numbers or (common != BOOL and all(np.iinfo(common).min <= x <= np.iinfo(common).max for x in numbers))
    return common if fits else INDEX


def as_type(graph: Graph, x: Any, dtype: DType) -> Value:
    dtype = layer_type(dtype)
    if isinstance(x, Formula):
        x = View.of(graph.emit("range", [], shape=[], start=x, step=0))
    return (
        replace(x, base=graph.cast(x.base, dtype)) if isinstance(x, View) else np.asarray(x).astype(dtype, copy=False)
    )


def typed_layer(graph: Graph, x: Any, dtype: DType | None = None) -> Layer:
    """As layer_of, in the value's own type or in another."""
    dtype = type_of(x) if dtype is None else dtype
    typed = as_type(graph, x, dtype)
    return layer_of(graph, typed) if isinstance(typed, View) else graph.constant(typed, dtype)


def integer(graph: Graph, function: str, a: Any, b: Any) -> Value:
    dtype = common_type(a, b)
    operands = [
        typed_layer(graph, x, None if has_whole_view(x) else INDEX if dtype == FLOAT else dtype) for x in (a, b)
    ]
    return View.of(graph.emit("integer", operands, function=function))


def compare(graph: Graph, function: str, a: Any, b: Any) -> Value:
    return View.of(graph.emit("compare", [typed_layer(graph, x) for x in (a, b)], function=function))


def logic(graph: Graph, function: str, a: Any, b: Any) -> Value:
    return integer(graph, function, as_type(graph, a, BOOL), as_type(graph, b, BOOL))


def negate(graph: Graph, x: Value) -> Value:
    return compare(graph, "equal", x, 0)


def invert(graph: Graph, x: Value) -> Value:
    """Flips each bit."""
    return integer(graph, "xor", x, ~np.zeros((), type_of(x)))


def choose(graph: Graph, mask: Value, a: Any, b: Any) -> Value:
    dtype = common_type(a, b)
    inputs = [typed_layer(graph, mask, BOOL), typed_layer(graph, a, dtype), typed_layer(graph, b, dtype)]
    return View.of(graph.emit("where", inputs))


def unary(graph: Graph, function: str, x: Value) -> Value | None:
    """An activation of integers, if it gives integers."""
    if function in ("floor", "ceil", "round", "trunc") or (function == "abs" and type_of(x).kind != "i"):
        return x
    if function == "neg":
        return integer(graph, "sub", 0, x)
    if function == "abs":
        return integer(graph, "max", x, integer(graph, "sub", 0, x))
    if function == "sign":
        return integer(graph, "min", integer(graph, "max", x, -1), 1)
    return integer(graph, "max", x, 0) if function == "relu" else None
