"""Loading a model and running it."""

import contextlib
import copy
import ctypes
import json
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cinfer._images import is_image, open_image
from cinfer._library import FLOAT32, JPEG_DECODERS, OWN_DTYPE, Error, Handle, Shape, Tensor, api, decode, encode
from cinfer._pipeline import Job, Pipeline
from cinfer._results import Finding, Reader, Result
from cinfer._tensors import View, allocate_like, gpu_of, view_input, view_output

# One choice for the whole net, or choices by layer glob, where the key None stands for the whole net.
Choice = str | Mapping[Any, str] | None


def _tensors(views: Sequence[View]) -> "ctypes.Array[Tensor]":
    return (Tensor * len(views))(*(view.tensor for view in views))


def _check_inputs(name: str, images: Any, batch_size: int | None) -> None:
    if is_image(images):
        raise Error(f"{name} takes a list of images: put a single one in brackets")
    if batch_size is not None and batch_size < 1:
        raise Error(f"batch_size is {batch_size}, but must be at least 1")


class Net:
    """A model on one device, made by `load`. Threads that share one take turns; `clone` gives each its own."""

    def __init__(
        self, model: Handle, options: Handle, outputs: Sequence[str], threads: int = 0, decoder: str = "auto"
    ) -> None:
        self._model, self._threads, self._decoder = model, threads, decoder
        self._net = Handle(api.net_create, api.net_free, model, options)
        self._start()
        own_names = [decode(api.model_output_name(model, i)) for i in range(api.model_output_count(model))]
        self.output_names = list(outputs) or own_names

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._shared: Pipeline | None = None  # by all calls of `predict`
        self._spare: Pipeline | None = None  # from a stream that has ended, with its plans ready
        _nets.add(self)

    def _restart_in_child(self) -> None:
        """A fork leaves the other threads behind: those of pipelines, and one that was halfway through a run."""
        if self._lock.locked():
            with contextlib.suppress(Error):  # a net on a GPU refuses every run here anyway
                busy, self._net = self._net, Handle(api.net_clone, api.net_free, self._net)
                busy.disown()  # it may be unfit even to be freed
        self._start()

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
        with self._lock:
            clone._net = Handle(api.net_clone, api.net_free, self._net)
        clone._start()
        return clone

    def __call__(self, *inputs: Any, out: Any = None, bgr: bool = False) -> Any:
        """The raw outputs, as float32 or as the integers that they are: one array, or a tuple of several.

        Give one array or CUDA tensor for each input, or an image as in `predict`, or a list of images.
        Results stay on the GPU if the first input is there. `out` is a tensor, or several, to write them into.
        """
        first = inputs[0] if len(inputs) == 1 else None
        images = first if isinstance(first, list | tuple) else [first]
        if images and is_image(images[0]) and not self._takes_as_tensor(first):
            if out is not None:
                raise Error("`out` goes with tensors, not with images")
            outputs = self._run_images(images, bgr)
        else:
            outputs = self._run_tensors(inputs, out)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def predict(
        self, images: Iterable[Any], *, top: int | None = None, output: int = 0, batch_size: int = 32, bgr: bool = False
    ) -> list[list[Finding]]:
        """Each image's findings, best first: at most `top`, which is 5 classes or all boxes by default.

        An image is a path, encoded bytes, a Pillow image or a uint8 array or CUDA tensor of RGB, RGBA or grey rows.
        With `bgr`, arrays are in OpenCV's order.
        """
        _check_inputs("predict", images, batch_size)
        results = self._run_all(Job(top, output, bgr), images, batch_size, stop_at_failure=True)
        if error := next((result.error for result in results if result.error), None):
            raise Error(error)
        return [result.findings or [] for result in results]

    def stream(
        self,
        inputs: Iterable[Any],
        *,
        top: int | None = None,
        output: int = 0,
        batch_size: int | None = None,
        deadline: float | None = 0.01,
        outputs: bool = True,
        bgr: bool = False,
    ) -> Iterator[Result]:
        """A result for each image of `inputs`, in order, as they come. One that fails has an `error`; the rest go on.

        Another thread reads `inputs`, a few batches ahead of you, unless they are a list of paths. An image waits up
        to `deadline` seconds for a fuller batch, or with None for ever. `outputs=False` leaves out the raw outputs.
        The rest is as in `predict`.
        """
        _check_inputs("stream", inputs, batch_size)
        if deadline is not None and not deadline >= 0:
            raise Error(f"deadline is {deadline}, but must be at least 0")
        job = Job(top, output, bgr, with_outputs=outputs, needs_task=False)
        if not isinstance(inputs, list | tuple):
            return self._stream(job, iter(inputs), batch_size, deadline)
        are_names = all(issubclass(kind, str | os.PathLike) for kind in set(map(type, inputs)))
        return self._stream(job, tuple(inputs) if are_names else iter(inputs), batch_size, None)

    def _stream(
        self, job: Job, inputs: Iterator[Any] | Sequence[Any], batch_size: int | None, deadline: float | None
    ) -> Iterator[Result]:
        with self._lock:
            pipeline, self._spare = self._spare or self._new_pipeline(), None
        pipeline.configure(job, batch_size, deadline)
        yield from pipeline.stream(job, inputs)
        self._spare = pipeline

    def _run_all(self, job: Job, images: Iterable[Any], batch_size: int | None, stop_at_failure: bool) -> list[Result]:
        with self._lock:
            pipeline = self._shared = self._shared or self._new_pipeline()
        pipeline.configure(job, batch_size, None)
        return pipeline.run(job, images, stop_at_failure)

    def _new_pipeline(self) -> Pipeline:
        return Pipeline(self._model, self._net, min(self._threads, 1024), self._decoder)

    def _takes_as_tensor(self, value: Any) -> bool:
        """An array of uint8 is pixels, unless the model takes integers of just that rank."""
        whole = api.model_input_dtype(self._model, 0) != FLOAT32
        return whole and getattr(value, "ndim", None) == api.model_input_shape(self._model, 0, None)

    def _view_inputs(self, inputs: Sequence[Any]) -> list[View]:
        return [view_input(value, api.model_input_dtype(self._model, i) != FLOAT32) for i, value in enumerate(inputs)]

    def _predict_tensors(self, inputs: Sequence[Any]) -> Handle:
        views = self._view_inputs(inputs)
        with self._lock:
            return Handle(api.net_predict_tensors, api.results_free, self._net, _tensors(views), len(views))

    def _run_images(self, sources: Sequence[Any], bgr: bool) -> list[Any]:
        images = [open_image(source, bgr) for source in sources]
        pointers = (ctypes.c_void_p * len(images))(*(image._as_parameter_ for image, _ in images))
        with self._lock:
            results = Handle(api.net_predict, api.results_free, self._net, pointers, len(images))
        return Reader(results).outputs()

    def _run_tensors(self, inputs: Sequence[Any], out: Any) -> list[Any]:
        outputs = [] if out is None else list(out) if isinstance(out, list | tuple) else [out]
        for gpu in map(gpu_of, [*inputs, *outputs]):
            if gpu is not None and self.device != f"cuda:{gpu}":
                raise Error(f"a tensor is on cuda:{gpu}, but the net is on {self.device}")
        input_views = self._view_inputs(inputs)
        arguments = (self._net, _tensors(input_views), len(inputs))
        with self._lock:
            if out is None:
                shapes = (Tensor * len(self.output_names))(*(Tensor(dtype=OWN_DTYPE) for _ in self.output_names))
                api.net_prepare(*arguments, shapes, len(shapes))
                outputs = [allocate_like(inputs[0], tensor) for tensor in shapes]
            output_views = [view_output(value) for value in outputs]
            api.net_run(*arguments, _tensors(output_views), len(outputs))
        return outputs


def _after_fork() -> None:
    for net in list(_nets):
        net._restart_in_child()


_nets: "weakref.WeakSet[Net]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    precision: Choice = None,
    *,
    backend: Choice = None,
    tune: bool = False,
    threads: int = 0,
    decoder: str = "auto",
    outputs: Sequence[str] | None = None,
) -> Net:
    """Loads a model file onto a device: "auto", "cpu", "cuda" or "cuda:N".

    `precision` and `backend` are one name for the net, or a mapping from layer globs to names. `outputs` lists layers
    whose results replace the model's outputs. `decoder` is "auto", "cpu" or "gpu": what decodes the JPEGs of `predict`
    and `stream`.
    """
    if decoder not in JPEG_DECODERS:
        raise Error(f'decoder is {decoder!r}, but must be "auto", "cpu" or "gpu"')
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
    return Net(Handle(api.model_load, api.model_free, encode(path)), options, names, threads, decoder)
