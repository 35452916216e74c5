"""Compares a written model with its source."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

import cinfer

from .choices import with_the_sources_choices
from .errors import ExportError, SizeNeeded, first_line
from .graph import Array, Graph, Layer
from .opening import Sizes, other_sizes
from .samples import inputs_like
from .sizes import evaluator
from .tracing import BATCH, FrontEnd

# One image's relative L2 error, by the weights' type. Rounding stays far below these, and a wrong layer far above.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}
# In a quantised model, a value that rounds the other way sets off more, until it differs as much as by the rounding.
QUANTIZED_TOLERANCE = 1e-1
# A part of an output is judged as if it were at least this large, as scores under it decide nothing.
FAINTEST_PART = 1e-2
# The share of its inputs' size, in units of the tolerance, that rounding leaves in a result which is nearly zero.
ROUNDING = 1e-3
# A steep part, such as a sigmoid of huge logits, may also differ as the original does from itself when its input moves
# by this share, but by no more than MOST_NOISE.
NUDGE, MOST_NOISE = 1e-6, 1e-1
_ELEMENTS_A_RUN = 1 << 27


def _squares(got: Array, expected: Array) -> tuple[Array, Array]:
    """Of the difference and of the expected values. A NaN on either side is an infinite difference."""
    agreed = np.isinf(expected) & (got == expected)
    got, expected = (np.where(agreed, 0, x).astype(np.float64) for x in (got, expected))
    with np.errstate(all="ignore"):
        return np.nan_to_num((got - expected) ** 2, nan=np.inf, posinf=np.inf), np.nan_to_num(expected**2, posinf=0)


def _by_image(got: Array, expected: Array, batch: int) -> tuple[Array, Array]:
    """Each image's root mean square difference, and that of its expected values."""
    if got.shape != expected.shape:
        return np.array([np.inf]), np.ones(1)
    rows = batch if expected.shape[:1] == (batch,) else 1
    difference, size = (np.sqrt(x.reshape(rows, -1).mean(1)) for x in _squares(got, expected))
    return difference, size


def _relative(difference: Array, size: Array) -> float:
    return float((difference / np.maximum(size, 1e-30)).max())


def _part_errors(got: Array, expected: Array, axis: int, starts: Sequence[int]) -> Array:
    """Those of the parts that begin at these places on an axis."""
    others = tuple(i for i in range(got.ndim) if i != axis)
    lengths = np.diff([*starts, got.shape[axis]])
    difference, size = (np.sqrt(np.add.reduceat(x.mean(others), starts) / lengths) for x in _squares(got, expected))
    return np.asarray(difference / np.maximum(size, FAINTEST_PART))


def _run(net: Any, inputs: Sequence[Array]) -> list[Array]:
    outputs = net(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


class _Trial:
    """The model and its source, at one set of sizes."""

    def __init__(self, source: FrontEnd, graph: Graph, path: Path, sizes: Sizes, tolerance: float) -> None:
        self.source, self.graph, self.path, self.tolerance = source, graph, path, tolerance
        value = evaluator(sizes)
        self.size_of: Callable[[Any], int] = lambda size: int(value(size))
        shapes = [tuple(map(self.size_of, layer.shape)) for layer in graph.inputs]
        self.inputs, self.batch = inputs_like(source.examples, shapes), self.size_of(graph.batch)
        self.where = "for an input of " + " and ".join(str(list(shape)) for shape in shapes)
        self._layers: tuple[str, dict[Layer, float]] | None = None

    def judge_all(self, got: Sequence[Array], expected: Sequence[Array], detects: bool) -> None:
        try:
            for results in zip(self.graph.outputs, got, expected, strict=True):
                self.judge(*results, detects)
        except ExportError:
            guided = with_the_sources_choices(
                self.source, self.graph, self.path, self.inputs, self.size_of, self.tolerance
            )
            if guided is None:
                raise
            for results in zip(self.graph.outputs, guided, expected, strict=True):
                self.judge(*results, detects)

    def judge(self, layer: Layer, got: Array, expected: Array, detects: bool) -> None:
        output = f'output "{layer.name}"'
        if got.shape != expected.shape:
            raise ExportError(f"{output} is {list(got.shape)}, not {list(expected.shape)}, {self.where}")
        difference, size = _by_image(got, expected, self.batch)
        blank = expected.size > 1 and expected.min() == expected.max()
        if blank or _relative(difference, size) > self.tolerance:
            # An output that is nearly zero says little either way, and the layers before it say more.
            culprit, rounding = self._walk()
            if (difference > self.tolerance * size + rounding[layer]).any():
                error = _relative(difference, size)
                raise ExportError(f"{output} differs from the original by {error:.2g} {self.where}{culprit}")
            if culprit:
                raise ExportError(f"{output} is too faint to judge {self.where}{culprit}")
        for axis, starts in self._parts(layer, got, detects):
            errors = _part_errors(got, expected, axis, starts)
            if errors.max() > self.tolerance:
                index = self.graph.outputs.index(layer)
                noise = np.max([_part_errors(run[index], expected, axis, starts) for run in self._nudged], axis=0)
                errors[errors <= np.minimum(self.tolerance + 4 * noise, MOST_NOISE)] = 0
            if errors.max() > self.tolerance:
                raise ExportError(
                    f"{output} differs from the original by {errors.max():.2g} at index {starts[errors.argmax()]} of "
                    f"axis {axis} {self.where}{self._walk()[0]}"
                )

    @cached_property
    def _nudged(self) -> list[Sequence[Array]]:
        """The original's outputs for inputs that differ only in their last bits."""
        random = np.random.default_rng(0)

        def nudge(x: Array) -> Array:
            return np.asarray(x * random.uniform(1 - NUDGE, 1 + NUDGE, x.shape), x.dtype) if x.dtype.kind == "f" else x

        return [self.source.run(list(map(nudge, self.inputs))) for _ in range(3)]

    def _parts(self, layer: Layer, got: Array, detects: bool) -> list[tuple[int, list[int]]]:
        """Boxes in pixels would drown the scores beside them."""
        if detects and got.ndim == 3:
            return [(axis, list(range(got.shape[axis]))) for axis in (1, 2)]
        if layer.type != "concat":
            return []
        lengths = [self.size_of(part.shape[layer.attrs["axis"]]) for part in layer.inputs]
        return [(layer.attrs["axis"], np.cumsum([0, *lengths[:-1]]).tolist())]

    def _walk(self) -> tuple[str, dict[Layer, float]]:
        """Names the first layer that differs by more than rounding explains, and says how much that is for each."""
        if self._layers:
            return self._layers
        measured, culprit = self._measure(), ""
        sizes = {
            layer: float(np.sqrt(np.mean(np.square(x, dtype=float))))
            for layer, x in zip(self.graph.inputs, self.inputs, strict=True)
        }
        rounding = dict.fromkeys(self.graph.inputs, 0.0)
        for layer in self.graph.layers:
            read = [x for x in layer.inputs if x.follows is None]
            before = max((sizes[x] for x in read), default=0)
            sizes[layer] = float(measured[layer][1].max()) if layer in measured else before
            rounding[layer] = max((rounding[x] for x in read), default=0)
            if layer.weights or layer.type in ("mul", "div", "matmul"):
                rounding[layer] *= min(sizes[layer] / max(before, 1e-30), 1e3)
            else:
                rounding[layer] = max(rounding[layer], ROUNDING * self.tolerance * before)
            if layer in measured and not culprit:
                difference, size = measured[layer]
                if (difference > self.tolerance * size + rounding[layer]).any():
                    error = _relative(difference, size)
                    culprit = f'; the first layer that differs is "{layer.name}" ({layer.type}), by {error:.2g}'
        self._layers = culprit, rounding
        return self._layers

    def _measure(self) -> dict[Layer, tuple[Array, Array]]:
        waiting = list(self.graph.witnessed().items())
        measured: dict[Layer, tuple[Array, Array]] = {}
        while waiting:
            sizes = np.cumsum([prod(map(self.size_of, layer.shape)) for _, layer in waiting])
            count = max(int(np.searchsorted(sizes, _ELEMENTS_A_RUN)), 1)
            measured |= self._measure_some(dict(waiting[:count]))
            waiting = waiting[count:]
        return measured

    def _measure_some(self, layers: Mapping[str, Layer]) -> dict[Layer, tuple[Array, Array]]:
        net = cinfer.load(self.path, device="cpu", outputs=[layer.name for layer in layers.values()])
        ours, measured = dict(zip(layers, _run(net, self.inputs), strict=True)), {}

        def see(name: str, expected: Array) -> None:
            got = self.graph.witnesses[layers[name]][1].apply(ours[name], self.size_of)
            measured[layers[name]] = _by_image(got, expected, self.batch)

        self.source.observe(self.inputs, layers, see)
        return measured


def self_check(source: FrontEnd, graph: Graph, path: Path, weights: str, detects: bool) -> None:
    """Runs the model at `path` on the CPU: on the example, and then at other sizes that it takes.

    A failure raises SizeNeeded while sizes are open, since the source may treat a symbol unlike a number.
    """
    tolerance, hints = max(TOLERANCES[weights], TOLERANCES["fp16" if source.half else "fp32"]), graph.scope.hints
    tolerance = QUANTIZED_TOLERANCE if graph.quantized else tolerance
    net = cinfer.load(path, device="cpu")
    for sizes in [hints, *other_sizes(graph)]:
        trial = _Trial(source, graph, path, sizes, tolerance)
        changed = frozenset(name for name in sizes if sizes[name] != hints[name])
        try:
            expected = source.run(trial.inputs)
            for layer, values in zip(graph.outputs, expected, strict=False):
                if np.isnan(values).any():
                    raise ExportError(f'the original model gives NaN in output "{layer.name}" {trial.where}')
        except ExportError:
            if changed:  # the original has no answer to compare with
                continue
            raise
        try:
            if len(expected) != len(graph.outputs):
                raise ExportError(f"the original gives {len(expected)} outputs {trial.where}")
            trial.judge_all(_run(net, trial.inputs), expected, detects)
        except (ExportError, cinfer.Error) as error:
            if not (names := changed or frozenset(hints.keys() - {BATCH} or hints)):
                raise
            raise SizeNeeded(names, f"the check failed: {first_line(error).replace(f'{path}: ', '')}") from None
