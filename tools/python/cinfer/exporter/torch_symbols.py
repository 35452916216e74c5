"""Lets a module compute with our formulas, as torch.SymInt, SymFloat and SymBool."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
import torch.fx.experimental.sym_node  # gives those three their operators

from . import sizes
from .sizes import Formula, Number, compare, decide, hint, pinned

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

_ARITHMETIC: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg", "pos", "abs")},
    **dict.fromkeys(("truediv", "int_truediv", "float_truediv"), operator.truediv),
    **dict.fromkeys(("floordiv", "int_floordiv"), operator.floordiv),
    **dict.fromkeys(("pow", "float_pow"), lambda a, b: a ** (1.0 * b)),
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "pow_by_natural": lambda a, b: a ** pinned(b),
    "lshift": lambda a, b: a * 2 ** pinned(b),
    "rshift": lambda a, b: a // 2 ** pinned(b),
    "round": lambda x, digits=None: round(x) if digits is None else round(pinned(x), digits),
    "sym_float": lambda x: sizes.real("float", x),
    "sym_sqrt": lambda x: sizes.real("sqrt", x),
    "sym_min": sizes.smaller,
    "sym_max": sizes.larger,
    "sym_sum": lambda _, nodes: sum(node.value for node in nodes),
    "bitwise_and": lambda a, b: a % (b + 1) if isinstance(b, int) and not b & (b + 1) else pinned(a) & pinned(b),
    "bitwise_or": lambda a, b: pinned(a) | pinned(b),
    "bitwise_xor": lambda a, b: pinned(a) ^ pinned(b),
}
# A truth is a formula that gives 0 or 1.
_LOGIC: dict[str, Callable[..., Number]] = {
    "eq": lambda a, b: compare("==", a, b),
    "ne": lambda a, b: compare("!=", a, b),
    "ge": lambda a, b: compare(">=", a, b),
    "gt": lambda a, b: compare(">", a, b),
    "le": lambda a, b: compare(">=", b, a),
    "lt": lambda a, b: compare(">", b, a),
    "sym_and": operator.mul,
    "sym_or": sizes.larger,
    "sym_not": sizes.negation,
    "is_integer": lambda x: compare("==", math.floor(x), x),
}


class _Node:
    """What PyTorch expects inside each of the three."""

    def __init__(self, value: Number, truth: bool = False) -> None:
        self.value, self.truth = value, truth

    def __getattr__(self, name: str) -> Callable[..., _Node]:
        if not (function := _ARITHMETIC.get(name) or _LOGIC.get(name)):
            raise AttributeError(f"a size has no {name}")
        return lambda *others: _Node(function(self.value, *(getattr(x, "value", x) for x in others)), name in _LOGIC)

    def is_int(self) -> bool:
        return not self.truth and sizes.is_whole(self.value)

    def is_float(self) -> bool:
        return not sizes.is_whole(self.value)

    def is_bool(self) -> bool:
        return self.truth

    def is_symbolic(self) -> bool:
        return isinstance(self.value, Formula)

    def is_constant(self) -> bool:
        return not self.is_symbolic() and not self.is_float()

    def is_nested_int(self) -> bool:
        return False

    has_hint = is_nested_int  # so that PyTorch takes no shortcut for the example's sake

    def wrap_int(self, value: Number) -> _Node:
        return _Node(value)

    wrap_float = wrap_int

    def wrap_bool(self, value: bool) -> _Node:
        return _Node(int(value), True)

    def clone(self) -> _Node:
        return self

    def maybe_as_int(self) -> int | None:
        return None if self.is_symbolic() else self.value

    def guard_int(self, *_: Any) -> Number:
        return pinned(self.value)

    int_ = guard_float = guard_int

    def guard_bool(self, *_: Any) -> bool:
        return decide(compare("!=", self.value, 0.0) if self.is_float() else self.value)

    bool_ = expect_true = guard_size_oblivious = guard_bool

    def statically_known_true(self, *_: Any) -> bool:
        return self.value == 1

    guard_or_false = statically_known_true

    def guard_or_true(self, *_: Any) -> bool:
        return self.value != 0

    def _graph_repr(self) -> Any:
        return repr(hint(self.value))

    str = _graph_repr


def to_torch(size: Number) -> Any:
    node: Any = _Node(size)
    return torch.SymInt(node) if isinstance(size, Formula) else size


def from_torch(value: Any) -> Any:
    return vars(value.node)["value"] if isinstance(value, SYMBOLS) else value


def without_shortcuts() -> AbstractContextManager[Any]:
    """Sizes count as unequal unless they are always equal.

    For calls in which an older PyTorch asks only to save work, as for an empty tensor or a slice of a whole axis. Its
    question would become a condition of the model.
    """
    return patch.dict(_LOGIC, eq=lambda a, b: int(compare("==", a, b) == 1))


@contextmanager
def symbolic_builtins(traced: Any) -> Iterator[None]:
    """Python's own len needs a number, and its min and max would pick a side for good. torch.export does likewise."""
    originals = {name: getattr(builtins, name) for name in ("len", "min", "max")}

    def extreme(original: Any, symbolic: Any) -> Any:
        @wraps(original)
        def replacement(*args: Any, **options: Any) -> Any:
            values = args[0] if args and not args[1:] and isinstance(args[0], list | tuple) else args
            if options or not any(isinstance(x, torch.SymInt) for x in values) or not all(map(_is_int, values)):
                return original(*args, **options)
            result = from_torch(values[0])
            for x in values[1:]:
                result = symbolic(result, from_torch(x))
            return to_torch(result)

        return replacement

    length = originals["len"]
    vars(builtins).update(
        len=lambda x: x.__len__() if type(x) is traced else length(x),
        min=extreme(originals["min"], sizes.smaller),
        max=extreme(originals["max"], sizes.larger),
    )
    try:
        yield
    finally:
        vars(builtins).update(originals)


def _is_int(x: Any) -> bool:
    return isinstance(x, int | torch.SymInt)
