"""A Ray Serve application that answers image uploads with the command's JSON."""

import asyncio
import ctypes
import email
import email.policy
import os
import queue
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

from cinfer._library import TASKS, Error, api
from cinfer._net import load
from cinfer._results import Finding, Result

_KEYS = {"classify": "top", "detect": "boxes", "segment": "classes"}


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _as_json(finding: Finding) -> dict[str, Any]:
    values: dict[str, Any] = {"pixels": finding.pixels}
    if finding.xyxy or finding.pixels is None:
        values = {key: getattr(finding, key) for key in ("score", "xyxy", "xywhr", "keypoints")} | {"mask": finding.rle}
    return {"index": finding.index, "label": finding.label} | {k: v for k, v in values.items() if v is not None}


def _file_of_form(content_type: str, body: bytes) -> tuple[str, bytes]:
    head = f"Content-Type: {content_type}\r\n\r\n".encode("latin-1")
    form: Any = email.message_from_bytes(head + body, policy=email.policy.HTTP)
    files = [part for part in form.iter_parts() if part.get_filename() is not None]
    if len(files) != 1:
        raise _Refusal(400, f"the form has {len(files)} files, but must have one")
    return files[0].get_filename(), files[0].get_payload(decode=True) or b""


class _Replica:
    """Its requests are the inputs of one endless stream, which batches them."""

    def __init__(
        self, model: str, max_bytes: int, max_pixels: int, batching: dict[str, Any], options: dict[str, Any]
    ) -> None:
        net = load(model, **options)
        api.model_image_shape(net._model, None, (ctypes.c_int64 * 4)())  # which fails without a recipe
        tasks = [TASKS[api.model_task(net._model, index)] for index in range(api.model_output_count(net._model))]
        if not (task := next((task for task in tasks if task in _KEYS), None)):
            raise Error(f'{model}: serving needs an output with a "task" that has findings')
        self._key, self._max_bytes, self._max_pixels = _KEYS[task], max_bytes, max_pixels
        self._uploads: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._waiting: deque[Future[Result]] = deque()
        results = net.stream(iter(self._uploads.get, None), output=tasks.index(task), outputs=False, **batching)
        self._fault: str | None = None
        self._answerer = threading.Thread(target=self._answer, args=[results], daemon=True)
        self._answerer.start()

    def check_health(self) -> None:
        """Serve calls this now and then, and replaces a replica that raises."""
        if self._fault or not self._answerer.is_alive():
            raise Error(self._fault or "the stream of uploads has ended")

    def _answer(self, results: Iterator[Result]) -> None:
        for result in results:
            self._fault = result.error if result.fatal else self._fault
            if (future := self._waiting.popleft()).set_running_or_notify_cancel():
                future.set_result(result)

    async def _read(self, request: Request) -> bytes:
        too_long = _Refusal(413, f"the upload is past the limit of {self._max_bytes} bytes")
        if int(request.headers.get("content-length", 0)) > self._max_bytes:
            raise too_long
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_bytes:
                raise too_long
        return bytes(body)

    def _check_size(self, image: bytes) -> None:
        width, height = ctypes.c_int(), ctypes.c_int()
        try:
            api.image_measure(image, len(image), ctypes.byref(width), ctypes.byref(height))
        except Error as error:
            raise _Refusal(400, str(error)) from None
        if width.value * height.value > self._max_pixels:
            raise _Refusal(
                413, f"its size of {width.value}x{height.value} is past the limit of {self._max_pixels} pixels"
            )

    async def __call__(self, request: Request) -> JSONResponse:
        name, content_type = "-", request.headers.get("content-type", "")
        try:
            if request.method != "POST":
                raise _Refusal(405, "POST an image, as the body or as a form's file")
            image = await self._read(request)
            if content_type.lower().startswith("multipart/form-data"):
                name, image = await asyncio.to_thread(_file_of_form, content_type, image)
            self._check_size(image)
            future: Future[Result] = Future()
            self._waiting.append(future)
            self._uploads.put(image)
            result = await asyncio.wrap_future(future)
            if result.error:
                raise _Refusal(500 if result.fatal else 400, result.error)
        except _Refusal as refusal:
            return JSONResponse({"input": name, "error": str(refusal)}, refusal.status)
        return JSONResponse({"input": name, self._key: list(map(_as_json, result.findings or []))})


def application(
    model: str | os.PathLike[str],
    *,
    replicas: int = 1,
    gpus: float = 0,
    max_bytes: int = 20 << 20,
    max_pixels: int = 50_000_000,
    top: int | None = None,
    batch_size: int | None = None,
    deadline: float = 0.005,
    **options: Any,
) -> Any:
    """For `ray.serve.run`. Each replica loads the model with `options`, as in `cinfer.load`, and gets `gpus` GPUs."""
    deployment = serve.deployment(
        _Replica, name="cinfer", num_replicas=replicas, max_ongoing_requests=256, ray_actor_options={"num_gpus": gpus}
    )
    batching = {"top": top, "batch_size": batch_size, "deadline": deadline}
    options = {"device": "cuda" if gpus else "cpu"} | options
    return deployment.bind(os.path.abspath(model), max_bytes, max_pixels, batching, options)


def run(
    model: str | os.PathLike[str], *, host: str = "127.0.0.1", port: int = 8000, blocking: bool = True, **keywords: Any
) -> None:
    """Serves `application(model, **keywords)` at that address, until Ctrl-C if it is `blocking`."""
    serve.start(http_options={"host": host, "port": port})
    serve.run(application(model, **keywords), blocking=blocking)
