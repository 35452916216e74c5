"""The front end for ONNX files. ONNX Runtime stands for the original."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from . import onnx_sizes, regions, uniform, whole
from .errors import DependsOnValues, ExportError, MissingOperations, ShapeError, SizeNeeded, Unsupported, first_line
from .graph import FLOAT, Array, Graph, Layer, Origin
from .onnx_indexing import BY_VALUES, ON_INPUTS
from .onnx_ops import FLOAT_TYPES, SIZE_INPUTS, operation_for
from .onnx_quantized import Quantization
from .onnx_sizes import Numbers, elements_of
from .ops import integers
from .samples import example_for
from .shapes import Shape, replaced
from .sizes import Scope, hint, names_in
from .tracing import BATCH, finish, settle
from .views import View, from_input, sizes_behind

FIRST_OPSET = 7
# Stands for the result of a missing operation, and for all that follows from it.
_UNKNOWN = object()
_WHOLE_TYPES = (TensorProto.BOOL, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64)
# Operators that take integers and give the same type, which their layers may not.
_KEEP_TYPE = (
    """Einsum Gemm MatMul MaxPool Pad Pow ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare Resize"""
)
_POINTWISE = """Abs Add And Cast Ceil Cos Div Equal Exp Floor Greater GreaterOrEqual Less LessOrEqual Log Mod Mul
    Neg Not Or Pow Reciprocal Sigmoid Sin Sqrt Sub Where Xor"""


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except DecodeError:
        raise ExportError(f"{path} is not an ONNX file, or is cut short") from None
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ExportError(f"{path} or its external data can't be read: {error}") from error
    if not model.graph.output:
        raise ExportError(f"{path} holds no ONNX graph")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """A branch or a loop also reads names from around it."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)
        yield from (value.name for value in attribute.g.output)


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each after those that it reads. Some converters append a node that belongs at the start."""
    makers, seen = {name: index for index, node in enumerate(nodes) for name in node.output if name}, set()
    stack = [(index, False) for index in reversed(range(len(nodes)))]
    while stack:
        index, ready = stack.pop()
        if ready:
            yield nodes[index]
        elif index not in seen:
            seen.add(index)
            stack += [(index, True), *((makers[name], False) for name in _names_read(nodes[index]) if name in makers)]


def _size_names(inputs: Sequence[onnx.ValueInfoProto], examples: Sequence[Array]) -> list[list[str | None]]:
    """Inputs share a name unless their examples, or the file's own names, tell their sizes apart."""
    result = []
    meanings: dict[str, tuple[int, str]] = {}
    for index, (value, example) in enumerate(zip(inputs, examples, strict=True)):
        dims = value.type.tensor_type.shape.dim
        known = _declared_shape(value) if value.type.tensor_type.HasField("shape") else [None] * example.ndim
        usual = [BATCH, *(f"size{axis}" for axis in range(1, example.ndim))]
        if example.ndim == 4:
            first = 1 if known[1] is None and (known[3] or 5) <= 4 else 2
            usual[first : first + 2] = ["height", "width"]
        names: list[str | None] = []
        for axis, (name, size) in enumerate(zip(usual, example.shape, strict=False)):
            meaning = size, dims[axis].dim_param if axis and dims else ""
            shared = known[axis] or meanings.setdefault(name, meaning) == meaning
            names.append(None if known[axis] else name if shared else f"{name}_{index}")
        result.append(names)
    return result


def _declared_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def _example(value: onnx.ValueInfoProto, given: Any, recipe: Mapping[str, Any] | None) -> Array:
    declared = _declared_shape(value)
    shown = f'input "{value.name}" is [{", ".join(str(size or "?") for size in declared)}]'
    if value.type.tensor_type.elem_type not in (*FLOAT_TYPES, *_WHOLE_TYPES):
        raise ExportError(f'input "{value.name}" must be a tensor of floats, or of bool, uint8, int32 or int64')
    shaped, dtype = value.type.tensor_type.HasField("shape"), value.type.tensor_type.elem_type
    if shaped or given is not None:
        given = example_for(declared, helper.tensor_dtype_to_np_dtype(dtype), recipe, given)
    if given is None:
        raise ExportError(f"{shown}: give an example or --shape, for the sizes that are open")
    fits = given.ndim == len(declared) and all(a in (None, b) for a, b in zip(declared, given.shape, strict=True))
    if shaped and not fits:
        raise ExportError(f"{shown}, but its example is {list(given.shape)}")
    return given


class OnnxFrontEnd:
    def __init__(self, path: Path, examples: list[Any], recipe: Mapping[str, Any] | None) -> None:
        self.path, self.model = path, _load(path)
        self.opset = max((o.version for o in self.model.opset_import if o.domain in ("", "ai.onnx")), default=0)
        if self.opset < FIRST_OPSET:
            raise ExportError(f"{path} has opset {self.opset}: convert it to {FIRST_OPSET} or later")
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer}
        self.inputs = [value for value in self.model.graph.input if value.name not in self.constants]
        if len(examples) == 1 and isinstance(examples[0], Path):
            examples = examples + [None] * (len(self.inputs) - 1)
        if not self.inputs or len(examples) not in (0, len(self.inputs)):
            raise ExportError(f"{path} has {len(self.inputs)} inputs, and there are {len(examples)} examples")
        self.examples = [
            _example(value, examples[index] if examples else None, None if index else recipe)
            for index, value in enumerate(self.inputs)
        ]
        self.half = any(values.dtype == np.float16 for values in self.constants.values())
        self.size_names = _size_names(self.inputs, self.examples)
        self.output_names = [value.name for value in self.model.graph.output]
        self.by_rows = False  # the file takes a batch of 1, so each row of a larger one is a run of its own

    def with_open_batch(self) -> OnnxFrontEnd | None:
        """A front end that takes any batch, if the file takes only 1."""
        if any(x.ndim < 2 or len(x) != 1 or names[0] for x, names in zip(self.examples, self.size_names, strict=True)):
            return None
        opened = copy.copy(self)
        opened.size_names, opened.by_rows = [[BATCH, *names[1:]] for names in self.size_names], True
        return opened

    def trace(self, scope: Scope, shapes: Sequence[Shape]) -> Graph:
        if not self.by_rows or BATCH not in scope.hints:
            return _Converter(self, scope, {}).convert(shapes)
        one = _Converter(self, scope, {})
        one.convert([(1, *shape[1:]) for shape in shapes])
        single = {name: x.shape for name, x in one.values.items() if isinstance(x, View)}
        try:
            graph = _Converter(self, scope, single).convert(shapes)
            stacked = [x.shape and replaced(x.shape, 0, graph.batch * x.shape[0]) for x in one.graph.outputs]
            if (
                all(stacked)
                and stacked == [x.shape for x in graph.outputs]
                and BATCH not in names_in(list(scope.conditions))
            ):
                return graph
        except ExportError:
            pass
        raise SizeNeeded(frozenset([BATCH]), f"it is 1 in {self.path}")

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._evaluate(self.model, inputs, [value.name for value in self.model.graph.output])

    def observe(self, inputs: Sequence[Array], names: Collection[str], see: Callable[[str, Array], None]) -> None:
        exposed = copy.deepcopy(self.model)
        visible = [name for node in exposed.graph.node for name in node.output if name in names]
        hidden = set(visible) - {value.name for value in exposed.graph.output}
        exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, hidden))
        for name, values in zip(visible, self._evaluate(exposed, inputs, visible) if visible else [], strict=True):
            see(name, values)

    def _evaluate(self, model: onnx.ModelProto, inputs: Sequence[Array], names: list[str]) -> list[Array]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        types = {value.name: helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in self.inputs}
        feeds = {name: x.astype(kind) for (name, kind), x in zip(types.items(), inputs, strict=True)}
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            if not self.by_rows or len(inputs[0]) == 1:
                return [*map(_as_layers_give, session.run(names, feeds))]
            rows = [session.run(names, {k: x[i : i + 1] for k, x in feeds.items()}) for i in range(len(inputs[0]))]
        except Exception as error:  # its errors have no common base
            raise ExportError(f"ONNX Runtime can't run {self.path}: {first_line(error)}") from error
        return [_as_layers_give(np.concatenate([*map(np.atleast_1d, parts)])) for parts in zip(*rows, strict=True)]


def _as_layers_give(x: Array) -> Array:
    return x.astype(whole.type_of(x))


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def _origin(node: onnx.NodeProto) -> Origin:
    """PyTorch leaves a module's path in the names of its weights, and in a node's: /layer1/layer1.0/conv1/Conv."""
    for name in node.input[1:2]:
        if name.endswith(".weight"):
            return Origin(name.removesuffix(".weight"))
    if not node.name.startswith("/"):
        return Origin(node.name or node.op_type.lower())
    path: list[str] = []
    for part in node.name.split("/")[1:-1]:
        path[-1:] = [part] if path and part.startswith(path[-1] + ".") else [*path[-1:], part]
    return Origin(".".join(path), node.op_type.lower(), leaf=bool(path))


def _batch_axis_after_reshape(single: Shape, batched: Shape, target: Shape) -> int:
    """Guesses which axis of a reshape holds the batch, from its input at a batch of 1 and at a larger one."""
    axis = next(axis for axis, (a, b) in enumerate(zip(single, batched, strict=True)) if a != b)
    single, target = hint((single, target))
    outside = prod(single[:axis])
    starts = [prod(target[:index]) for index in range(len(target))]
    for start in (outside, outside * single[axis]):
        for index, size in enumerate(target[:-1]):
            if (starts[index], size) == (start, 1):
                return index
    return max((index for index, start in enumerate(starts[:-1]) if start <= outside and target[index] > 1), default=0)


class _Converter:
    """Walks the nodes. Those with constant inputs are run by ONNX's own evaluator; the others become layers."""

    def __init__(self, source: OnnxFrontEnd, scope: Scope, single: Mapping[str, Shape]) -> None:
        self.source, self.graph = source, Graph(scope)
        self.single = single  # if the file fixes the batch at 1 and we don't: each tensor's shape at that batch
        self.types: dict[str, np.dtype[Any]] = {}  # of the layers that stand for integers or truths
        self.regions: dict[str, regions.Region | None] = {}
        self.halves = {x.name for x in source.inputs if x.type.tensor_type.elem_type == TensorProto.FLOAT16}
        self.missing, self.quantization = MissingOperations(), Quantization()
        self.values: dict[str, Any] = {"": None, **source.constants}

    def convert(self, shapes: Sequence[Shape]) -> Graph:
        for value, shape in zip(self.source.inputs, shapes, strict=True):
            dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            self.values[value.name] = View.of(self.graph.add_input(value.name, shape, dtype))
        results = zip(self.source.model.graph.output, self._walk(self.source.model.graph), strict=True)
        outputs = [self._typed(value.name, x) for value, x in results]
        self.missing.report()
        return self.quantization.narrowed(finish(self.graph, outputs))

    def _read(self, names: Sequence[str]) -> list[Any]:
        if absent := [name for name in names if name not in self.values]:
            raise ExportError(f'{self.source.path}: "{absent[0]}" is read before any node gives it')
        return [self.values[name] for name in names]

    def _walk(self, graph: onnx.GraphProto) -> list[Any]:
        for node in _in_order(graph.node):
            origin = self.graph.origin = _origin(node)
            self.graph.scope.place = f'{node.op_type} "{node.name or node.output[0]}"'
            args, first_new = self._read(node.input), len(self.graph.layers)
            try:
                results = self._evaluate(node, args)
                if any(node.output[len(results) :]):
                    raise Unsupported("index outputs" if node.op_type == "MaxPool" else "training mode")
            except Unsupported as error:
                sizes = sizes_behind([list(x.elements.flat) if isinstance(x, Numbers) else x for x in args])
                self.missing.add(".".join(filter(None, (node.domain, node.op_type))), error, origin.module, sizes)
                results = [_UNKNOWN] * len(node.output)
            except (ValueError, IndexError, ArithmeticError, ShapeError) as error:
                raise ShapeError(
                    f'{node.op_type} "{origin.module}" doesn\'t fit its inputs: {first_line(error)}'
                ) from error
            for name, result in zip(node.output, results, strict=False):
                if name:
                    self.values[name] = settle(self.graph, result, name)
            if any(isinstance(x, View) and x.base.follows is None for x in results):
                self._follow_region(node, self.graph.layers[first_new:])
        return self._read([value.name for value in graph.output])

    def _follow_region(self, node: onnx.NodeProto, layers: list[Layer]) -> None:
        """A cast from fp16 opens a sure region, whose weights are as wide as its tensors."""
        read = [self.regions.get(name) for name in node.input]
        half = any(name in self.halves for name in node.input)
        if node.op_type == "Cast" and any(layer.type == "cast" for layer in layers):
            half, region = helper.get_node_attr_value(node, "to") == TensorProto.FLOAT16, None
        elif node.op_type == "Cast":
            was_half, region = half, read[0]
            half = helper.get_node_attr_value(node, "to") == TensorProto.FLOAT16
            if half or was_half:
                region = None if half else regions.opened(region)
            elif not (region and region.sure):
                region = regions.toggled(region)
        elif node.op_type == "CastLike":
            regions.closed(read[0])
            half, region = node.input[1] in self.halves, read[1]
        else:
            region = regions.extended(read, layers, wide_weights=True)
        self.regions |= dict.fromkeys(node.output, region)
        self.halves.update(filter(None, node.output) if half else ())

    def _evaluate(self, node: onnx.NodeProto, args: list[Any]) -> list[Any]:
        attrs = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        if node.op_type in self.quantization.operators and node.domain in ("", "ai.onnx", "com.microsoft"):
            operator, known = self.quantization.operators[node.op_type], all(x is not _UNKNOWN for x in args)
            return [operator(self.graph, *map(self._as_data, args), **attrs) if known else _UNKNOWN]
        if node.domain not in ("", "ai.onnx") or node.op_type.startswith("Random"):
            raise Unsupported
        if node.op_type == "Constant" and "value" in attrs:
            return [attrs["value"]]
        if node.op_type == "If" and isinstance(args[0], np.ndarray):
            branch = attrs["then_branch" if args[0].item() else "else_branch"]
            self.values.update({tensor.name: numpy_helper.to_array(tensor) for tensor in branch.initializer})
            return self._walk(branch)
        if all(x is None or isinstance(x, np.ndarray | list) for x in args) and node.op_type not in ("Loop", "Scan"):
            return self._fold(node, args)
        if any(x is _UNKNOWN for x in args) and node.op_type == "If":
            return [_UNKNOWN] * len(node.output)
        if not any(x is _UNKNOWN for x in args) and (results := self._from_sizes(node, args, attrs)) is not None:
            return results
        if node.op_type in BY_VALUES and (from_input(*args) or any(x is _UNKNOWN for x in args)):
            raise DependsOnValues(node.op_type, self.graph.origin.module)
        operation = operation_for(node.op_type, self.source.opset)
        if any(x is _UNKNOWN for x in args):
            return [_UNKNOWN] * len(node.output)
        if node.op_type in ON_INPUTS and not from_input(*args) and not self.graph.many_sizes:
            raise Unsupported
        wanted = SIZE_INPUTS.get(node.op_type, ())
        if (
            typed := from_input(*args)
            or whole.has_whole_view(*args)
            or node.op_type in ("Cast", "CastLike", *ON_INPUTS)
        ):
            args = [
                x if index in wanted and not isinstance(x, View) else self._typed(name, x)
                for index, (name, x) in enumerate(zip(node.input, args, strict=True))
            ]
        else:
            self._follow_type(node, args, attrs)
        args = [elements_of(x) if index in wanted else self._as_data(x) for index, x in enumerate(args)]
        if node.op_type == "Split" and not any(x is not None for x in args[1:]) and "split" not in attrs:
            attrs["num_outputs"] = len(node.output)
        if node.output[0] in self.single:
            args = self._rebatched(node, args)
        try:
            inspect.signature(operation).bind(self.graph, *args, **attrs)
        except TypeError as error:
            raise Unsupported(str(error)) from None
        made = operation(self.graph, *args, **attrs)
        if typed and node.op_type in _KEEP_TYPE.split() and whole.type_of(made) != (dtype := whole.type_of(args[0])):
            if whole.type_of(made) == FLOAT and dtype.kind == "i" and node.op_type != "Pow":
                raise Unsupported("on integers")
            made = whole.as_type(self.graph, made, dtype)
        return made if isinstance(made, list) else [made]

    def _as_data(self, x: Any) -> Any:
        return x.as_layers(self.graph) if isinstance(x, Numbers) else x

    def _type(self, name: str, x: Any) -> np.dtype[Any]:
        return self.types.get(name, x.base.dtype) if isinstance(x, View) else x.dtype

    def _typed(self, name: str, x: Any) -> Any:
        """Gives the file's type to the integers and masks that only sizes decide."""
        return whole.as_type(self.graph, self._as_data(x), self._type(name, x)) if isinstance(x, View | Numbers) else x

    def _from_sizes(self, node: onnx.NodeProto, args: list[Any], attrs: dict[str, Any]) -> list[Any] | None:
        """The results that need no layers, of a node whose inputs are constant but for the open sizes."""
        name = node.op_type
        if name in ("Shape", "Size"):
            shape = elements_of(args[0]).shape
            return [onnx_sizes.numbers(prod(shape) if name == "Size" else shape[attrs.get("start") : attrs.get("end")])]
        if name == "CastLike" and not isinstance(args[0], View):
            args = [args[0], np.zeros((), self._type(node.input[1], args[1]))]
            if not isinstance(args[0], Numbers):
                return [args[0].astype(args[1].dtype)]
        if all(x is None or isinstance(x, np.ndarray | Numbers) for x in args):
            return onnx_sizes.evaluate(name, args, attrs, lambda constants: self._fold(node, constants))
        if not all(isinstance(x, np.ndarray | View) for x in args) or name not in (*_POINTWISE.split(), "CumSum"):
            return None

        def run(cores: list[Array]) -> Array:
            typed = [core.astype(self._type(*given)) for core, *given in zip(cores, node.input, args, strict=True)]
            self.types[node.output[0]] = (result := self._fold(node, typed)[0]).dtype
            return result

        touched = integers(args[1]) if name == "CumSum" else None
        return None if (result := uniform.fold(self.graph, args, touched, run)) is None else [result]

    def _follow_type(self, node: onnx.NodeProto, args: list[Any], attrs: dict[str, Any]) -> None:
        """Layers compute in floats, which do only some things as integers would."""
        if node.op_type == "ConstantOfShape":
            dtype = attrs.get("value", np.float32(0)).dtype
        else:
            dtype = self._type(node.input[node.op_type == "Where"], args[node.op_type == "Where"])
        if dtype.kind != "f":
            if node.op_type in ("Div", "Pow", "ReduceMean"):
                raise Unsupported(f"to {dtype}")
            self.types |= dict.fromkeys(node.output, dtype)

    def _fold(self, node: onnx.NodeProto, args: list[Any]) -> list[Any]:
        if node.op_type == "Identity":
            return args
        feeds = {name: x for name, x in zip(node.input, args, strict=True) if name}
        inputs, outputs = ([*map(helper.make_empty_tensor_value_info, names)] for names in (feeds, node.output))
        try:
            evaluator = ReferenceEvaluator(helper.make_graph([node], "", inputs, outputs), {"": self.source.opset})
            results: Any = evaluator.run(None, feeds)
        except NotImplementedError:
            raise Unsupported from None
        except (RuntimeError, TypeError) as error:
            raise ShapeError(first_line(error.__cause__ or error)) from error
        return [x if isinstance(x, list) else np.asarray(x) for x in results]

    def _rebatched(self, node: onnx.NodeProto, args: list[Any]) -> list[Any]:
        """Puts the batch into those constants in which the file has written it as 1."""
        single, batch = self.single[node.output[0]], self.graph.batch
        if node.op_type == "Reshape" and args[0].shape != (before := self.single[node.input[0]]):
            axis = _batch_axis_after_reshape(before, args[0].shape, single)
            return [args[0], np.array(replaced(single, axis, single[axis] * batch), object)]
        if node.op_type == "Concat" and all(len(x) == 1 for x in args if isinstance(x, np.ndarray)):
            return [
                uniform.repeated(self.graph, x, (batch, *x.shape[1:])) if isinstance(x, np.ndarray) else x for x in args
            ]
        if node.op_type == "Resize" and len(args) == 4 and args[3] is not None and len(args[3]) == args[0].ndim:
            return [*args[:3], np.array([args[0].shape[0], *args[3][1:]], object)]
        return args
