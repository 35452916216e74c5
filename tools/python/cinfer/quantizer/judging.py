"""Compares a quantised model with the original."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cinfer
from cinfer._library import TASKS, api
from cinfer._results import Finding, findings_of, picture_of

from .calibration import Progress, Watcher
from .model import Model
from .photos import Batch, load_arrays

AGREEMENTS = {"classify": "top classes", "detect": "boxes", "segment": "mask pixels"}


def _parts(model: Model, output: str) -> list[str]:
    """An output that a concat joins is judged part by part, since boxes in pixels would drown the scores."""
    layer = model.layers[output]
    while layer.type in ("reshape", "flatten", "permute", "copy"):
        layer = model.layers[layer.inputs[0]]
    parts = [name for name in layer.inputs if layer.type == "concat" and model.layers[name].type != "input"]
    return parts or [output]


class Judge:
    """Holds the original's outputs for some photos."""

    def __init__(self, model: Model, path: Path, batches: Sequence[Batch], stage: str, progress: Progress) -> None:
        self.model, self.batches, self.progress = model, batches, progress
        parts = [name for output in model.outputs for name in _parts(model, output)]
        watch = Watcher(model, path, parts)
        self.parts = watch.names
        for done, batch in enumerate(batches, 1):
            np.savez(self._file(batch), *watch(batch).values())
            progress(stage, done, len(batches))

    def _file(self, batch: Batch) -> Path:
        return batch.file.with_suffix(".expected.npz")

    def error(self, path: Path, stage: str | None = None) -> float:
        """The relative L2 error over all the photos, in the worst part. Indices have none."""
        watch = Watcher(self.model, path, self.parts)
        squares = np.zeros((len(self.parts), 2))
        for done, batch in enumerate(self.batches, 1):
            tensors = zip(watch.unchecked(batch).values(), load_arrays(self._file(batch)), strict=True)
            for part, (got, expected) in enumerate(tensors):
                if expected.dtype.kind == "f":
                    squares[part] += [np.square(x, dtype=np.float64).sum() for x in (got - expected, expected)]
            if stage:
                self.progress(stage, done, len(self.batches))
        errors = np.sqrt(squares[:, 0] / np.maximum(squares[:, 1], 1e-30))
        return float(np.where(np.isnan(errors), np.inf, errors).max())


def _overlap(a: Any, b: Any) -> float:
    if a == b:
        return 1
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared and shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def _matches(boxes: Sequence[Finding], others: Sequence[Finding]) -> int:
    """Pairs boxes of one class that overlap by at least half."""
    left = list(others)
    for box in boxes:
        rivals = [(_overlap(box.xyxy, other.xyxy), i) for i, other in enumerate(left) if other.index == box.index]
        if rivals and max(rivals)[0] >= 0.5:
            del left[max(rivals)[1]]
    return len(others) - len(left)


def _agreed(task: str, results: Sequence[Any], output: int, row: int) -> tuple[int, int]:
    """How many of one photo's findings the two models share, and how many there are."""
    if task == "segment":
        before, after = (picture_of(each, output, row) for each in results)
        return int((before == after).sum()), before.size
    before, after = (findings_of(each, output, row, 1 if task == "classify" else 0) for each in results)
    if task == "classify":
        return int(before[0].index == after[0].index), 1
    return 2 * _matches(before, after), len(before) + len(after)


def agreement(nets: Sequence[cinfer.Net], batches: Sequence[Batch], progress: Progress) -> tuple[Any, Any]:
    """What is compared, and the share of it that is the same, in the first output that has findings."""
    tasks = [TASKS[api.model_task(nets[0]._model, index)] for index in range(len(nets[0].output_names))]
    if (task := next((task for task in tasks if task in AGREEMENTS), None)) is None:
        return None, None
    counts = np.zeros(2, int)
    for done, batch in enumerate(batches, 1):
        inputs = batch.inputs()
        results = [net._predict_tensors(inputs) for net in nets]
        counts += np.sum([_agreed(task, results, tasks.index(task), row) for row in range(len(inputs[0]))], 0)
        progress("comparing findings", done, len(batches))
    return AGREEMENTS[task], float(counts[0] / counts[1]) if counts[1] else float("nan")
