"""The front end for PyTorch modules, by way of torch.export."""

import copy
import logging
import operator
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from .errors import ExportError, MissingOperations, ShapeError, Unsupported
from .graph import Array, Graph, Layer, Origin
from .shapes import Shape
from .torch_ops import OPERATIONS
from .tracing import finish, settle
from .views import View


class _NeedsFunctionalForm(Exception):
    """The program writes through a view, or holds nested graphs."""


@contextmanager
def _plain_inference() -> Iterator[None]:
    """Turns off gradients, the fused transformer operations, which hide their layers, and the tracer's chatter."""
    fast_path, silenced = torch.backends.mha.get_fastpath_enabled(), logging.root.manager.disable
    torch.backends.mha.set_fastpath_enabled(False)
    logging.disable(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        logging.disable(silenced)


def _private_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A float32 copy on the CPU in eval mode, which shares the parameters' memory where it can."""
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _private_copy(module.module)
    copies: dict[int, Any] = {id(p): torch.nn.Parameter(p.detach().cpu(), False) for p in module.parameters()}
    # Weight norm and pruning leave computed tensors on a module, which deepcopy refuses.
    held = (value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor))
    copies.update({id(tensor): tensor.detach().cpu().clone() for tensor in held})
    return copy.deepcopy(module, copies).cpu().float().eval()


def _to_array(value: Any) -> Any:
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


def _tensors(outputs: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor | View)]


class TorchFrontEnd:
    def __init__(self, module: torch.nn.Module, examples: list[Array]) -> None:
        self.module = _private_copy(module)
        self.examples, self.half = examples, False
        self.open_batch = [example.ndim > 1 and len(example) == len(examples[0]) for example in examples]
        self.open_size = [example.ndim == 4 and example.shape[2:] == examples[0].shape[2:] for example in examples]
        self._programs: dict[tuple[Shape, ...], ExportedProgram] = {}

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        with _plain_inference():
            try:
                program = torch.export.export(self.module, tuple(torch.empty(shape) for shape in shapes), strict=False)
            except Exception as error:  # the module's own code may raise anything
                shown = ", ".join(str(list(shape)) for shape in shapes)
                raise ShapeError(f"torch.export can't trace the module for {shown}: {error}") from error
            try:
                graph = _Converter(self.module, program).convert(shapes)
            except _NeedsFunctionalForm:
                program = program.run_decompositions({})
                graph = _Converter(self.module, program, functional=True).convert(shapes)
        self._programs[tuple(shapes)] = program
        return graph

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        with _plain_inference():
            return [_to_array(output) for output in _tensors(self.module(*map(torch.tensor, inputs)))]

    def observe(self, inputs: Sequence[Array], names: Collection[str]) -> Iterator[tuple[str, Array]]:
        program = self._programs[tuple(x.shape for x in inputs)]
        values = _placeholders(program, map(torch.tensor, inputs))
        last_reader = {source: node for node in program.graph.nodes for source in node.all_input_nodes}
        for node in program.graph.nodes:
            if node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
                if node.name in names:
                    yield node.name, _to_array(values[node])
                for source in node.all_input_nodes:
                    if last_reader[source] is node:
                        del values[source]


def _placeholders(program: ExportedProgram, inputs: Iterator[Any]) -> dict[Node, Any]:
    values = {}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.target is None:
            values[node] = next(inputs)
        else:
            stored = program.state_dict.get(spec.target, program.constants.get(spec.target))
            values[node] = stored if isinstance(stored, torch.nn.Parameter) else copy.deepcopy(stored)
    return values


class _Converter:
    """Walks a program. Operations on constants are run by PyTorch itself; the others become layers."""

    def __init__(self, module: torch.nn.Module, program: ExportedProgram, functional: bool = False) -> None:
        self.program, self.functional = program, functional
        self.leaves = {path for path, part in module.named_modules() if path and not list(part.children())}
        self.graph = Graph()
        self.missing = MissingOperations()
        self.position = {node: index for index, node in enumerate(program.graph.nodes)}
        self.aliases: dict[Node, list[Node]] = {}

    def convert(self, shapes: Sequence[Shape]) -> Graph:
        names = self.program.graph_signature.user_inputs
        inputs = (View.of(self.graph.add_input(str(name), shape)) for name, shape in zip(names, shapes, strict=True))
        values = _placeholders(self.program, inputs)
        for node in self.program.graph.nodes:
            if node.op == "get_attr":
                if not self.functional:
                    raise _NeedsFunctionalForm
                values[node] = self._stand_in(torch.empty(()))
            elif node.op == "call_function":
                values[node] = self._evaluate(node, *map_arg((node.args, node.kwargs), values.__getitem__))
        self.missing.report()
        results = zip(self.program.graph.output_node().args[0], self.program.graph_signature.output_specs, strict=True)
        outputs = _tensors([values.get(node) for node, spec in results if spec.kind.name == "USER_OUTPUT"])
        if not outputs:
            raise ExportError("the module returns no tensor")
        return finish(self.graph, [_to_array(output) for output in outputs])

    def _evaluate(self, node: Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        dynamic = any(isinstance(leaf, View) for leaf in tree_leaves((args, kwargs)))
        self._track_writes(node, dynamic)
        if not dynamic or target is operator.getitem:
            result = target(*args, **kwargs)
            return settle(self.graph, result, node.name)
        name = getattr(target, "overloadpacket", target).__name__
        name = name if name.endswith("__") else name.removesuffix("_")
        if name.startswith("_assert"):
            return None
        if name.startswith("new_") or name.endswith("_like") and not name.startswith("rand"):
            return target(torch.empty(args[0].shape), *args[1:], **kwargs)
        self.graph.origin = self._origin(node, name)
        try:
            if name not in OPERATIONS:
                raise Unsupported
            if any(result.dtype != torch.float32 for result in _tensors(node.meta["val"])[:1]):
                raise Unsupported(f"a result of type {_tensors(node.meta['val'])[0].dtype}")
            args, kwargs = map_aggregate((args, kwargs), _to_array)
            result = OPERATIONS[name](self.graph, *args, **kwargs)
        except Unsupported as error:
            self.missing.add(name, error, self._module(node))
            return map_aggregate(node.meta.get("val"), self._stand_in)
        return self._accept(node, name, result)

    def _accept(self, node: Node, name: str, result: Any) -> Any:
        if isinstance(result, list):
            # Only the first result of such as max(dim) is given. The others are indices.
            for user in node.users:
                if user.args[1] >= len(result) and user.users:  # type: ignore[operator]
                    self.missing.add(name, Unsupported("index outputs"), self._module(node))
            return result + [self._stand_in(extra) for extra in node.meta["val"][len(result) :]]
        if isinstance(result, np.ndarray):
            return torch.tensor(result, dtype=torch.float32)
        return settle(self.graph, result, node.name)

    @staticmethod
    def _stand_in(result: Any) -> Any:
        """Lets the walk go on past a missing operation, to find the others."""
        if not isinstance(result, torch.Tensor):
            return result
        shape = tuple(size if isinstance(size, int) else 1 for size in result.shape)
        return View.of(Layer("missing", [], {}, {}, shape, Origin()))

    def _track_writes(self, node: Node, dynamic: bool) -> None:
        """An in-place operation is read as a plain one, unless another view of its memory is read later."""
        schema = getattr(node.target, "_schema", None)
        source = node.args[0] if node.args else None
        shares = node.target is operator.getitem or (schema and any(r.alias_info for r in schema.returns))
        if shares and isinstance(source, Node):
            group = self.aliases[node] = self.aliases.setdefault(source, [source])
            later = (self.position[user] > self.position[node] for alias in group for user in alias.users)
            if dynamic and schema and schema.is_mutable and any(later):
                raise _NeedsFunctionalForm
            group.append(node)

    @staticmethod
    def _module(node: Node) -> str:
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return str(paths[-1]) if paths else ""

    def _origin(self, node: Node, operation: str) -> Origin:
        parameters = self.program.graph_signature.inputs_to_parameters
        if operation in ("linear", "conv1d", "conv2d", "batch_norm", "layer_norm"):
            for source in node.all_input_nodes:
                owner, _, leaf = parameters.get(source.name, "").rpartition(".")
                if owner and leaf == "weight":
                    return Origin(owner)
        module = self._module(node)
        return Origin(module, operation.replace("scaled_dot_product_", "").strip("_"), module in self.leaves)
