"""What a run gives, copied out of the library's results."""

import ctypes
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from cinfer._library import TASKS, RawFinding, api, decode


@dataclass(frozen=True)
class Finding:
    """A class, a detected box or a class in a mask, by the model's task."""

    index: int
    label: str | None
    score: float
    xyxy: tuple[float, ...] | None = None
    pixels: int | None = None


@dataclass(frozen=True)
class Result:
    """One input of a stream, with its findings and raw outputs, or else with an error."""

    input: Any
    findings: list[Finding] | None = None  # None too if the output has no task
    outputs: tuple[Any, ...] | None = None  # the input's row of each
    error: str | None = None
    fatal: bool = False  # the model or the device is at fault, so other inputs will fail too


def findings_of(results: Any, output: int, row: int, top: int | None) -> list[Finding]:
    task = api.results_task(results, output)
    if top is None:
        top = 5 if TASKS[task] == "classify" else 0
    found, count = ctypes.POINTER(ctypes.POINTER(RawFinding))(), ctypes.c_int()
    api.results_find(results, output, row, top, ctypes.byref(found), ctypes.byref(count))
    return [
        Finding(
            raw.index,
            None if raw.label is None else decode(raw.label),
            raw.score,
            tuple(raw.box) if TASKS[task] == "detect" else None,
            raw.pixels if TASKS[task] == "segment" else None,
        )
        for raw in (found[i].contents for i in range(count.value))
    ]


def outputs_of(results: Any, row: int | None = None, row_count: int = 0) -> list[Any]:
    """Each output, or one row of each that has a row for each input."""
    arrays = []
    for pointer in itertools.takewhile(bool, (api.results_output(results, index) for index in itertools.count())):
        tensor = pointer.contents
        by_row = row is not None and tensor.sizes[:1] == (row_count,)
        arrays.append(array := np.empty(tensor.sizes[by_row:], np.float32))
        ctypes.memmove(array.ctypes.data, tensor.data + (row or 0) * by_row * array.nbytes, array.nbytes)
    return arrays
