"""Measures one row of the GPU benchmark, in worker processes: cinfer in one, and its peers in another."""

import ctypes
import gc
import json
import os
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import builders
import peers
import torch
from clock import gpu_turn, median_ms
from models import cinfer, load_module, model_file, noisy_images, quantized_file
from rows import CASES, Row
from torchvision.models import ResNet

from cinfer._library import DEVICE, NCHW, NHWC, Tensor, api

TUNING_CACHE = "tuning"


@dataclass
class Measurement:
    ms: float | None = None
    prepare_s: float | None = None
    output: Any = None
    failure: str | None = None
    steps: Any = None

    @classmethod
    def failed(cls, error: BaseException) -> "Measurement":
        return cls(failure=f"{type(error).__name__}: {error}")


@dataclass
class Findings:
    """What is known of a row. `exact` is PyTorch's output in a wider type, and `own` its output in the row's."""

    columns: dict[str, Measurement] = field(default_factory=dict)
    exact: Any = None
    own: Any = None
    simulated_error: float | None = None  # of a model in 8 bits


def _images(row: Row) -> torch.Tensor:
    varied = noisy_images(row.batch, row.size, "cuda")
    return varied.to(peers.DTYPES[row.precision]).contiguous(memory_format=torch.channels_last)


def _port(tensor: torch.Tensor) -> Any:
    layout = NCHW if tensor.is_contiguous() else NHWC
    return ctypes.byref(Tensor.of(tensor.data_ptr(), tuple(tensor.shape), tensor.dtype == torch.half, layout, DEVICE))


def _measure(prepare: Callable[[], peers.Call]) -> Measurement:
    try:
        start = time.perf_counter()
        call = prepare()
        call()
        torch.cuda.synchronize()
        prepare_s = time.perf_counter() - start
        return Measurement(median_ms(call), prepare_s, call().float().cpu().numpy())
    except Exception as error:  # the other contenders still count
        return Measurement.failed(error)


def _measure_cinfer(
    load: Callable[[], cinfer.Net], images: torch.Tensor, like: torch.Tensor, profile: bool
) -> Measurement:
    """Times the C library's own asynchronous call, on PyTorch's stream and tensors."""
    images = images.half() if images.dtype == torch.bfloat16 else images  # the API's tensors are fp16 or fp32
    channels_last = like.ndim == 4 and like.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    output = torch.full_like(like, torch.nan, dtype=images.dtype, memory_format=layout)
    source, target, stream = _port(images), _port(output), torch.cuda.current_stream().cuda_stream
    net = cache(load)

    def run() -> torch.Tensor:
        api.net_run_async(net()._net, source, 1, target, 1, stream)
        return output

    measured = _measure(lambda: run)
    if profile and not measured.failure:
        report = ctypes.c_char_p()
        api.net_profile(net()._net, source, 1, ctypes.byref(report))
        measured.steps = json.loads(report.value or b"")["steps"]
    return measured


def _load(folder: Path, row: Row, tune: bool, native_only: bool) -> cinfer.Net:
    # An untuned run would recall the times that tuning cached, so it is shown a folder that nothing writes to.
    os.environ["XDG_CACHE_HOME"] = str(folder / (TUNING_CACHE if tune else "no-tuning"))
    backend = "native" if native_only or not tune else None
    if row.precision == "8bit":
        return cinfer.load(quantized_file(folder, row.model, row.size), "cuda", backend=backend, tune=tune)
    return cinfer.load(model_file(folder, row.model, row.size), "cuda", row.precision, backend=backend, tune=tune)


def _compile_ptx(folder: Path, row: Row) -> None:
    """Planning makes the driver compile most of the row's kernels, which needs no quiet GPU."""
    shape = Tensor.of(0, (row.batch, 3, row.size, row.size), True, NHWC, DEVICE)
    with gpu_turn(folder, shared=True):
        net = _load(folder, row, tune=False, native_only=True)
        api.net_prepare(net._net, ctypes.byref(shape), 1, ctypes.byref(Tensor()), 1)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@torch.no_grad()
def measure_ours(folder: Path, row: Row, columns: Collection[str], native_only: bool, profile: bool) -> Findings:
    module = load_module(folder, row.model)
    if CASES[row.case].architecture and row.batch == 1:
        _compile_ptx(folder, row)
    with gpu_turn(folder), torch.cuda.stream(torch.cuda.Stream()):
        images = _images(row)
        wider = torch.float64 if images.dtype == torch.float32 else torch.float32
        peers.allow_tf32(False)
        exact = peers.for_gpu(module, wider)(images.to(wider))
        peers.allow_tf32(row.precision == "tf32")
        own = peers.for_gpu(module, images.dtype)(images)
        findings = Findings({}, exact.cpu().numpy(), own.float().cpu().numpy())
        if row.precision == "8bit":
            findings.simulated_error = float(
                quantized_file(folder, row.model, row.size).with_suffix(".error").read_text()
            )
        for name in columns:
            _free_memory()
            load = partial(_load, folder, row, name == "tuned", native_only)
            findings.columns[name] = _measure_cinfer(load, images, own, profile)
        _free_memory()
    return findings


def _uncompiled(module: torch.nn.Module, images: torch.Tensor, layout: Any) -> dict[str, Callable[[], peers.Call]]:
    model, images = peers.for_gpu(module, images.dtype, layout), images.contiguous(memory_format=layout)
    contenders: dict[str, Callable[[], peers.Call]] = {
        "eager": lambda: lambda: model(images),
        "graph": lambda: peers.eager_graph(model, images),
    }
    if isinstance(module, ResNet):
        fused = peers.for_gpu(peers.FusedResNet(module), images.dtype, layout)
        contenders["fused"] = lambda: peers.as_graph(fused, images)
    return contenders


@torch.no_grad()
def _measure_peers(folder: Path, row: Row, columns: Collection[str], turn: ExitStack) -> dict[str, Measurement]:
    module, found = load_module(folder, row.model), {}
    take_turn = cache(lambda: turn.enter_context(gpu_turn(folder)))
    with gpu_turn(folder, shared=True):
        torch.cuda.set_stream(torch.cuda.Stream())
        images = _images(row)
        model = peers.for_gpu(module, images.dtype)
        if not builders.is_classifier(row.model):
            peers.settle(model, images)
        torch.cuda.synchronize()
    if "compiled" in columns:
        found["compiled"] = _measure(lambda: peers.compiled(model, images, take_turn))
    take_turn()
    # Without tensor cores, cuDNN is often faster on planes.
    for layout in [torch.channels_last, *([torch.contiguous_format] if row.precision == "fp32" else [])]:
        for name, prepare in _uncompiled(module, images, layout).items():
            if name in columns:
                tries = [_measure(prepare), *([found[name]] if name in found else [])]
                found[name] = min(tries, key=lambda measured: measured.ms or float("inf"))
    return found


def measure_peers(folder: Path, row: Row, columns: Collection[str]) -> Findings:
    """All peers share a process, so that cuDNN searches for its kernels once."""
    torch.backends.cudnn.benchmark = True
    peers.allow_tf32(row.precision == "tf32")
    with ExitStack() as turn:
        found = _measure_peers(folder, row, columns, turn)
        torch.compiler.reset()
        _free_memory()
    return Findings(found)
