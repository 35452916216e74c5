"""Decides which of the inputs' sizes stay open.

The source is traced with a symbol for each. A size is fixed if the trace can't go on with a symbol, or if its
conditions leave it hardly any other value.
"""

from collections.abc import Iterable, Mapping, Set
from itertools import groupby
from typing import Any

import numpy as np

from .errors import ShapeError, SizeNeeded, first_line
from .formulas import Speller
from .graph import Array, Graph
from .sizes import Scope, Size, evaluator
from .tracing import BATCH, FrontEnd, input_shapes

Sizes = dict[str, int]


def _accepted(conditions: Iterable[Size], sizes: Mapping[str, Any]) -> Array:
    value, accepted = evaluator(sizes), np.ones(np.broadcast_shapes(*map(np.shape, sizes.values())), bool)
    for condition in conditions:
        accepted &= np.nan_to_num(value(condition)) != 0
    return accepted


def _lines(hints: Sizes, name: str) -> dict[str, Array]:
    """Sizes in which the named one varies: alone, in step with the image's others, and in proportion with them."""
    values = np.append(np.arange(1, min(4 * hints[name], 4096 + 2 * hints[name]) + 128), 2 ** np.arange(8, 17))
    lines = {}
    for other, size in hints.items():
        ways = [values * 0 + size, np.maximum(values + size - hints[name], 1), -(-values * size // hints[name])]
        lines[other] = np.concatenate(ways[:1] * 3 if BATCH in (name, other) else ways)
    return lines | {name: np.tile(values, 3)}


def _is_narrow(conditions: Iterable[Size], hints: Sizes, name: str) -> bool:
    """As when a position embedding allows 224 to 239, whose last pixels no patch covers."""
    lines = _lines(hints, name)
    values = lines[name][_accepted(conditions, lines)]
    return bool(values.max() < 2 * values.min())


def _reasons(graph: Graph, conditions: Iterable[Size]) -> str:
    return "; ".join(
        f"{place} needs {' and '.join(map(Speller(naming=False).text, group))}"
        for place, group in groupby(dict.fromkeys(conditions), graph.scope.conditions.get)
    )


def _narrow_sizes(graph: Graph) -> dict[str, str]:
    """The sizes that aren't worth leaving open, each with the reason."""
    conditions, hints, strictest = list(graph.scope.conditions), graph.scope.hints, {}
    for name in hints:
        mine = [condition for condition in conditions if name in condition.names]
        if mine and _is_narrow(conditions, hints, name):
            lines = _lines(hints, name)
            strictest[name] = min(mine, key=lambda condition: _accepted([condition], lines).sum())
    return {
        name: _reasons(graph, (strictest[other] for other in strictest if (other == BATCH) == (name == BATCH)))
        for name in strictest
    }


class Fixed(dict[str, str]):
    """The sizes that are fixed, each with the reason."""

    _suspects: Set[str] = frozenset()

    def blame(self, names: Set[str], reason: str) -> None:
        """Where either may be the cause, the batch is worth more. If it has to go too, the others get a new try."""
        if names == {BATCH}:
            for name in self._suspects:
                del self[name]
        elif BATCH in names:
            self._suspects = names - {BATCH}
        self.update(dict.fromkeys(names - {BATCH} or names, reason))


def derive(source: FrontEnd, fixed: Fixed) -> Graph:
    """Traces with as many open sizes as it can, and adds the others to `fixed`."""
    while True:
        scope = Scope()
        try:
            graph = source.trace(scope, input_shapes(source, scope, fixed))
            if not (narrow := _narrow_sizes(graph)):
                return graph
            fixed.update(narrow)
        except (SizeNeeded, ShapeError) as error:
            if not scope.hints:
                raise
            fixed.blame(error.names if isinstance(error, SizeNeeded) else scope.hints.keys(), first_line(error))


def notices(graph: Graph, source: FrontEnd, fixed: Mapping[str, str]) -> list[str]:
    """Says which sizes are fixed or restricted, and why."""
    sizes = {
        name: size
        for names, example in zip(source.size_names, source.examples, strict=True)
        for name, size in zip(names, example.shape, strict=True)
        if name
    }
    lines = []
    for (_, reason), group in groupby(filter(fixed.__contains__, sizes), lambda name: (name == BATCH, fixed[name])):
        names = list(group)
        words = " and ".join("batch size" if name == BATCH else name for name in names)
        values = " and ".join(str(sizes[name]) for name in names)
        lines.append(f"the {words} {'are' if names[1:] else 'is'} fixed at {values}, because {reason}")
    hints, layers = graph.scope.hints, _layer_sizes(graph)
    trials = [_lines(hints, name) for name in hints] if graph.scope.conditions else []
    left, biting = [_possible(layers, trial) for trial in trials], []
    for condition in graph.scope.conditions:
        kept = [taken & _accepted([condition], trial) for taken, trial in zip(left, trials, strict=True)]
        biting += [condition] * any((a != b).any() for a, b in zip(left, kept, strict=True))
        left = kept
    if biting:
        more = f', and {len(biting) - 2} more "conditions"' * (len(biting) > 2)
        lines.append(f"some sizes are refused: {_reasons(graph, biting[:2])}{more}")
    return lines


def _layer_sizes(graph: Graph) -> set[Size]:
    return {size for layer in graph.layers for size in layer.shape if isinstance(size, Size)}


def _possible(layer_sizes: Iterable[Size], sizes: Mapping[str, Any]) -> Any:
    """Where no tensor would be empty."""
    value = evaluator(sizes)
    return np.all(np.broadcast_arrays(True, *(value(size) > 0 for size in layer_sizes)), axis=0)


def other_sizes(graph: Graph) -> list[Sizes]:
    """Sizes that the model takes and that played no part in the trace: a smaller image, and a larger one."""
    hints, random = graph.scope.hints, np.random.default_rng(0)
    found: list[Sizes] = []
    if not hints:
        return []
    for batch, scales in ((3 if hints.get(BATCH) == 2 else 2, (0.5, 0.7)), (1, (1.35, 1.15))):
        wanted = {name: size * scales[i % 2] + 5 * (scales[0] > 1) for i, (name, size) in enumerate(hints.items())}
        wanted |= {BATCH: batch} if BATCH in hints else {}
        # Strides often ask for a multiple of something, and some models for sides that grow together.
        count, tried = 4096, {}
        steps, shared = 2 ** random.integers(0, 8, count), random.uniform(0.3, 2.5, count)
        for name, size in hints.items():
            aims = size * np.where(np.arange(count) % 4, random.uniform(0.3, 2.5, count), shared)
            tried[name] = np.maximum(size + np.round((aims - size) / steps) * steps, 1)
        if BATCH in hints:
            tried[BATCH] = random.choice([batch, batch, batch, 1, 2, 3, 4, hints[BATCH], 2 * hints[BATCH]], count)
        tried = {name: np.append(max(round(wanted[name]), 1), values) for name, values in tried.items()}
        distance = sum(np.abs(np.log(tried[name] / wanted[name])) + (tried[name] == hints[name]) / 4 for name in hints)
        allowed = _accepted(graph.scope.conditions, tried) & _possible(_layer_sizes(graph), tried)
        best = np.where(allowed, distance, np.inf).argmin()
        if allowed[best] and (sizes := {name: int(tried[name][best]) for name in hints}) not in [hints, *found]:
            found.append(sizes)
    return found
