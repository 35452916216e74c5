"""Sizes as formulas in the inputs' open sizes.

Each also has its value for the example, its hint. A question whose answer varies (`<`, `equal`, `int`) is answered for
the example, and that answer becomes a condition of the model. `==` and `bool` ask nothing: they say whether two
formulas are the same, so code that takes the other path must be right for equal values too.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import partialmethod
from numbers import Integral
from typing import Any

import numpy as np

Dim = Any  # an int or a Size
Number = Any  # a Dim, a float or a Call
Product = tuple["Call", ...]
Terms = dict[Product, int]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "//": np.floor_divide, "**": np.power},
    **{"==": np.equal, "!=": np.not_equal, ">=": np.greater_equal, ">": np.greater},
    **{"min": np.minimum, "max": np.maximum, "floor": np.floor, "ceil": np.ceil, "round": np.round, "sqrt": np.sqrt},
    **{"float": np.float64, "float32": np.float32},
}
COMPARISONS = ("==", "!=", ">=", ">")


class Scope:
    """The formulas of one trace, each made once, and the conditions on which the trace holds."""

    def __init__(self) -> None:
        self.hints: dict[str, int] = {}
        self.conditions: dict[Size, str] = {}  # each must not be 0, for the sake of that place in the source
        self.minimums: dict[Size, tuple[int, Size]] = {}  # the least value that a size may have, by that condition
        self.place = ""
        self.made: dict[Any, Any] = {}

    def symbol(self, name: str, hint: int) -> Size:
        self.hints[name] = hint
        if name not in self.made:
            self.made[name] = Call(self, "name", (name,), hint, 1, math.inf)
        return _size({(self.made[name],): 1})


class Formula:
    def __init__(self, scope: Scope, hint: Any, names: frozenset[str]) -> None:
        self.scope, self.hint, self.names, self.serial = scope, hint, names, len(scope.made)

    def __repr__(self) -> str:
        return f"formula{self.serial}"

    def _apply(self, sign: str, other: Number, reflected: bool = False) -> Number:
        if not isinstance(other, Formula | int | float | np.number):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        return decide(compare(sign, a, b)) if sign in COMPARISONS else _arithmetic(sign, _plain(a), _plain(b))

    __add__ = __radd__ = partialmethod(_apply, "+")
    __mul__ = __rmul__ = partialmethod(_apply, "*")
    __sub__, __rsub__ = partialmethod(_apply, "-"), partialmethod(_apply, "-", reflected=True)
    __truediv__, __rtruediv__ = partialmethod(_apply, "/"), partialmethod(_apply, "/", reflected=True)
    __floordiv__, __rfloordiv__ = partialmethod(_apply, "//"), partialmethod(_apply, "//", reflected=True)
    __mod__, __rmod__ = partialmethod(_apply, "%"), partialmethod(_apply, "%", reflected=True)
    __pow__, __rpow__ = partialmethod(_apply, "**"), partialmethod(_apply, "**", reflected=True)
    __ge__, __le__ = partialmethod(_apply, ">="), partialmethod(_apply, ">=", reflected=True)
    __gt__, __lt__ = partialmethod(_apply, ">"), partialmethod(_apply, ">", reflected=True)

    def __neg__(self) -> Number:
        return self._apply("*", -1)

    def __abs__(self) -> Number:
        return larger(self, -self)

    def __floor__(self) -> Dim:
        return _rounded("floor", self)

    def __ceil__(self) -> Dim:
        return _rounded("ceil", self)

    def __round__(self) -> Dim:
        return _rounded("round", self)

    def __trunc__(self) -> Dim:
        return math.floor(self) if self >= 0 else math.ceil(self)

    def __float__(self) -> float:
        return float(pinned(self))


class Size(Formula):
    """A whole number: a polynomial in names, and in calls that give whole numbers."""

    def __init__(self, scope: Scope, terms: Terms) -> None:
        value = sum(factor * math.prod(call.hint for call in product) for product, factor in terms.items())
        super().__init__(scope, value, names_in(list(terms)))
        self.terms = terms

    def __index__(self) -> int:
        return int(pinned(self))


class Call(Formula):
    """A name, or a function of other formulas. Outside a Size it is a float."""

    def __init__(self, scope: Scope, function: str, args: tuple[Any, ...], hint: Any, low: float, high: float) -> None:
        super().__init__(scope, hint, frozenset(args) if function == "name" else names_in(args))
        self.function, self.args, self.low, self.high = function, args, low, high


# ---------------------------------------------------------------- reading formulas


def formulas_in(value: Any) -> Iterator[Formula]:
    if isinstance(value, Formula):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from formulas_in(item)


def names_in(value: Any) -> frozenset[str]:
    return frozenset().union(*(formula.names for formula in formulas_in(value)))


def mapped(function: Callable[[Formula], Any], value: Any) -> Any:
    """Replaces each formula in a number, or in lists of them."""
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, item) for item in value)
    return function(value) if isinstance(value, Formula) else value


def hint(value: Any) -> Any:
    return mapped(lambda formula: formula.hint, value)


def evaluator(sizes: Mapping[str, Any]) -> Callable[[Number], Any]:
    """Gives values at other sizes, in doubles as the library does. A size may be an array of them."""
    known: dict[Formula, Any] = {}

    def value(x: Number) -> Any:
        if isinstance(x, Size) and x not in known:
            with np.errstate(all="ignore"):
                known[x] = sum(factor * math.prod(map(value, product)) for product, factor in x.terms.items())
        elif isinstance(x, Call) and x not in known:
            known[x] = np.float64(sizes[x.args[0]]) if x.function == "name" else _run(x.function, map(value, x.args))
        return known.get(x, x)

    return value


def _run(function: str, args: Iterable[Any]) -> Any:
    with np.errstate(all="ignore"):
        return np.float64(_FUNCTIONS[function](*map(np.float64, args)))


# ---------------------------------------------------------------- polynomials


def _plain(x: Number) -> Number:
    return x if isinstance(x, Formula) else int(x) if isinstance(x, Integral) else float(x)


def terms_of(x: Dim) -> Terms:
    return x.terms if isinstance(x, Size) else {(): x} if x else {}


def _order(product: Product) -> tuple[int, list[int]]:
    return len(product), [-call.serial for call in product]


def _size(terms: Mapping[Product, int]) -> Dim:
    """The leading term comes first, and the constant last."""
    kept = {product: terms[product] for product in sorted(terms, key=_order, reverse=True) if terms[product]}
    if not any(kept):
        return kept.get((), 0)
    scope, key = next(iter(kept))[0].scope, tuple(kept.items())
    if key not in scope.made:
        scope.made[key] = Size(scope, kept)
    return scope.made[key]


def term(product: Product) -> Dim:
    return _size({product: 1})


def _call(function: str, *args: Number, whole: bool = False, low: float = -math.inf, high: float = math.inf) -> Number:
    value = _run(function, hint(args))
    if not (formula := next(formulas_in(args), None)):
        return int(value) if whole else float(value)
    if not math.isfinite(value):
        raise ZeroDivisionError("a formula of sizes has no value")
    scope, key = formula.scope, (function, args, whole)
    if key not in scope.made:
        scope.made[key] = Call(scope, function, args, int(value) if whole else float(value), low, high)
    return term((scope.made[key],)) if whole else scope.made[key]


def _sum(a: Dim, b: Dim, sign: int) -> Dim:
    terms = dict(terms_of(a))
    for product, factor in terms_of(b).items():
        terms[product] = terms.get(product, 0) + sign * factor
    return _size(terms)


def _product(a: Dim, b: Dim) -> Dim:
    terms: Counter[Product] = Counter()
    for first, m in terms_of(a).items():
        for second, n in terms_of(b).items():
            terms[tuple(sorted(first + second, key=lambda call: call.serial))] += m * n
    return _size(terms)


def quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, if that is a whole number at all sizes by its very form."""
    if b == 0:
        return None
    result, (divisor, n) = 0, next(iter(terms_of(b).items()))
    while a != 0:
        product, m = next(iter(terms_of(a).items()))
        if m % n or Counter(divisor) - Counter(product):
            return None
        part = _size({tuple((Counter(product) - Counter(divisor)).elements()): m // n})
        result, a = result + part, a - part * b
    return result


def content(x: Dim) -> int:
    """The largest number that divides every term."""
    return math.gcd(*terms_of(x).values())


def _is_division(product: Product) -> bool:
    return len(product) == 1 and product[0].function == "//" and isinstance(product[0].args[1], int)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if (exact := quotient(a, b)) is not None:
        return exact
    if isinstance(b, Size):
        return _call("//", a, b, whole=True, low=0 if min(bounds(a)[0], bounds(b)[0]) >= 0 else -math.inf)
    if not isinstance(a, Size):
        return a // b
    if b < 0:
        return _floor_divide(-a, -b)
    outside = _size({product: n // b for product, n in a.terms.items() if n % b == 0 or not product})
    if outside != 0:
        return outside + _floor_divide(a - outside * b, b)
    if next(iter(a.terms.values())) < 0:
        return -_floor_divide(b - 1 - a, b)
    if (common := math.gcd(b, content(a - a.terms.get((), 0)))) > 1:
        return _floor_divide(_size({product: n // common for product, n in a.terms.items()}), b // common)
    for product, n in a.terms.items():
        if n == 1 and _is_division(product):  # a division of a division is one
            inner, divisor = product[0].args
            return _floor_divide(inner + (a - term(product)) * divisor, b * divisor)
    low, high = (bound // b if math.isfinite(bound) else bound for bound in bounds(a))
    return int(low) if low == high else _call("//", a, b, whole=True, low=low, high=high)


# ---------------------------------------------------------------- bounds


def _interval(terms: Mapping[Product, Any]) -> tuple[Any, Any]:
    low = high = 0
    for product, factor in terms.items():
        ends = [factor]
        for call in product:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in (call.low, call.high)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _smoothed(x: Size) -> tuple[Any, Any]:
    """Bounds from making each division exact, the outermost first, and allowing for what its rounding takes off."""
    terms: dict[Product, Any] = dict(x.terms)
    below = above = Fraction(0)
    while divisions := [product for product in terms if _is_division(product)]:
        outermost = min(divisions, key=_order)
        inner, divisor = outermost[0].args
        scale = Fraction(terms.pop(outermost), divisor)
        for product, factor in inner.terms.items():
            terms[product] = terms.get(product, 0) + scale * factor
        slack = -scale * (divisor - 1)
        below, above = (below + slack, above) if slack < 0 else (below, above + slack)
    low, high = _interval(terms)
    return low + below, high + above


def _primitive(x: Size, sign: int) -> tuple[Size, int, int]:
    """x as part * factor + constant, with the largest factor of that sign."""
    factor = sign * math.gcd(*(n for product, n in x.terms.items() if product))
    return _size({product: n // factor for product, n in x.terms.items() if product}), factor, x.terms.get((), 0)


def bounds(x: Number, depth: int = 2) -> tuple[float, float]:
    """No size that meets the conditions so far gives a value outside these."""
    if not isinstance(x, Size):
        return (x.low, x.high) if isinstance(x, Call) else (x, x)
    found = [_interval(x.terms), _smoothed(x)]
    for sign in (1, -1):
        part, factor, constant = _primitive(x, sign)
        if part in x.scope.minimums:
            end = x.scope.minimums[part][0] * factor + constant
            found.append((end, math.inf) if sign > 0 else (-math.inf, end))
    for product, factor in x.terms.items() if depth and len(x.terms) <= 6 else ():
        if len(product) == 1 and product[0].function in ("min", "max"):
            pick: Any = min if (product[0].function == "min") == (factor > 0) else max
            cases = [bounds(x + factor * (side - term(product)), depth - 1) for side in product[0].args]
            found.append((pick(case[0] for case in cases), pick(case[1] for case in cases)))
    low, high = max(pair[0] for pair in found), min(pair[1] for pair in found)
    return math.ceil(low) if math.isfinite(low) else low, math.floor(high) if math.isfinite(high) else high


def _extreme(pick: Any, a: Number, b: Number) -> Number:
    a, b = _plain(a), _plain(b)
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (pick is max) else b
    (low, high), args = map(pick, bounds(a), bounds(b)), sorted((a, b), key=lambda x: getattr(x, "serial", math.inf))
    return _call(pick.__name__, *args, whole=is_whole(a) and is_whole(b), low=low, high=high)


def smaller(a: Number, b: Number) -> Number:
    return _extreme(min, a, b)


def larger(a: Number, b: Number) -> Number:
    return _extreme(max, a, b)


# ---------------------------------------------------------------- floats


def is_whole(x: Number) -> bool:
    return isinstance(x, Size | Integral)


def _arithmetic(sign: str, a: Number, b: Number) -> Number:
    if sign == "%":
        return a - b * (a // b)
    if is_whole(a) and is_whole(b):
        if sign in "+-":
            return _sum(a, b, 1 if sign == "+" else -1)
        if sign in ("*", "//"):
            return _product(a, b) if sign == "*" else _floor_divide(a, b)
        if sign == "**" and isinstance(b, int) and b >= 0:
            return math.prod([a] * b)
    if sign == "//":  # Python doesn't round the quotient first
        return real("float", math.floor(a / b)) if _fraction(a) and _fraction(b) else pinned(a) // pinned(b)
    lows = [bounds(x)[0] for x in (a, b)]
    return _call(sign, a, b, low=0 if min(lows) >= 0 and sign != "-" else -math.inf)


def real(function: str, x: Number) -> Number:
    """One of "float", "float32" and "sqrt"."""
    return _call(function, x, low=0 if bounds(x)[0] >= 0 else -math.inf)


def _fraction(x: Number, exact: bool = True) -> tuple[Dim, Dim] | None:
    """A numerator and a positive denominator that give the float exactly, or at least its floor and ceiling."""
    if is_whole(x):
        return x, 1
    if isinstance(x, float):
        return x.as_integer_ratio() if (x * 256).is_integer() and abs(x) < 4096 else None
    if x.function == "float":
        return _fraction(x.args[0], exact)
    if x.function == "float32":
        inner = _fraction(x.args[0], exact)
        short = inner and all(len(product) < 2 for product in terms_of(inner[0])) and isinstance(inner[1], int)
        return inner if inner and short and -(2**24) < inner[0] < 2**24 else None
    if x.function not in ("+", "-", "*", "/") or not (a := _fraction(x.args[0])) or not (b := _fraction(x.args[1])):
        return None
    if x.function == "/":
        allowed = bounds(b[0])[0] > 0 and (not exact or isinstance(b[0], int) and b[0].bit_count() == 1)
        return (a[0] * b[1], a[1] * b[0]) if allowed else None
    first, second = a[0] * b[1], b[0] * a[1]
    return {"+": first + second, "-": first - second, "*": a[0] * b[0]}[x.function], a[1] * b[1]


def _rounded(function: str, x: Number) -> Dim:
    if is_whole(x):
        return x
    if (fraction := _fraction(x, exact=False)) and (function != "round" or fraction[1] == 1):
        return fraction[0] // fraction[1] if function == "floor" else -(-fraction[0] // fraction[1])
    return _call(function, x, whole=True, low=0 if x.low >= 0 else -math.inf)


# ---------------------------------------------------------------- questions


def compare(sign: str, a: Number, b: Number) -> Dim:
    """1 where the comparison holds, and 0 elsewhere. Between whole numbers, a Size is compared with a constant."""
    a, b = _plain(a), _plain(b)
    if not is_whole(a) or not is_whole(b):
        if a is b or (b == 0 and sign == ">=" and bounds(a)[0] >= 0):
            return int(sign in ("==", ">="))
        return _call(sign, a, b, whole=True, low=0, high=1)
    x, sign = (a - b - 1, ">=") if sign == ">" else (a - b, sign)
    low, high = bounds(x)
    if low > 0 or high < 0 or (low == 0 and (sign == ">=" or high == 0)):
        return int(_run(sign, (hint(x), 0)))
    if sign == "!=" and 0 in (low, high):
        return compare(">", x if low == 0 else -x, 0)
    x, common, constant = _primitive(x, -1 if sign != ">=" and next(iter(x.terms.values())) < 0 else 1)
    if sign != ">=" and constant % common:
        return int(sign == "!=")
    limit = -(constant // common)
    (product, factor), *others = x.terms.items()
    if sign == ">=" and not others and _is_division(product):
        inner, divisor = product[0].args
        return compare(">=", inner, limit * divisor) if factor > 0 else compare(">", (1 - limit) * divisor, inner)
    for call in product if sign != ">=" and limit == 0 else ():
        if call.low > 0 and (rest := quotient(x, term((call,)))) is not None:
            return compare(sign, rest, 0)
    return _call(sign, x, limit, whole=True, low=0, high=1)


def comparison_in(x: Dim) -> Call | None:
    (product, factor), *others = x.terms.items()
    return product[0] if factor == len(product) == 1 and not others and product[0].function in COMPARISONS else None


def negation(x: Dim) -> Dim:
    if not isinstance(x, Size) or not (call := comparison_in(x)):
        return compare("==", x, 0)
    a, b = call.args
    return compare(*{"==": ("!=", a, b), "!=": ("==", a, b), ">=": (">", b, a), ">": (">=", b, a)}[call.function])


def decide(x: Dim) -> bool:
    """Is it other than 0? The model then takes only sizes that give the same answer."""
    condition = x if hint(x) else negation(x)
    if isinstance(condition, Size):
        condition.scope.conditions.setdefault(condition, condition.scope.place)
        call = comparison_in(condition)
        if call and call.function == ">=" and isinstance(call.args[0], Size) and isinstance(call.args[1], int):
            _learn(condition, *call.args)
    return bool(hint(x))


def _learn(condition: Size, x: Size, least: int) -> None:
    """Of two lower limits on one size, only the higher stays a condition."""
    if (known := x.scope.minimums.setdefault(x, (least, condition)))[0] != least:
        del x.scope.conditions[known[1] if known[0] < least else condition]
        x.scope.minimums[x] = max(known, (least, condition), key=lambda pair: pair[0])
    (product, factor), *others = x.terms.items()
    if len(product) == 1 and not others:
        call = product[0]
        call.low, call.high = (max(call.low, least), call.high) if factor > 0 else (call.low, min(call.high, -least))


def equal(a: Number, b: Number) -> bool:
    return a == b or decide(compare("==", a, b))


def pinned(value: Any) -> Any:
    """The example's value, which becomes a condition."""
    for formula in formulas_in(value):
        equal(formula, formula.hint)
    return hint(value)
