"""Stand-ins for the calls that would make plain numbers of open sizes.

They keep more sizes open, but what would be a constant is then computed in each run. So they serve only a model whose
recipe gives it images of many sizes.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from .torch_symbols import SYMBOLS

_linspace = torch.linspace


class _LikeInt(type):
    def __call__(cls, *args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], torch.SymInt | torch.SymFloat):
            return args[0] if isinstance(args[0], torch.SymInt) else math.trunc(args[0])
        return int(*args, **options)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)


class _Int(int, metaclass=_LikeInt):
    pass


def _has_symbols(values: Any) -> bool:
    return any(isinstance(x, SYMBOLS) for x in tree_leaves(values))


def _stacking(original: Any) -> Any:
    def tensor(data: Any, dtype: torch.dtype | None = None, *rest: Any, **options: Any) -> torch.Tensor:
        if not _has_symbols(data):
            return original(data, *rest, dtype=dtype, **options)
        whole = all(isinstance(x, int | torch.SymInt) for x in tree_leaves(data))
        dtype = dtype or (torch.int64 if whole else torch.float32)
        if isinstance(data, list | tuple):
            return torch.stack([tensor(part, dtype) for part in data])
        return torch.scalar_tensor(data, dtype=dtype)

    return tensor


def _spaced(start: Any, end: Any, steps: Any, **options: Any) -> torch.Tensor:
    if not _has_symbols([start, end, steps]) or options.get("dtype") not in (None, torch.float32):
        return _linspace(start, end, steps, **options)
    return torch.arange(steps, dtype=torch.float32) * ((end - start) / torch.sym_max(steps - 1, 1)) + start


@contextmanager
def symbolic_numbers(module: torch.nn.Module) -> Iterator[None]:
    """For torch.tensor, as_tensor and linspace, and for `int` in the files that define the module's own classes."""
    files = {type(part).__module__ for part in module.modules()} & sys.modules.keys()
    with ExitStack() as patches:
        for name in files:
            if not name.startswith("torch.") and not hasattr(sys.modules[name], "int"):
                patches.enter_context(patch.object(sys.modules[name], "int", _Int, create=True))
        stacking: dict[str, Any] = {name: _stacking(getattr(torch, name)) for name in ("tensor", "as_tensor")}
        patches.enter_context(patch.multiple(torch, linspace=_spaced, **stacking))
        # Models then resize a position embedding even at its own size, which a branch would have us refuse.
        patches.enter_context(patch.object(torch.jit, "is_tracing", lambda: True))
        yield
