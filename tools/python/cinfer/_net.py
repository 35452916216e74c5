"""Loading a model and running it."""

import copy
import ctypes
import itertools
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cinfer._images import is_file, open_image
from cinfer._library import TASKS, Error, Handle, RawFinding, Shape, Tensor, api, decode, encode
from cinfer._tensors import View, allocate_like, gpu_of, view_input, view_output

# One choice for the whole net, or choices by layer glob, where the key None stands for the whole net.
Choice = str | Mapping[Any, str] | None


@dataclass(frozen=True)
class Finding:
    """A class, a detected box or a class in a mask, by the model's task."""

    index: int
    label: str | None
    score: float
    xyxy: tuple[float, ...] | None = None
    pixels: int | None = None


def _tensors(views: Sequence[View]) -> "ctypes.Array[Tensor]":
    return (Tensor * len(views))(*(view.tensor for view in views))


def findings_of(results: Handle, output: int, row: int, top: int | None) -> list[Finding]:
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


class Net:
    """A model on one device, made by `load`. Threads that share one take turns; `clone` gives each its own."""

    def __init__(self, model: Handle, options: Handle, outputs: Sequence[str]) -> None:
        self._model = model
        self._net = Handle(api.net_create, api.net_free, model, options)
        self._lock = threading.Lock()
        own_names = [decode(api.model_output_name(model, i)) for i in range(api.model_output_count(model))]
        self.output_names = list(outputs) or own_names

    @property
    def device(self) -> str:
        index = api.net_device(self._net)
        return "cpu" if index < 0 else f"cuda:{index}"

    @property
    def notice(self) -> str | None:
        """Why "auto" chose the CPU."""
        text = api.net_notice(self._net)
        return None if text is None else decode(text)

    @property
    def input_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """By name and in order, with None for a size that the caller chooses."""
        shapes = {}
        for index in range(api.model_input_count(self._model)):
            shape = Shape()
            rank = api.model_input_shape(self._model, index, shape)
            name = decode(api.model_input_name(self._model, index))
            shapes[name] = tuple(None if size < 0 else size for size in shape[:rank])
        return shapes

    @property
    def labels(self) -> list[str]:
        """Those of the model's first output."""
        return [decode(api.model_label(self._model, 0, i)) for i in range(api.model_label_count(self._model, 0))]

    @property
    def metadata(self) -> Any:
        return json.loads(decode(api.model_metadata(self._model) or b"null"), strict=False)

    def clone(self) -> "Net":
        """A net for another thread. The two share their weights."""
        clone = copy.copy(self)
        clone._lock = threading.Lock()
        with self._lock:
            clone._net = Handle(api.net_clone, api.net_free, self._net)
        return clone

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """The raw outputs, as float32: one array, or a tuple of several.

        Give one array or CUDA tensor for each input, or an image file (a path or bytes), or a list of image files.
        Results stay on the GPU if the first input is there. `out` is a tensor, or several, to write them into.
        """
        first = inputs[0] if len(inputs) == 1 else None
        files = first if isinstance(first, list | tuple) else [first]
        if files and is_file(files[0]):
            if out is not None:
                raise Error("`out` goes with tensors, not with image files")
            outputs = self._run_images(files)
        else:
            outputs = self._run_tensors(inputs, out)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def predict(
        self, images: Iterable[Any], *, top: int | None = None, output: int = 0, batch_size: int = 32
    ) -> list[list[Finding]]:
        """Each image's findings, best first: at most `top`, which is 5 classes or all boxes by default.

        An image is a path, encoded bytes, a Pillow image or a uint8 array of RGB, RGBA or grey rows.
        """
        if is_file(images) or (isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.ndim < 4):
            raise Error("predict takes a list of images: put a single one in brackets")
        if batch_size < 1:
            raise Error(f"batch_size is {batch_size}, but must be at least 1")
        findings = []
        for batch in self._batches(images, next(iter(self.input_shapes.values()))[0] or batch_size):
            results = self._predict(batch)
            findings += [findings_of(results, output, row, top) for row in range(len(batch))]
        return findings

    def _batches(self, images: Iterable[Any], size: int) -> Iterator[list[Handle]]:
        def shape_of(image: Handle) -> list[int]:
            shape = Shape()
            api.model_image_shape(self._model, image, shape)
            return list(shape)

        for _, alike in itertools.groupby(map(open_image, images), shape_of):
            while batch := list(itertools.islice(alike, size)):
                yield batch

    def _predict(self, images: list[Handle]) -> Handle:
        pointers = (ctypes.c_void_p * len(images))(*(image._as_parameter_ for image in images))
        with self._lock:
            return Handle(api.net_predict, api.results_free, self._net, pointers, len(images))

    def _predict_tensors(self, inputs: Sequence[Any]) -> Handle:
        views = [view_input(value) for value in inputs]
        with self._lock:
            return Handle(api.net_predict_tensors, api.results_free, self._net, _tensors(views), len(views))

    def _run_images(self, files: Sequence[Any]) -> list[Any]:
        results = self._predict([open_image(file) for file in files])
        arrays = []
        for index in range(len(self.output_names)):
            tensor = api.results_output(results, index).contents
            arrays.append(np.empty(tensor.sizes, np.float32))
            ctypes.memmove(arrays[-1].ctypes.data, tensor.data, arrays[-1].nbytes)
        return arrays

    def _run_tensors(self, inputs: Sequence[Any], out: Any) -> list[Any]:
        outputs = [] if out is None else list(out) if isinstance(out, list | tuple) else [out]
        for gpu in map(gpu_of, [*inputs, *outputs]):
            if gpu is not None and self.device != f"cuda:{gpu}":
                raise Error(f"a tensor is on cuda:{gpu}, but the net is on {self.device}")
        input_views = [view_input(value) for value in inputs]
        arguments = (self._net, _tensors(input_views), len(inputs))
        with self._lock:
            if out is None:
                shapes = (Tensor * len(self.output_names))()
                api.net_prepare(*arguments, shapes, len(shapes))
                outputs = [allocate_like(inputs[0], tensor.sizes) for tensor in shapes]
            output_views = [view_output(value) for value in outputs]
            api.net_run(*arguments, _tensors(output_views), len(outputs))
        return outputs


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    precision: Choice = None,
    *,
    backend: Choice = None,
    tune: bool = False,
    threads: int = 0,
    outputs: Sequence[str] | None = None,
) -> Net:
    """Loads a model file onto a device: "auto", "cpu", "cuda" or "cuda:N".

    `precision` and `backend` are one name for the net, or a mapping from layer globs to names. `outputs` lists layers
    whose results replace the model's outputs.
    """
    options = Handle(api.options_create, api.options_free)
    api.options_set_device(options, encode(str(device)))
    api.options_set_tune(options, bool(tune))
    api.options_set_threads(options, threads)
    for setter, choice in ((api.options_set_precision, precision), (api.options_set_backend, backend)):
        for layers, name in ({None: choice} if isinstance(choice, str) else choice or {}).items():
            setter(options, None if layers is None else encode(layers), encode(name))
    names = [outputs] if isinstance(outputs, str) else list(outputs or ())
    for name in names:
        api.options_add_output(options, encode(name))
    return Net(Handle(api.model_load, api.model_free, encode(path)), options, names)
