"""The library's pipeline, fed from iterables."""

import atexit
import ctypes
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from cinfer._images import frame_of, is_file
from cinfer._library import (
    BATCH,
    DEADLINE,
    DECODERS,
    FINDINGS_ONLY,
    JPEG_DECODER,
    JPEG_DECODERS,
    OVERFLOW,
    Error,
    Handle,
    RawAnswer,
    api,
    decode,
    encode,
    quick,
)
from cinfer._results import Reader, Result

_PATIENCE_MS = 20  # Python handles Ctrl-C only between calls
_NAMES_AHEAD, _NAMES_AT_ONCE = 8192, 256


@dataclass
class Job:
    """One call's wishes, and the results that it has yet to hand on."""

    top: int | None
    output: int
    bgr: bool = False
    with_outputs: bool = False
    needs_task: bool = True
    submitted: int = 0
    failed: bool = False
    results: deque[Result] = field(default_factory=deque)

    def read(self, source: Any, answer: RawAnswer, batch: Reader, problem: str | None) -> Result:
        error, fatal = problem or (answer.status and decode(answer.error)), bool(answer.fatal)
        if not error:
            try:
                task, row = batch.task(self.output), answer.row
                plain = not self.needs_task and task in (None, "image")
                findings = None if plain else batch.findings(self.output, task, row, self.top)
                outputs = tuple(batch.outputs(row, answer.row_count)) if self.with_outputs else None
                return Result(source, findings, outputs)
            except Error as failure:
                error, fatal = str(failure), failure._status != OVERFLOW
        self.failed = True
        named = isinstance(source, str | os.PathLike) and not fatal
        return Result(source, error=f"{os.fsdecode(source)}: {error}" if named else error, fatal=fatal)


class _Lender(Handle):
    """Keeps what the library borrows alive for longer than the library's pipeline."""

    def __init__(self, model: Handle) -> None:
        self.lent: dict[int, tuple[Job, Any, Any, str | None]] = {}
        super().__init__(api.pipeline_create, api.pipeline_free, model)


class Pipeline:
    """Several threads may run jobs on one at once: whichever takes an answer hands it to its job."""

    def __init__(self, model: Handle, net: Handle, decoders: int, jpeg_decoder: str) -> None:
        self._process = os.getpid()
        self._handle, self._tags, self._taking = _Lender(model), itertools.count(), threading.Lock()
        self._feeding = threading.RLock()  # the garbage collector may end a stream on its feeder's thread
        self._stopped = False
        self._batch: Reader | None = None  # of the latest answer
        api.pipeline_set(self._handle, DECODERS, decoders)
        api.pipeline_set(self._handle, JPEG_DECODER, JPEG_DECODERS.index(jpeg_decoder))
        api.net_clone(net, ctypes.byref(clone := ctypes.c_void_p()))
        api.pipeline_add_net(self._handle, clone)

    def configure(self, job: Job, batch_size: int | None, deadline: float | None) -> None:
        api.pipeline_set(self._handle, FINDINGS_ONLY, not job.with_outputs)
        api.pipeline_set(self._handle, BATCH, min(batch_size or 0, 1 << 24))
        api.pipeline_set(self._handle, DEADLINE, -1 if deadline is None else round(min(deadline, 1e9) * 1e6))

    def _submit(self, job: Job, source: Any) -> None:
        arguments: tuple[Any, ...]
        pixels = problem = None
        try:
            if isinstance(source, bytes | bytearray):
                call, arguments = quick.pipeline_submit_bytes, (bytes(source), len(source))
            elif is_file(source):
                call, arguments = quick.pipeline_submit_file, (encode(source),)
            else:
                frame, pixels = frame_of(source, job.bgr)
                call, arguments = quick.pipeline_submit_frame, (ctypes.byref(frame),)
        except Error as error:  # an empty file keeps the failure's place in the line
            call, arguments, problem = quick.pipeline_submit_bytes, (b"", 0), str(error)
        tag = next(self._tags)
        self._handle.lent[tag] = job, source, (arguments, pixels), problem
        call(self._handle, *arguments, tag)
        job.submitted += 1

    def _take(self, is_needed: Callable[[], Any], milliseconds: int = _PATIENCE_MS) -> None:
        if self._process != os.getpid():
            raise Error("a stream that began before a fork belongs to the parent process")
        with self._taking:
            if not is_needed():
                return
            previous, self._batch = self._batch, None  # so that an interruption can't leave one that is stale
            if pointer := quick.pipeline_take(self._handle, 0) or api.pipeline_take(self._handle, milliseconds):
                answer = pointer[0]
                batch = previous if previous and answer.row else Reader(answer.results)
                self._batch = None if answer.status else batch
                job, source, _, problem = self._handle.lent.pop(answer.tag)
                job.results.append(job.read(source, answer, batch, problem))

    def run(self, job: Job, inputs: Iterable[Any], stop_at_failure: bool) -> list[Result]:
        """Feeds and takes by turns, on this thread."""

        def is_full() -> bool:
            return not quick.pipeline_wait_for_room(self._handle, 0)

        for source in inputs:
            self._submit(job, source)
            while is_full():
                self._take(is_full)
            if job.failed and stop_at_failure:
                break
        api.pipeline_flush(self._handle)
        while len(job.results) < job.submitted:
            self._take(lambda: len(job.results) < job.submitted)
        self._take(lambda: not self._handle.lent, 0)  # which frees the last batch
        return list(job.results)

    def stream(self, job: Job, inputs: Iterator[Any] | Sequence[Any]) -> Iterator[Result]:
        """A sequence must hold only names of files. The stream must be the pipeline's only job, and stops the pipeline
        unless it runs to its end."""
        try:
            _streaming.add(self)
            yield from (
                self._stream_names(job, inputs) if isinstance(inputs, Sequence) else self._stream_any(job, inputs)
            )
            self._take(lambda: not self._stopped, 0)  # which frees the last batch
        except BaseException:
            self.stop()
            raise
        finally:
            _streaming.discard(self)

    def _stream_names(self, job: Job, names: Sequence[Any]) -> Iterator[Result]:
        """Names are small and at hand, so they go in far ahead, which shows the library early that a job is long."""

        def feed(least: int) -> None:
            with self._feeding:
                while job.submitted < len(names) and not self._stopped:
                    if job.submitted >= least and not quick.pipeline_wait_for_room(self._handle, 0):
                        break
                    for name in names[job.submitted : job.submitted + _NAMES_AT_ONCE]:
                        self._submit(job, name)
                    if job.submitted == len(names):
                        api.pipeline_flush(self._handle)

        for given in range(len(names)):
            if given % _NAMES_AT_ONCE == 0:
                feed(given + _NAMES_AHEAD)
            self._take(lambda: not self._stopped)
            while not job.results:
                if self._stopped:
                    return
                feed(0)  # a larger batch may be waiting to fill
                self._take(lambda: not self._stopped)
            yield job.results.popleft()

    def _stream_any(self, job: Job, inputs: Iterator[Any]) -> Iterator[Result]:
        """Another thread feeds, since the next input may come only after the answer to this one."""
        endings: list[BaseException | None] = []

        def feed() -> None:
            try:
                for source in inputs:
                    with self._feeding:
                        self._submit(job, source)
                        if not quick.pipeline_wait_for_room(self._handle, 0):
                            api.pipeline_wait_for_room(self._handle, -1)
                    if self._stopped:
                        break
                endings.append(None)
            except BaseException as error:
                endings.append(error)
            with self._feeding:
                api.pipeline_flush(self._handle)

        given = 0
        threading.Thread(target=feed, name="cinfer stream", daemon=True).start()
        while not self._stopped and (not endings or given < job.submitted):
            self._take(lambda: True)
            while job.results:
                given += 1
                yield job.results.popleft()
        if not self._stopped and endings[0]:
            raise endings[0]

    def stop(self) -> None:
        """Frees the library's pipeline now: the feeder may wait in its source for ever."""
        if self._process != os.getpid() or self._stopped:
            return
        self._stopped = True
        api.pipeline_close(self._handle)  # which ends a wait for room
        with self._feeding, self._taking:
            api.pipeline_free(self._handle.disown())


_streaming: set[Pipeline] = set()


@atexit.register
def _stop_streams() -> None:
    """No run may be under way when CUDA shuts down."""
    for pipeline in list(_streaming):
        pipeline.stop()
