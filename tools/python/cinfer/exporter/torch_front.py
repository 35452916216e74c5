"""The front end for PyTorch modules."""

import copy
import inspect
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from .errors import ExportError, ShapeError, first_line
from .graph import Array, Graph
from .shapes import Shape
from .sizes import Scope, hint
from .torch_aliases import Slot
from .torch_numbers import symbolic_numbers
from .torch_symbols import symbolic_builtins
from .torch_tracer import Traced, Tracer
from .tracing import BATCH, finish, input_shapes
from .views import View


@contextmanager
def _plain_inference() -> Iterator[None]:
    """Turns off gradients, warnings, and the fused transformer operations, which hide their layers."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _as_export() -> AbstractContextManager[Any]:
    """Libraries ask torch.compiler whether to skip their caches, and their shortcuts that look at values."""
    return patch.multiple(torch.compiler, create=True, is_compiling=lambda: True, is_exporting=lambda: True)


def _private_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A float32 copy on the CPU in eval mode, which shares the parameters' memory where it can."""
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _private_copy(module.module)
    copies: dict[int, torch.Tensor] = {id(p): torch.nn.Parameter(p.detach().cpu(), False) for p in module.parameters()}
    # Weight norm and pruning leave computed tensors on a module, which deepcopy refuses.
    held = (value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor))
    copies.update({id(tensor): tensor.detach().cpu().clone() for tensor in held})
    return copy.deepcopy(module, copies).cpu().float().eval()


def _size_names(examples: list[Array]) -> list[list[str | None]]:
    """Inputs share the names of those sizes in which their examples agree."""
    images = list(dict.fromkeys(example.shape[2:] for example in examples if example.ndim == 4))
    result = []
    for example in examples:
        names: list[str | None] = [None] * example.ndim
        if example.ndim > 1 and example.shape[:1] == examples[0].shape[:1]:
            names[0] = BATCH
        if example.ndim == 4:
            index = images.index(example.shape[2:])
            names[2:] = [side + f"_{index}" * bool(index) for side in ("height", "width")]
        if example.ndim == 2 and examples[0].dtype.kind == "i" and example.shape == examples[0].shape:  # token ids
            names[1] = "length"
        result.append(names)
    return result


def _input_names(module: torch.nn.Module, count: int) -> list[str]:
    names = []
    script = isinstance(module, torch.jit.ScriptModule)
    for parameter in () if script else inspect.signature(module.forward).parameters.values():
        many = parameter.kind == parameter.VAR_POSITIONAL
        names += [f"{parameter.name}_{index}" for index in range(count)] if many else [parameter.name]
    return (names + [f"input_{index}" for index in range(count)])[:count]


def _output_names(returned: Any, name: str = "") -> list[str]:
    """The keys that lead to each tensor. A place in a list counts only below a key."""
    if isinstance(returned, Mapping) or hasattr(returned, "_asdict"):
        items = (returned if isinstance(returned, Mapping) else returned._asdict()).items()
    elif isinstance(returned, list | tuple):
        items = [(index if name else "", item) for index, item in enumerate(returned)]
    else:
        return [name for x in tree_leaves(returned) if isinstance(x, torch.Tensor)]
    return [found for key, item in items for found in _output_names(item, f"{name}.{key}" if name else str(key))]


def _failure(error: Exception) -> str:
    """The message, and the last line outside PyTorch and the exporter that led to it."""
    ours = (Path(torch.__file__).parent, Path(__file__).parent)
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not any(map(Path(f.filename).is_relative_to, ours))
    ]
    return first_line(error) + "".join(f" ({Path(f.filename).name}, line {f.lineno})" for f in frames[-1:])


class TorchFrontEnd:
    def __init__(self, module: torch.nn.Module, examples: list[Array], many_sizes: bool = False) -> None:
        """With `many_sizes`, an open image size is worth computing grids and masks in each run."""
        self.module, self.many_sizes = _private_copy(module), many_sizes
        self.examples, self.half, self.size_names = examples, False, _size_names(examples)
        self.output_names: list[str] = []
        self._fixed: set[str] = set()

    def trace(self, scope: Scope, shapes: Sequence[Shape]) -> Graph:
        self._fixed = {name for names in self.size_names for name in names if name} - scope.hints.keys()
        return self._trace(scope, shapes, self.examples, None)

    def _trace(
        self, scope: Scope, shapes: Sequence[Shape], inputs: Sequence[Array], see: Callable[[str, Array], None] | None
    ) -> Graph:
        module, graph = _private_copy(self.module), Graph(scope)  # a module may keep what it computes
        graph.many_sizes = self.many_sizes and bool(scope.hints.keys() - {BATCH})
        tracer = Tracer(module, graph, see)
        traced = [
            Traced(tracer, Slot(torch.tensor(x), View.of(graph.add_input(name, shape, x.dtype))), shape)
            for name, shape, x in zip(_input_names(module, len(shapes)), shapes, inputs, strict=True)
        ]
        try:
            # Below autograd, such as linear and layer_norm arrive whole.
            with (
                _plain_inference(),
                _as_export(),
                torch._C._AutoDispatchBelowADInplaceOrView(),
                symbolic_builtins(Traced),
                symbolic_numbers(module) if graph.many_sizes else nullcontext(),
                tracer,
            ):
                returned = module(*traced)
        except Exception as error:  # the module's own code may raise anything
            if isinstance(error, ExportError):
                raise
            if scope.hints:
                raise ShapeError(f"the module can't work with a symbol: {_failure(error)}") from error
            shown = ", ".join(str(list(hint(shape))) for shape in shapes)
            raise ShapeError(f"can't trace the module for {shown}: {_failure(error)}") from error
        self.output_names = _output_names(returned)
        return finish(graph, tracer.outputs(returned))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            with _plain_inference():
                returned = _private_copy(self.module)(*map(torch.tensor, inputs))
        except Exception as error:
            raise ExportError(f"the module fails: {_failure(error)}") from error
        return [x.detach().numpy() for x in tree_leaves(returned) if isinstance(x, torch.Tensor)]

    def observe(self, inputs: Sequence[Array], names: Collection[str], see: Callable[[str, Array], None]) -> None:
        scope = Scope()
        shapes = input_shapes(self, scope, self._fixed, inputs)
        self._trace(scope, shapes, inputs, lambda name, values: see(name, values) if name in names else None)
