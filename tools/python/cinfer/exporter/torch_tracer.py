"""Runs a module on tensors whose open sizes are symbols, and turns each ATen operation into layers as it happens.

Each operation also runs on the example itself. That gives the constants, and checks every size that was derived.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import regions, uniform, whole
from .errors import DependsOnValues, ExportError, MissingOperations, SizeNeeded, Unsupported
from .graph import FLOAT, Array, DType, Graph, Layer, Origin
from .sizes import formulas_in, hint, names_in
from .torch_aliases import Derivation, Slot
from .torch_indexing import BY_VALUES, ON_INPUTS
from .torch_ops import OPERATIONS, UNCHANGED
from .torch_symbols import SYMBOLS, from_torch, to_torch, without_shortcuts
from .tracing import settle
from .views import Value, View, sizes_behind, stand_in

_POOLS = ("avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d")
_POINTWISE = [*UNCHANGED, *["where", "masked_fill", "rsub", "floor_divide", "__and__", "__or__", "__xor__"]]
_CASTS = ("to", "_to_copy", "type_as", "copy")
# Operations on sizes' own tensors that floats can't do as integers do.
_INEXACT = ("div", "pow", "round")
# Their operands first take the result's type.
_PROMOTING = ("cat", "concat", "concatenate", "stack", "cumsum", "sum")
# They give values and indices.
_CHOOSING = ("topk", "sort", "max", "min")
_TYPES = {torch.float32: FLOAT} | {getattr(torch, name): np.dtype(name) for name in ("bool", "uint8", "int32", "int64")}
_INDICES = Unsupported("index outputs")


def _walk(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _walk(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_walk(function, item) for item in value)
    return function(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _walk(found.append, value)
    return found


def _by_name(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = operation._schema.arguments
    return {a.name: a.default_value for a in schema} | {a.name: x for a, x in zip(schema, args, strict=False)} | kwargs


def _autocast_is_off() -> bool:
    """Is this inside `torch.autocast(..., enabled=False)`?"""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and not any(map(torch.is_autocast_enabled, ("cpu", "cuda")))


class Traced(torch.Tensor):
    """A tensor that depends on an input or on an open size."""

    slot: Slot
    tracer: Tracer

    @staticmethod
    def __new__(cls: Any, tracer: Tracer, slot: Slot, shape: Sequence[Any]) -> Traced:
        # The strides are never read: questions about them come to the tracer.
        with without_shortcuts():
            tensor: Any = torch.Tensor._make_wrapper_subclass(
                cls,
                list(map(to_torch, shape)),
                [0] * len(shape),
                dtype=slot.real.dtype,
                dispatch_sizes_strides_policy="strides",
            )
        tensor.tracer, tensor.slot = tracer, slot
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.slot.real)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, *args: Any) -> Any:
        raise ExportError("the module keeps a tensor from one call for the next, outside itself")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("squeeze_", "unsqueeze_", "transpose_", "t_"):
                torch.utils.swap_tensors(args[0], getattr(args[0], name[:-1])(*args[1:], **kwargs))
                return args[0]
            if name == "__getitem__":
                with without_shortcuts():
                    return function(*args, **kwargs)
            # PyTorch's own signatures would make numbers of these sizes.
            if name in _POOLS and args and any(isinstance(x, SYMBOLS) for x in _leaves((args, kwargs))):
                operation = getattr(torch.ops.aten, name).default
                named = list(_by_name(operation, args, kwargs).values())[: len(operation._schema.arguments)]
                with torch.utils._python_dispatch._disable_current_modes():
                    return args[0].tracer.operate(operation, (*named[:2], named[2] or [], *named[3:]), {})
            result = function(*args, **kwargs)
            if (
                name == "float"
                and isinstance(result, Traced)
                and result.slot.from_input
                and args[0].is_floating_point()
            ):
                result.slot.region = regions.opened(result.slot.region)
            return result


class Tracer(TorchDispatchMode):
    def __init__(self, module: torch.nn.Module, graph: Graph, see: Callable[[str, Array], None] | None) -> None:
        super().__init__()
        self.graph, self.see, self.missing = graph, see, MissingOperations()
        self._move_to([])
        self.count = 0
        self.leaves = {path for path, part in module.named_modules() if path and not list(part.children())}
        self.parameters = {id(parameter): name for name, parameter in module.named_parameters()}
        self.constants: dict[int, Slot] = {}  # the slots of plain tensors, by their ids
        self.arrays: dict[int, tuple[torch.Tensor, Array]] = {}
        self.cast: set[int] = set()  # the ids of the constants that the module has cast
        for path, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(lambda *_, path=path: self._move_to([*self.paths, path]), prepend=True)
                part.register_forward_hook(lambda *_: self._move_to(self.paths[:-1]), always_call=True)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing it takes seconds

    def _move_to(self, paths: list[str]) -> None:
        self.paths = paths
        self.graph.scope.place = f"the code of {self.module or 'the top module'}"

    @property
    def module(self) -> str:
        return self.paths[-1] if self.paths else ""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return self.operate(operation, args, kwargs or {})

    # ------------------------------------------------------------ values

    def _slot(self, tensor: torch.Tensor) -> Slot:
        if isinstance(tensor, Traced):
            return tensor.slot
        if id(tensor) not in self.constants:
            self.constants[id(tensor)] = Slot(tensor, None)
        return self.constants[id(tensor)]

    def _array(self, tensor: torch.Tensor) -> Array:
        """Only parameters are sure to keep their values."""
        if id(tensor) not in self.arrays:
            with torch.utils._python_dispatch._disable_current_modes():
                values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
            self.arrays[id(tensor)] = tensor, values if id(tensor) in self.parameters else values.copy()
        return self.arrays[id(tensor)][1]

    def value_of(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return from_torch(x)
        return self._slot(x).view(self.graph) or self._array(self._slot(x).real)

    @staticmethod
    def _real(x: Any) -> Any:
        return x.slot.real if isinstance(x, Traced) else hint(from_torch(x))

    def _is_constant(self, x: Any) -> bool:
        if isinstance(x, Traced):  # even a view of a constant, if it is expanded to an open size
            return False
        return self._slot(x).in_constant_memory if isinstance(x, torch.Tensor) else not isinstance(x, SYMBOLS)

    # ------------------------------------------------------------ operations

    def operate(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operation.overloadpacket.__name__
        name = name if name.endswith("__") else name.removesuffix("_")
        writes, self.count = operation._schema.is_mutable, self.count + 1
        real_args, real_kwargs = _walk(self._real, (args, kwargs))
        layout = name.startswith(("is_contiguous", "sym_is_contiguous", "is_strides", "is_non_overlapping"))
        if layout or name.startswith("_assert") or all(map(self._is_constant, _leaves((args, kwargs)))):
            if writes:
                self.arrays.clear()
            real = operation(*real_args, **real_kwargs)
            if name in ("to", "type_as"):
                self.cast.add(id(self._slot(real).real))
            if writes or not any(result.alias_info for result in operation._schema.returns):
                return args[0] if writes and real is real_args[0] else real
            return self._results(real, None, name, args, _walk(from_torch, (args[1:], kwargs)))
        self.graph.origin = self._origin(name, args)
        self.graph.scope.place = f"{name} in {self.module or 'the top module'}"
        target: Any = kwargs.get("out", args[0] if args else None)
        values: Any = None
        try:
            values = _walk(self.value_of, (args, {key: x for key, x in kwargs.items() if key != "out"}))
        except Unsupported as error:
            self.missing.add(name, error, self.module)
        if writes:
            self.arrays.clear()
        real = operation(*real_args, **real_kwargs)
        first_new = len(self.graph.layers)
        try:
            result = self._translate(operation, name, (real_args, real_kwargs), values, real)
            if writes:
                self._slot(target).write(self.graph, result, self._array)
        except Unsupported as error:
            self.missing.add(name, error, self.module, sizes_behind(_leaves(values)))
            result = _walk(lambda x: stand_in(tuple(x.shape)) if isinstance(x, torch.Tensor) else x, real)
        self._move_to(self.paths)
        results = target if writes else self._results(real, result, name, args, values and (values[0][1:], values[1]))
        if slots := [x.slot for x in _leaves(results) if isinstance(x, Traced) and x.slot.from_input]:
            region = self._region(
                operation, [target] if writes else _leaves((args, kwargs)), self.graph.layers[first_new:]
            )
            for slot in slots:
                slot.region = region
        return results

    def _region(self, operation: Any, arguments: list[Any], layers: list[Layer]) -> regions.Region | None:
        """That of an operation's results."""
        read = [x.slot.region if isinstance(x, Traced) else None for x in arguments]
        aten = torch.ops.aten
        if operation.overloadpacket in (aten.to, aten.type_as) and any(x.type == "cast" for x in layers):
            return None
        if operation is aten.type_as.default:
            regions.closed(read[0])
            return read[1]
        if operation in (aten.to.dtype, aten.to.device):
            return regions.toggled(read[0])
        if operation.overloadpacket is not aten.to and any(x is torch.float32 for x in arguments):
            read.append(regions.Region())  # such as sum(dtype=torch.float32)
        if not any(read):
            return None
        return regions.extended(read, layers, _autocast_is_off() or any(id(x) in self.cast for x in arguments))

    def _translate(self, operation: Any, name: str, real_call: Any, values: Any, real: Any) -> Any:
        if values is None:
            return stand_in(tuple(real.shape)) if isinstance(real, torch.Tensor) else None
        leaves = _leaves(values)
        views = [x for x in leaves if isinstance(x, View)]
        from_input = any(x.base.follows is None for x in views)
        if not views and not names_in(leaves):
            return _walk(lambda x: self._array(x) if isinstance(x, torch.Tensor) else x, real)
        if views and not from_input and (folded := self._fold(operation, name, real_call, values, real)) is not None:
            return folded
        first = next((x for x in _leaves(real) if isinstance(x, torch.Tensor)), None)
        if first is None and from_input and name in ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            raise ExportError(
                f"{self.module or 'the module'} takes a data-dependent branch, or reads a value as a number"
            )
        if first is None and (names := names_in([x.shape for x in views]) | sizes_behind(leaves)):
            raise SizeNeeded(names, f"{self.module or 'the module'} asks for {name.removeprefix('sym_')}")
        if first is None:
            return real
        if from_input and name in BY_VALUES.split():
            raise DependsOnValues(name, self.module)
        if name not in OPERATIONS or (name in ON_INPUTS and not from_input and not self.graph.many_sizes):
            raise Unsupported
        made = name.startswith("new_") or name.endswith("_like") or not views
        typed = not made and (from_input or name in (*_CASTS, *ON_INPUTS) or whole.has_whole_view(*views))
        exact = not first.is_floating_point() and first.dtype != torch.bool and name not in _INEXACT
        if not (first.dtype in _TYPES if typed else first.dtype == torch.float32 or exact) and not made:
            if not all(uniform.core(x) is not None for x in views):
                raise Unsupported(f"a result of type {first.dtype}")
            typed = False
        if typed and name not in (*_CASTS, *UNCHANGED):
            values = self._typed_operands(values, real_call, _TYPES[first.dtype] if name in _PROMOTING else None)
        if "empty" in name:
            real.zero_()
        result = OPERATIONS[name](self.graph, *values[0], **values[1])
        if isinstance(result, list):
            # Of an adaptive max pool, only the first result is given.
            for extra in real[len(result) :]:
                result.append(stand_in(result[0].shape or tuple(extra.shape)))
                self.missing.keep_place(name, _INDICES)
                result[-1].base.attrs = {"operation": name, "module": self.module}
        for ours, theirs in zip(_leaves(result), _leaves(real), strict=True):
            if hint(ours.shape) != theirs.shape:
                raise Unsupported(f"a result of shape {list(theirs.shape)}")
        if isinstance(result, list):
            parts = enumerate(zip(result, real, strict=True))
            return [
                self._settled(x, y, name if typed else "", f"{self.count}.{i}") if name in _CHOOSING else x
                for i, (x, y) in parts
            ]
        return self._settled(result, real, name if typed else "", f"{self.count}")

    def _typed_operands(self, values: Any, real_call: Any, common: DType | None) -> Any:
        """Gives the source's types to the integers and masks that only sizes decide, or one type to all."""
        reals = iter(_leaves((real_call[0], {key: x for key, x in real_call[1].items() if key != "out"})))

        def typed(x: Any) -> Any:
            real = next(reals)
            if not isinstance(x, View) and (common is None or not isinstance(x, np.ndarray)):
                return x
            dtype = _TYPES.get(real.dtype, FLOAT)
            return whole.as_type(self.graph, x, FLOAT if common == FLOAT else dtype)

        return _walk(typed, values)

    def _settled(self, result: Value, real: torch.Tensor, typed_as: str, witness: str) -> Any:
        """`typed_as` names the operation, if its result must take the source's type."""
        if typed_as and isinstance(result, View):
            dtype = _TYPES[real.dtype]
            if (
                dtype.kind == "i"
                and result.base.dtype == FLOAT
                and typed_as not in _CASTS
                and result.base.follows is None
                and result.base.type != "missing"
            ):
                raise Unsupported("on integers")
            result = whole.as_type(self.graph, result, dtype)
        result = settle(self.graph, result, witness)
        if self.see and isinstance(result, View):
            self.see(witness, real.numpy())
        return result

    def _fold(self, operation: Any, name: str, real_call: Any, values: Any, real: Any) -> Any:
        """Works out an operation on uniform tensors, if it treats each repeat alike."""
        leaves = _leaves(values)
        touched: Sequence[int] | None = None
        named = _by_name(operation, *values)
        if name == "ge" and (certain := uniform.at_least(self.graph, *values[0])) is not None:
            return certain
        if name.startswith(("upsample_", "_upsample_", "conv")) or name in (*_POOLS, "linear", "layer_norm"):
            touched = range(-3 if name.startswith("conv") else -2 if "2d" in name else -1, 0)
            touched = range(-len(named["normalized_shape"]), 0) if name == "layer_norm" else touched
        elif name == "scaled_dot_product_attention":
            touched = [-2, -1]
        elif name in ("cumsum", "cumprod", "sum", "mean", "softmax", "slice", "select", "cat", "stack"):
            touched = None if named.get("dim") in (None, []) else np.ravel(named["dim"]).tolist()
            if touched is None:
                return None
        elif name == "index":
            masks = any(x.dtype == torch.bool for x in real_call[0][1] if x is not None)
            return None if masks else uniform.indexed(self.graph, *values[0])
        elif name in ("all", "any") and operation._overloadname == "default":
            return None if uniform.core(values[0][0]) is None else self._array(real)
        elif torch.Tag.pointwise not in operation.tags and name not in _POINTWISE or name == "type_as":
            return None
        if not isinstance(real, torch.Tensor) or any(formulas_in(leaves)):
            return None

        def run(cores: list[Array]) -> Array:
            given = iter(cores)
            args, kwargs = _walk(
                lambda x: torch.tensor(next(given), dtype=x.dtype) if isinstance(x, torch.Tensor) else x, real_call
            )
            return operation(*args, **kwargs).numpy()

        return uniform.fold(self.graph, [x for x in leaves if isinstance(x, View | np.ndarray)], touched, run)

    def _results(self, real: Any, result: Any, name: str, args: Any, rest: Any) -> Any:
        """What the module gets for an operation's results."""
        parent = self._slot(args[0]) if args and isinstance(args[0], torch.Tensor) else None

        def tensor(real: Any, value: Value | None, index: int | None) -> Any:
            if not isinstance(real, torch.Tensor) or (parent and real is parent.real and not isinstance(value, View)):
                return real
            source = None
            if parent and rest and real.untyped_storage()._cdata == parent.real.untyped_storage()._cdata:
                source = parent, Derivation(name, rest[0], rest[1], index)
            if isinstance(value, View):
                return Traced(self, Slot(real, value, source), value.shape)
            self.constants[id(real)] = Slot(real, None, source)
            return real

        if not isinstance(real, list | tuple):
            return tensor(real, result, None)
        return type(real)(tensor(x, result and result[index], index) for index, x in enumerate(real))

    def _origin(self, operation: str, args: Any) -> Origin:
        if operation in ("linear", "conv1d", "conv2d", "batch_norm", "layer_norm"):
            for x in args:
                owner, _, leaf = self.parameters.get(id(x), "").rpartition(".")
                if owner and leaf == "weight":
                    return Origin(owner)
        return Origin(self.module, operation.replace("scaled_dot_product_", "").strip("_"), self.module in self.leaves)

    def outputs(self, returned: Any) -> list[Value]:
        """Also reports what is missing."""
        try:
            tensors = [x for x in tree_leaves(returned) if isinstance(x, torch.Tensor)]
            values = [whole.as_type(self.graph, self.value_of(x), _TYPES.get(x.dtype, FLOAT)) for x in tensors]
        except Unsupported as error:
            raise ExportError(f"an output needs {error}") from None
        read = [source for layer in self.graph.layers for source in layer.inputs]
        for layer in read + [x.base for x in values if isinstance(x, View)]:
            if layer.type == "missing" and layer.attrs:
                self.missing.add(layer.attrs["operation"], _INDICES, layer.attrs["module"])
        self.missing.report()
        if not values:
            raise ExportError("the module returns no tensor")
        return values
