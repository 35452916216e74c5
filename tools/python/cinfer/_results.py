"""What a run gives, copied out of the library's results."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from cinfer._library import DTYPES, TASKS, RawFinding, Tensor, api, decode, quick

_PICTURE_TYPES = {0: np.float32, 2: np.uint8, 3: np.int32}  # by the library's codes
# memmove, but keeping the GIL as `quick` does.
_copy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(("memmove", ctypes.pythonapi))


@dataclass(frozen=True)
class Finding:
    """A class, a detected box or a class in a mask, by the model's task. What the model doesn't give is None."""

    index: int
    label: str | None
    score: float
    xyxy: tuple[float, ...] | None = None
    pixels: int | None = None
    keypoints: tuple[tuple[float, ...], ...] | None = None  # rows of x, y and score
    xywhr: tuple[float, ...] | None = None  # an oriented box's centre, width, height and clockwise angle in radians

    # A mask's height, width and packed runs. It is no field, so that findings stay small to print and plain to save.
    _runs = cast("tuple[int, int, bytes] | None", None)

    @property
    def rle(self) -> dict[str, list[int]] | None:
        """The mask in COCO's run-length form."""
        return self._runs and {"size": [*self._runs[:2]], "counts": np.frombuffer(self._runs[2], np.uint32).tolist()}

    @functools.cached_property
    def mask(self) -> Any:
        """The object's or the class's pixels, as booleans at the upright image's size. It is made on first use."""
        if self._runs is None:
            return None
        height, width, runs = self._runs
        lengths = np.frombuffer(runs, np.uint32).astype(np.intp)
        inside = np.arange(len(lengths)) % 2 == 1
        return np.ascontiguousarray(inside.repeat(lengths).reshape(width, height).T)


@dataclass(frozen=True)
class Result:
    """One input of a stream, with its findings and raw outputs, or else with an error."""

    input: Any
    findings: list[Finding] | None = None  # None too if the output has no task, or is an image
    outputs: tuple[Any, ...] | None = None  # the input's row of each
    error: str | None = None
    fatal: bool = False  # the model or the device is at fault, so other inputs will fail too


_BLANK = vars(Finding(0, None, 0))


def _finding_of(raw: RawFinding, task: str | None) -> Finding:
    label = None if (text := raw.label) is None else decode(text)
    if task == "classify":  # a frozen class's constructor is slow enough to limit a stream's rate
        vars(finding := object.__new__(Finding)).update(_BLANK, index=raw.index, label=label, score=raw.score)
        return finding
    finding = Finding(
        raw.index,
        label,
        raw.score,
        tuple(raw.box) if task == "detect" else None,
        raw.pixels or None,
        tuple(tuple(raw.keypoints[3 * i : 3 * i + 3]) for i in range(raw.keypoint_count)) or None,
        tuple(raw.xywhr[:5]) if raw.xywhr else None,
    )
    if raw.mask:
        mask = raw.mask.contents
        vars(finding)["_runs"] = mask.height, mask.width, ctypes.string_at(mask.runs, 4 * mask.run_count)
    return finding


def findings_of(results: Any, output: int, row: int, top: int | None) -> list[Finding]:
    task = TASKS[quick.results_task(results, output)]
    if top is None:
        top = 5 if task == "classify" else 0
    found, count = ctypes.POINTER(ctypes.POINTER(RawFinding))(), ctypes.c_int()
    library = quick if task == "classify" else api
    library.results_find(results, output, row, top, ctypes.byref(found), ctypes.byref(count))
    return [_finding_of(found[i][0], task) for i in range(count.value)]


def picture_of(results: Any, output: int, row: int) -> Any:
    api.results_picture(results, output, row, ctypes.byref(tensor := Tensor()))
    picture = np.empty(tensor.sizes, _PICTURE_TYPES[tensor.dtype])
    tensor.data = picture.ctypes.data
    api.results_picture(results, output, row, ctypes.byref(tensor))
    return picture[..., 0] if picture.shape[2] == 1 else picture


def outputs_of(results: Any, row: int | None = None, row_count: int = 0) -> list[Any]:
    """Each output, or one row of each that has a row for each input."""
    arrays: list[Any] = []
    while pointer := quick.results_own_output(results, len(arrays)):
        tensor = pointer[0]
        sizes = tensor.sizes
        by_row = row is not None and sizes[:1] == (row_count,)
        arrays.append(array := np.empty(sizes[by_row:], DTYPES[tensor.dtype]))
        _copy(array.ctypes.data, tensor.data + (row or 0) * by_row * array.nbytes, array.nbytes)
    return arrays
