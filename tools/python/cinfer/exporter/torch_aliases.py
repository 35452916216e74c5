"""Tensors that share memory. Layers change nothing in place, so a write gives new values to all that can see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from . import ops
from .errors import Unsupported
from .graph import Graph
from .regions import Region
from .torch_ops import OPERATIONS, UNCHANGED
from .views import Value, View, permute, reshape, unsqueeze

_RESHAPES = [*UNCHANGED, *["view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"]]
_PERMUTES = ["permute", "transpose", "swapaxes", "mT", "t", "numpy_T", "movedim", "moveaxis"]


@dataclass
class Derivation:
    """The operation that made one tensor as a view of another."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index: int | None  # among its results, if it gives a list

    def apply(self, graph: Graph, whole: Value) -> Any:
        if self.name not in OPERATIONS:
            raise Unsupported(f"a write that {self.name} can see")
        result = OPERATIONS[self.name](graph, whole, *self.args, **self.kwargs)
        return result if self.index is None else result[self.index]

    def put_back(self, graph: Graph, whole: Value, part: Value) -> Value:
        if self.name in _RESHAPES or "dropout" in self.name:
            return reshape(graph, part, whole.shape)
        if self.name in _PERMUTES:
            order = self.apply(graph, np.broadcast_to(0, range(1, whole.ndim + 1))).shape
            return permute(part, np.argsort(order).tolist())
        if self.name in ("slice", "narrow", "select") and self.args[3:] in ((), (1,)):
            axis, start = (*self.args, 0, 0)[:2]
        elif self.name in ("split", "split_with_sizes", "chunk", "unbind") and self.index is not None:
            axis = (*self.args[self.name != "unbind" :], 0)[0]
            earlier = OPERATIONS[self.name](graph, whole, *self.args)[: self.index]
            start = self.index if self.name == "unbind" else sum(x.shape[axis] for x in earlier)
        else:
            raise Unsupported("a write with a step" if self.name == "slice" else f"a write through {self.name}")
        part = part if part.ndim == whole.ndim else unsqueeze(graph, part, [axis])
        return ops.assigned(graph, whole, axis, start or 0, part)


class Slot:
    """What is known of one tensor: its values for the example, and the view that gives them, unless it's a constant."""

    def __init__(self, real: torch.Tensor, view: View | None, source: tuple[Slot, Derivation] | None = None) -> None:
        self.real, self._view, self._source = real, view, source
        self.region: Region | None = None
        self._root: Slot = source[0]._root if source else self
        self._writes: int = self._root._writes if source else 0

    @property
    def in_constant_memory(self) -> bool:
        return self._root._view is None

    @property
    def from_input(self) -> bool:
        return self._view is not None and self._view.base.follows is None

    def view(self, graph: Graph) -> View | None:
        if self._source and self._writes != self._root._writes:
            parent, derivation = self._source
            whole = parent.view(graph)
            self._keep(None if whole is None else derivation.apply(graph, whole))
        return self._view

    def write(self, graph: Graph, value: Value, array_of: Callable[[torch.Tensor], Any]) -> None:
        if self._source:
            parent, derivation = self._source
            whole = parent.view(graph) or array_of(parent.real)
            parent.write(graph, derivation.put_back(graph, whole, value), array_of)
        else:
            self._writes += 1
        self._keep(value)

    def _keep(self, value: Value | None) -> None:
        self._view, self._writes = value if isinstance(value, View) else None, self._root._writes
