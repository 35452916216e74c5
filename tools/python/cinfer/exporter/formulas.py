"""Writes formulas as the model file holds them."""

import math
from typing import Any

from .graph import VIEW_TYPES, Graph, Layer
from .sizes import COMPARISONS, Call, Formula, Number, Size, comparison_in, mapped, term, terms_of

# How tightly each operator binds.
_SUM, _PRODUCT, _OPERAND = 1, 2, 4
_LEVELS = {**dict.fromkeys(COMPARISONS, 0), "+": _SUM, "-": _SUM, "*": _PRODUCT, "/": _PRODUCT, "//": _PRODUCT, "**": 3}
_LONGEST = 60  # a longer part gets a name, so that the text can't double with each layer

Text = tuple[str, int]


def _within(text: Text, level: int) -> str:
    return text[0] if text[1] >= level else f"({text[0]})"


class Speller:
    def __init__(self, naming: bool = True) -> None:
        self.sizes: dict[str, str] = {}
        self._naming = naming
        self._texts: dict[Formula, Text] = {}

    def text(self, x: Number) -> str:
        call = comparison_in(x) if isinstance(x, Size) else None
        return (self._call(call) if call else self._spell(x))[0]

    def _spell(self, x: Number) -> Text:
        if not isinstance(x, Formula):
            return repr(x), _OPERAND if x >= 0 else _SUM
        if x not in self._texts:
            text = self._call(x) if isinstance(x, Call) else self._sum(self._parts(x))
            if isinstance(x, Call) and len(text[0]) > _LONGEST:
                name = f"part{len(self.sizes) + 1}"
                self.sizes[name], text = text[0], (name if self._naming else "...", _OPERAND)
            self._texts[x] = text
        return self._texts[x]

    def _parts(self, x: Any) -> list[tuple[int, Text | None]]:
        """Each term's factor and the rest of it. A remainder is written as one."""
        for product, factor in terms_of(x).items():
            inner, divisor = product[0].args if len(product) == 1 and product[0].function == "//" else (0, None)
            if isinstance(divisor, int) and factor % divisor == 0:
                rest = x - factor * term(product) + factor // divisor * inner
                if sum(map(bool, terms_of(rest))) < sum(map(bool, x.terms)) - 1:
                    remainder = f"{_within(self._spell(inner), _PRODUCT)} % {divisor}", _PRODUCT
                    return [(-factor // divisor, remainder), *self._parts(rest)]
        parts: list[tuple[int, Text | None]] = []
        for product, factor in terms_of(x).items():
            texts = [self._spell(call) for call in product]
            joined = " * ".join(_within(text, _OPERAND) for text in texts), _PRODUCT
            parts.append((factor, joined if len(texts) > 1 else texts[0] if texts else None))
        return parts

    @staticmethod
    def _sum(parts: list[tuple[int, Text | None]]) -> Text:
        if len(parts) == 1 and parts[0][0] == 1 and parts[0][1]:
            return parts[0][1]
        words = ""
        for factor, text in sorted(parts, key=lambda part: part[0] < 0):
            bare = abs(factor) == 1 and (words or factor > 0)
            scale = "" if text and abs(factor) == 1 else f"{abs(factor)} * " if text else str(abs(factor))
            words += (" - " if factor < 0 else " + ") if words else "-" * (factor < 0)
            words += scale + (_within(text, _PRODUCT if bare else _OPERAND) if text else "")
        return words or "0", _PRODUCT if len(parts) == 1 and parts[0][0] > 0 else _SUM

    def _call(self, x: Call) -> Text:
        if x.function in ("name", "float"):
            return (x.args[0], _OPERAND) if x.function == "name" else self._spell(x.args[0])
        if x.function not in _LEVELS:
            return f"{x.function}({', '.join(self._spell(arg)[0] for arg in x.args)})", _OPERAND
        sign, level = x.function, _LEVELS[x.function]
        if sign in COMPARISONS and isinstance(x.args[0], Size) and isinstance(x.args[1], int):
            parts = self._parts(x.args[0] - x.args[1])
            left, right = ([(abs(n), text) for n, text in parts if (n > 0) == side] for side in (True, False))
            if not any(text for _, text in left):
                left, right, sign = right, left, sign.replace(">", "<")
            a, b = self._sum(left), self._sum(right)
        else:
            a, b = map(self._spell, x.args)
        return f"{_within(a, level + (sign == '**' or not level))} {sign} {_within(b, level + 1)}", level


def _is_range(layer: Layer) -> bool:
    return _is_range(layer.inputs[0]) if layer.type in VIEW_TYPES else layer.type == "range"


def _keeps_fp32(layer: Layer) -> bool:
    """fp16 can't count past 2,048, nor hold an image's area."""
    if layer.follows is None:
        return layer.type not in VIEW_TYPES and any(map(_is_range, layer.inputs))
    return layer.type == "range" or any(source.attrs.get("precision") for source in layer.inputs)


def spell_out(graph: Graph) -> dict[str, Any]:
    """Turns the formulas among the layers' attributes into text. Returns the keys that the top level needs."""
    speller = Speller()
    for layer in graph.layers:
        attrs = dict(layer.attrs)
        if layer.type == "reshape" and sum(isinstance(size, Size) for size in layer.shape) == 1:
            attrs["shape"] = mapped(lambda _: -1, attrs["shape"])
        layer.attrs = {key: mapped(speller.text, value) for key, value in attrs.items()}
        if layer.type == "pad" and math.isinf(attrs["value"]):
            layer.attrs["value"] = str(attrs["value"])
        if _keeps_fp32(layer):
            layer.attrs["precision"] = "fp32"
    conditions = [speller.text(condition) for condition in graph.scope.conditions]
    return {key: value for key, value in (("sizes", speller.sizes), ("conditions", conditions)) if value}
