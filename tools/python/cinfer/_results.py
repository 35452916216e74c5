"""What a run gives, copied out of the library's results."""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from cinfer._library import DTYPES, TASKS, RawFinding, Tensor, api, decode, quick

_PICTURE_TYPES = {0: np.float32, 2: np.uint8, 3: np.int32}  # by the library's codes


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


def _class_of(raw: RawFinding) -> Finding:
    """A frozen class's constructor is slow enough to limit a stream's rate."""
    fields, text = _BLANK.copy(), raw.label
    fields["index"], fields["label"], fields["score"] = raw.index, None if text is None else decode(text), raw.score
    object.__setattr__(finding := object.__new__(Finding), "__dict__", fields)
    return finding


def _finding_of(raw: RawFinding, task: str | None) -> Finding:
    finding = Finding(
        raw.index,
        None if raw.label is None else decode(raw.label),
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


class Reader:
    """Reads the results of one batch, for as long as they live."""

    def __init__(self, results: Any) -> None:
        self._results = results
        self._found, self._count = ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_int()
        self._places = ctypes.byref(self._found), ctypes.byref(self._count)

    def task(self, output: int) -> str | None:
        task: str | None = TASKS[quick.results_task(self._results, output)]
        return task

    def findings(self, output: int, task: str | None, row: int, top: int | None) -> list[Finding]:
        is_class = task == "classify"
        limit = top if top is not None else 5 if is_class else 0
        (quick if is_class else api).results_find(self._results, output, row, limit, *self._places)
        raws = map(RawFinding.from_address, self._found[: self._count.value])
        return list(map(_class_of, raws)) if is_class else [_finding_of(raw, task) for raw in raws]

    @functools.cached_property
    def _outputs(self) -> list[tuple[tuple[int, ...], Any, memoryview]]:
        outputs: list[tuple[tuple[int, ...], Any, memoryview]] = []
        while pointer := quick.results_own_output(self._results, len(outputs)):
            sizes, dtype = pointer[0].sizes, np.dtype(DTYPES[pointer[0].dtype])
            memory = (ctypes.c_char * (math.prod(sizes) * dtype.itemsize)).from_address(pointer[0].data)
            outputs.append((sizes, dtype, memoryview(memory)))
        return outputs

    def outputs(self, row: int = 0, row_count: int | None = None) -> list[Any]:
        """Each output, or one row of each that has `row_count`. Unlike NumPy's copy, a bytearray's keeps the GIL."""
        arrays = []
        for sizes, dtype, memory in self._outputs:
            if sizes and sizes[0] == row_count:
                length = len(memory) // sizes[0]
                sizes, memory = sizes[1:], memory[row * length : (row + 1) * length]
            arrays.append(np.ndarray(sizes, dtype, bytearray(memory)))
        return arrays


def findings_of(results: Any, output: int, row: int, top: int | None) -> list[Finding]:
    reader = Reader(results)
    return reader.findings(output, reader.task(output), row, top)


def picture_of(results: Any, output: int, row: int) -> Any:
    api.results_picture(results, output, row, ctypes.byref(tensor := Tensor()))
    picture = np.empty(tensor.sizes, _PICTURE_TYPES[tensor.dtype])
    tensor.data = picture.ctypes.data
    api.results_picture(results, output, row, ctypes.byref(tensor))
    return picture[..., 0] if picture.shape[2] == 1 else picture
