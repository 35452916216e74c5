"""Ultralytics' models. Their ONNX files say in their metadata what they are for, and the rest follows from the layout
of their outputs."""

import ast
import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .errors import ExportError, first_line
from .results import Labels

Keys = dict[str, Any]

_log = logging.getLogger("cinfer")
_GEOMETRY = {"resize", "cover", "crop", "crop_round", "letterbox", "pad"}
_TASKS = {"classify": "classify", "semantic": "segment", "depth": None} | dict.fromkeys(
    ("detect", "segment", "pose", "obb"), "detect"
)


class _File:
    """What an ONNX file tells of itself. YOLOv5's own repository notes only the names and the stride."""

    def __init__(self, path: Path, model: Any) -> None:
        self.path, self.notes = path, {entry.key: entry.value for entry in model.metadata_props}
        self.operations = [node.op_type for node in model.graph.node]
        self.input, *self.outputs = (
            [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for value in (*model.graph.input[:1], *model.graph.output)
        )
        self.is_yolov5 = "task" not in self.notes
        guessed = "classify" if len(self.outputs[0]) == 2 else "segment" if len(self.outputs) == 2 else "detect"
        self.task = self.notes.get("task", guessed)
        self.is_detr = self.notes.get("head") == "RTDETRDecoder" or (
            "head" not in self.notes and "GridSample" in self.operations and "TopK" in self.operations
        )

    def note(self, key: str, kind: Any, default: Any = None) -> Any:
        """Notes are Python's literals."""
        if key not in self.notes:
            return default
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            if isinstance(value := ast.literal_eval(self.notes[key]), kind):
                return value
        raise ExportError(f'{self.path}: "{key}" in its metadata can\'t be read: {self.notes[key][:60]!r}')

    def pair(self, key: str) -> list[int] | None:
        value = self.note(key, int | list | tuple)
        pair = None if value is None else [value] * 2 if isinstance(value, int) else list(value)
        if pair is not None and (len(pair) != 2 or not all(isinstance(size, int) and size > 0 for size in pair)):
            raise ExportError(f'{self.path}: "{key}" in its metadata is {value}, but must be two sizes')
        return pair


def _open(path: Path) -> _File | None:
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception:  # the front end says what is wrong with it
        return None
    if not model.graph.input or not model.graph.output:
        return None
    file = _File(path, model)
    known = "names" in file.notes and file.notes.keys() & {"task", "stride"}
    return file if known and len(file.input) == 4 else None


def _recipe(file: _File, examples: Sequence[Any]) -> Keys:
    given = list(getattr(examples[0], "shape", ())[2:]) if examples else []
    usual = given if len(given) == 2 else file.pair("imgsz") or [224 if file.task == "classify" else 640] * 2
    size = [fixed or default for fixed, default in zip(file.input[2:], usual, strict=True)]
    color = {"color": "gray"} if (file.input[1] or file.note("channels", int)) == 1 else {}
    if file.task != "classify":
        stretches = file.is_detr or file.task == "depth"
        return color | ({"resize": size} if stretches else {"letterbox": {"size": size}}) | {"antialias": False}
    recipe = color | {"resize": size[0] if size[0] == size[1] else size, "crop": size}
    if file.is_yolov5:
        return recipe | {"antialias": False, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    return recipe


def _head(file: _File) -> Keys:
    # A head that picks its best candidates itself does so with top-k. RT-DETR has another, which picks its queries.
    picks = file.note("end2end", bool) or file.operations.count("TopK") > file.is_detr
    if file.is_detr:
        form = {"head": "end_to_end"} if picks else {"head": "yolo", "candidate_axis": 1}
        return form | {"box": "cxcywh", "units": "fraction", "iou": 1}
    if picks:
        return {"head": "end_to_end", "units": "pixels"}
    if file.is_yolov5:
        return {"head": "yolo_objectness", "candidate_axis": 1, "units": "pixels", "iou": 0.45, "max_boxes": 1000}
    return {"head": "yolo", "candidate_axis": 2, "units": "pixels", "iou": 0.7}


def _decoding(file: _File) -> Keys:
    if file.task == "semantic":
        return {"class_map": True} if len(file.outputs[0]) == 3 else {}
    if _TASKS[file.task] != "detect":
        return {}
    keys = _head(file) | {"threshold": 0.25}
    if file.task == "pose":
        if not (shape := file.pair("kpt_shape")) or shape[1] not in (2, 3):
            raise ExportError(f'{file.path}: its metadata needs a "kpt_shape" such as [17, 3]')
        return keys | {"keypoints": shape[0], "keypoint_scores": shape[1] == 3}
    return keys | {"segment": {"masks": True}, "obb": {"angle": True}}.get(file.task, {})


def with_defaults(
    path: Path,
    examples: Sequence[Any],
    image: Mapping[str, Any] | None,
    task: str | None,
    labels: Labels,
    decoding: Mapping[str, Any] | None,
) -> tuple[Mapping[str, Any] | None, str | None, Labels, Mapping[str, Any] | None]:
    """The last four, with what Ultralytics would do wherever they are silent, if the ONNX file is one of its own."""
    file = _open(path)
    if not file or (file.input[1] or file.note("channels", int, 3)) not in (1, 3):
        return image, task, labels, decoding
    if file.note("args", dict, {}).get("nms") or "NonMaxSuppression" in file.operations:
        raise ExportError(
            f"{path} holds its own suppression, whose shapes depend on values: export it from Ultralytics without "
            "nms=True, and cinfer suppresses the boxes itself"
        )
    if file.task not in _TASKS:
        _log.warning(
            '%s: the results of the task "%s" are unknown, so its outputs are left as they are', path, file.task
        )
        return image, task, labels, decoding
    recipe, own_task = _recipe(file, examples), _TASKS[file.task]
    if _GEOMETRY & set(image or ()):
        recipe = {key: value for key, value in recipe.items() if key not in _GEOMETRY}
    recipe |= image or {}
    # An instance segmenter is a detector here, whatever its makers call it.
    if task not in (None, own_task, file.task):
        return recipe, task, labels, decoding
    if labels is None and own_task:
        labels = file.note("names", dict | list) or None
    return recipe, own_task, labels, _decoding(file) | dict(decoding or {})


@contextlib.contextmanager
def as_onnx(name: str, size: int | Sequence[int] | None) -> Iterator[Path]:
    """A temporary ONNX file, which the user's own Ultralytics makes of a checkpoint: at the size that it was trained
    at, unless one is given."""
    if not name.lower().endswith(".pt"):
        raise ExportError(f"ultralytics:{name} must name a .pt file; give an ONNX file by its path alone")
    if not Path(name).is_file():
        raise ExportError(f"{name}: there is no such file")
    os.environ.setdefault("YOLO_AUTOINSTALL", "false")
    os.environ.setdefault("YOLO_VERBOSE", "false")
    try:
        from ultralytics import YOLO
    except ModuleNotFoundError as error:
        raise ExportError(
            f"{error}: ultralytics:{name} needs your own installation of Ultralytics, or else give its ONNX file"
        ) from None
    _log.warning("loading %s runs the code that it holds: export only files that you trust", name)
    with TemporaryDirectory() as folder:
        # Ultralytics writes beside the checkpoint, where the user may have an ONNX file of that name.
        copy = shutil.copyfile(name, Path(folder, Path(name).name))
        try:
            options = {} if size is None else {"imgsz": size if isinstance(size, int) else list(size)}
            made = YOLO(str(copy)).export(format="onnx", simplify=False, device="cpu", **options)
        except Exception as error:  # it fails in ways of its own
            reason = first_line(error).replace(str(copy), name)
            raise ExportError(f"Ultralytics can't export {name}: {reason}") from error
        try:
            yield Path(made)
        except ExportError as error:
            raise ExportError(str(error).replace(str(made), name)) from None
